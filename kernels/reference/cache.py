"""What each type of KV cache keeps of a head. The channels are the last axis."""

import torch
from torch import Tensor

from greenroom.spec.options import KV_SCALE_BYTES

_FLOAT32 = torch.finfo(torch.float32)


def empty_cache(shape: tuple[int, ...], kv_dtype: str) -> Tensor:
    dtype = torch.float8_e4m3fn if kv_dtype == "fp8" else getattr(torch, kv_dtype)
    return torch.empty((*shape[:-1], shape[-1] + KV_SCALE_BYTES.get(kv_dtype, 0)), dtype=dtype)


def narrow(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """An int8 head is its codes, and then the bytes of their scale."""
    if dtype == torch.int8:
        scales = heads.abs().amax(-1, keepdim=True).clamp(max=_FLOAT32.max) / 127
        codes = (heads / scales.clamp(min=_FLOAT32.tiny)).clamp(-127, 127).round()
        return torch.cat([codes.to(dtype), scales.view(dtype)], dim=-1)
    largest = torch.finfo(dtype).max if dtype == torch.float8_e4m3fn else torch.inf
    return heads.clamp(-largest, largest).to(dtype)


def widen(stored: Tensor) -> Tensor:
    if stored.dtype == torch.int8:
        codes, scales = stored.tensor_split([-KV_SCALE_BYTES["int8"]], dim=-1)
        return codes * scales.flatten().clone().view(torch.float32).view(*codes.shape[:-1], 1)
    return stored.float()
