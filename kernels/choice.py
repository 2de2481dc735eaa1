"""Chooses the back end for a worker's device. Each is imported only if chosen, since torch takes seconds."""

import logging
from importlib import metadata
from pkgutil import resolve_name

from greenroom.kernels.backend import Backend, BackendUnavailableError
from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.families.foreign import TRANSFORMERS
from greenroom.spec.machine import may_have_gpu
from greenroom.spec.options import WorkerOptions

log = logging.getLogger(__name__)

# Factories of the CPU's back ends, which take a thread count.
BACKENDS = {
    "cpu": "greenroom.kernels.cpu.backend:CpuBackend",
    "reference": "greenroom.kernels.reference.backend:ReferenceBackend",
}
ENTRY_POINT_GROUP = "greenroom.backends"
TRITON = "triton"


def choose_backend(options: WorkerOptions, threads: int) -> Backend:
    on_gpu = options.device not in (None, "cpu")
    if on_gpu and options.backend not in (None, TRITON):
        raise SetupError(
            f"The back end {options.backend!r} cannot run on {options.device}.", "Leave out --backend."
        )
    if on_gpu or options.backend == TRITON:
        return _open_triton(options, threads)
    if options.device is None and options.backend is None and may_have_gpu():
        try:
            return _open_triton(options, threads)
        except BackendUnavailableError as error:
            log.warning("%s\nUsing the CPU instead.", error)
    if options.enforce_eager or options.gpu_memory_utilization:
        flag = "--enforce-eager" if options.enforce_eager else "--gpu-memory-utilization"
        raise SetupError(f"{flag} is for a GPU, and this worker runs on the CPU.", "Leave it out.")
    backend = open_backend(options.backend, threads)
    if options.exact and backend.numerics.startswith("reference"):
        raise SetupError(
            "The reference back end cannot keep --exact.", "Use the cpu back end, which always does."
        )
    return backend


def open_backend(name: str | None, threads: int) -> Backend:
    if name is None:
        try:
            return open_backend("cpu", threads)
        except BackendUnavailableError as error:
            log.warning(
                "%s\nUsing the reference back end instead: it is several times slower, holds every weight "
                "in 32 bits, and does not give the same answer bit for bit across batches.",
                error,
            )
            return open_backend("reference", threads)
    targets = BACKENDS
    if name not in targets:
        targets = targets | {
            point.name: point.value for point in metadata.entry_points(group=ENTRY_POINT_GROUP)
        }
    if name not in targets:
        raise SetupError(
            f"There is no back end named {name!r}.", suggest(name, [*targets, TRITON, TRANSFORMERS])
        )
    backend: Backend = resolve_name(targets[name])(threads)
    return backend


def _open_triton(options: WorkerOptions, threads: int) -> Backend:
    try:
        opener = resolve_name("greenroom.kernels.triton.backend:open_triton")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise BackendUnavailableError(
            "A GPU needs Triton, which is not installed.",
            "Install a CUDA or ROCm build of torch, which brings it, or use --device cpu.",
        ) from None
    backend: Backend = opener(options, threads)
    return backend
