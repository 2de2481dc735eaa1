"""Where torch trains, and in which type."""

import ctypes
import gc

import torch

from greenroom.spec.machine import usable_cores
from greenroom.spec.options import WorkerOptions


def training_device(options: WorkerOptions) -> torch.device:
    """That of the earlier stages, which have refused one that is not there."""
    torch.set_num_threads(options.threads or usable_cores())
    may_choose_gpu = options.backend in (None, "triton") and torch.cuda.is_available()
    return torch.device(options.device or ("cuda" if may_choose_gpu else "cpu"))


def training_dtype(device: torch.device) -> torch.dtype:
    """Without instructions for it, bfloat16 is the slower one."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def release_memory() -> None:
    """Gives back what is unused. Batches of ever new sizes leave holes, which glibc would keep."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()
