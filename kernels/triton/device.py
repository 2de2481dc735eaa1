"""What the back end needs from a device: memory, a queue of work, events and graphs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from greenroom.spec.machine import DeviceMemory

Work = Callable[[], object]  # launches kernels or copies, and reads no state that the host may change


class Event(Protocol):
    def synchronize(self) -> None:
        """Waits for the work that was submitted before it. Any thread may."""

    def elapsed_time(self, later: "Event", /) -> float:
        """Milliseconds."""


class Device(Protocol):
    """Work runs in the order submitted, at some later time. Only the opening thread may submit it."""

    name: str
    architecture: str
    processors: int
    shared_bytes: int  # the most shared memory that one program may use
    converts_fp8: bool  # in one instruction

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...
    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...
    def submit(self, work: Work) -> None: ...
    def event(self) -> Event: ...
    def memory(self) -> DeviceMemory: ...

    def warm_up(self, works: Sequence[Work]) -> None:
        """Compiles and loads their kernels. They may be run, so they must be harmless."""

    def capture(self, works: Sequence[Work]) -> Callable[[], None]:
        """A function that submits them all, as they are now. They must have been warmed up."""

    def trim(self) -> None:
        """Gives back the memory of tensors that are gone."""

    def starting(self) -> AbstractContextManager[None]:
        """Keeps other workers from allocating while this one measures, and explains a lack of memory."""

    def mark_progress(self) -> None:
        """`progress` will grow once the work so far is done."""

    def progress(self) -> int:
        """Any thread may ask."""


def upload(device: Device, values: torch.Tensor) -> torch.Tensor:
    """For loading. It waits for the copy."""
    return device.empty(values.shape, values.dtype).copy_(values)


def download(device: Device, values: torch.Tensor) -> torch.Tensor:
    """It waits for all submitted work, so it has no place in a step."""
    device.event().synchronize()
    return values.cpu()
