"""A stand-in for a GPU, on which Triton's interpreter runs the kernels. It is for tests.

It is the laziest device that the rules allow: nothing runs until an event is waited for. So a host
that reuses a staging buffer too early, or reads a result too soon, gets a wrong answer every time.
"""

import contextlib
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime import interpreter

from greenroom.kernels.backend import BackendUnavailableError
from greenroom.kernels.triton.device import Event, Work
from greenroom.spec.machine import DeviceMemory, free_memory

_INTERPRETER = threading.Lock()  # it keeps its state in globals


def _dot_in_order(a: Any, b: Any, total: Any, *precision: object) -> Any:
    """Sums every output in one order, as a card does. Some processors' BLAS goes by its place in the tile."""
    if a.dtype.is_fp8() or b.dtype.is_fp8():
        return interpreter.InterpreterBuilder().create_dot(a, b, total, *precision)
    left, right = (np.ascontiguousarray(each.data, total.data.dtype) for each in (a, b))
    product = np.einsum("...ij,...jk->...ik", left, right)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


@dataclass
class InterpretedEvent:
    run_next: Callable[[], None]
    time: float | None = None

    def happen(self) -> None:
        self.time = time.perf_counter()

    def synchronize(self) -> None:
        with _INTERPRETER:
            while self.time is None:
                self.run_next()

    def elapsed_time(self, later: Event) -> float:
        assert isinstance(later, InterpretedEvent) and self.time and later.time
        return 1000 * (later.time - self.time)


class InterpretedDevice:
    name = "Triton's interpreter"
    architecture = "interpreter"
    processors = 1
    shared_bytes = 1 << 20
    converts_fp8 = False

    def __init__(self) -> None:
        if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
            raise BackendUnavailableError(
                f"Triton {triton.__version__}'s interpreter does not work with numpy {np.__version__}.",
                "Install Triton 3.7, or a numpy below 2.4. A GPU needs neither.",
            )
        interpreter.interpreter_builder.create_dot = _dot_in_order
        self._total = free_memory()
        self._allocated = 0
        self._queue: deque[Work] = deque()
        self._progress = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        tensor = torch.empty(shape, dtype=dtype)
        self._count(size)
        weakref.finalize(tensor.untyped_storage(), self._count, -size)
        return tensor

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype)

    def submit(self, work: Work) -> None:
        self._queue.append(work)

    def event(self) -> Event:
        event = InterpretedEvent(self._run_next)
        self.submit(event.happen)
        return event

    def memory(self) -> DeviceMemory:
        return DeviceMemory(self._total, self._total - self._allocated, 0, self._allocated, 0)

    def warm_up(self, works: Sequence[Work]) -> None:
        """There is nothing to compile."""

    def capture(self, works: Sequence[Work]) -> Callable[[], None]:
        return partial(self._queue.extend, list(works))

    def trim(self) -> None:
        """A tensor's memory goes with it."""

    def starting(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def mark_progress(self) -> None:
        """Every piece of work counts."""

    def progress(self) -> int:
        return self._progress

    def _run_next(self) -> None:
        with np.errstate(all="ignore"):  # padding rows hold anything
            self._queue.popleft()()
        self._progress += 1

    def _count(self, size: int) -> None:
        self._allocated += size
