"""An NVIDIA or AMD card, through torch.cuda. This is the only file that cannot run without one."""

import contextlib
import fcntl
import gc
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

from greenroom.kernels.backend import BackendUnavailableError
from greenroom.kernels.triton.device import Event, Work
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import DeviceMemory

_LEAST_CAPABILITY = (8, 0)  # bfloat16 and asynchronous copies
_FP8_CAPABILITY = (8, 9)
# The driver cannot be asked what a process's context takes. It is no more than was in use just after.
_LARGEST_CONTEXT = 1 << 30
_MOST_MARKS = 1024


class CudaEvent:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event: Any = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
        self._event.record()

    def synchronize(self) -> None:
        with torch.cuda.device(self._device):  # or the waiting thread might make a context on card 0
            self._event.synchronize()

    def elapsed_time(self, later: Event) -> float:
        assert isinstance(later, CudaEvent)
        return float(self._event.elapsed_time(later._event))


class CudaDevice:
    def __init__(self, index: int) -> None:
        _check_present(index)
        properties = torch.cuda.get_device_properties(index)
        capability = (properties.major, properties.minor)
        self.name = f"cuda:{index} ({properties.name})"
        if torch.version.hip:
            self.architecture = properties.gcnArchName.partition(":")[0]
        elif capability >= _LEAST_CAPABILITY:
            self.architecture = f"sm_{properties.major}{properties.minor}"
        else:
            raise BackendUnavailableError(
                f"{self.name} has compute capability {properties.major}.{properties.minor}, below 8.0.",
                "Use a newer card, or --device cpu.",
            )
        self.converts_fp8 = not torch.version.hip and capability >= _FP8_CAPABILITY
        self.processors = properties.multi_processor_count
        self._device = torch.device("cuda", index)
        self._lock_name = f"greenroom-{os.getuid()}-{properties.uuid}.lock"
        try:
            # Both belong to this thread. The default stream cannot be captured.
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(self._device))  # type: ignore[no-untyped-call]
            self.shared_bytes = triton.runtime.driver.active.utils.get_device_properties(index)[
                "max_shared_mem"
            ]
        except Exception as error:
            raise BackendUnavailableError(
                f"Cannot use {self.name}: {error}",
                "Check that it has memory free. Triton also needs a C compiler and Python's headers.",
            ) from None
        self._marks: deque[Any] = deque(maxlen=_MOST_MARKS)
        self._progress = 0
        self._reset_accounts()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def submit(self, work: Work) -> None:
        work()

    def event(self) -> Event:
        return CudaEvent(self._device)

    def memory(self) -> DeviceMemory:
        torch.cuda.synchronize(self._device)
        self.trim()
        free, total = torch.cuda.mem_get_info(self._device)
        tensors = torch.cuda.memory_reserved(self._device) - self._reserved_before
        code = max(0, self._free_before - free - tensors)
        context = min(total - self._free_before, _LARGEST_CONTEXT)
        return DeviceMemory(total, free, context, tensors, code)

    def warm_up(self, works: Sequence[Work]) -> None:
        for work in works:
            work()

    def capture(self, works: Sequence[Work]) -> Callable[[], None]:
        # Not `torch.cuda.graph`, which synchronises and empties the allocator for each of hundreds.
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # it might free another graph, which is not allowed during a capture
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            for work in works:
                work()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # or the stream would refuse all later work
                graph.capture_end()
            raise
        else:
            graph.capture_end()
        finally:
            gc.enable()
        graph.replay()  # the first replay uploads it, which takes time and memory
        return graph.replay

    def trim(self) -> None:
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        path = Path(tempfile.gettempdir()) / self._lock_name
        descriptor = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._reset_accounts()
            yield
        except torch.OutOfMemoryError:
            raise SetupError(
                f"{self.name} ran out of memory during start-up.",
                "Free some, use --quantization, or lower --max-num-batched-tokens or --max-num-seqs.",
            ) from None
        finally:
            os.close(descriptor)

    def mark_progress(self) -> None:
        mark = torch.cuda.Event()  # type: ignore[no-untyped-call]
        mark.record()
        self._marks.append(mark)

    def progress(self) -> int:
        with torch.cuda.device(self._device):  # or the asking thread would make a context on card 0
            while self._marks and self._marks[0].query():
                self._marks.popleft()
                self._progress += 1
        return self._progress

    def _reset_accounts(self) -> None:
        self.trim()
        self._free_before = torch.cuda.mem_get_info(self._device)[0]
        self._reserved_before = torch.cuda.memory_reserved(self._device)


def _check_present(index: int) -> None:
    if not (torch.version.cuda or torch.version.hip):
        raise BackendUnavailableError(
            f"torch {torch.__version__} was built without GPU support.",
            "Install a CUDA or ROCm build of torch, or use --device cpu.",
        )
    if not torch.cuda.is_available():
        raise BackendUnavailableError(
            f"torch {torch.__version__} finds no GPU that it can use.",
            "Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu.",
        )
    if index >= (count := torch.cuda.device_count()):
        raise BackendUnavailableError(
            f"There is no cuda:{index}.", f"Choose from {', '.join(f'cuda:{i}' for i in range(count))}."
        )
