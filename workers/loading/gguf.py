"""Tensors of a GGUF file, laid out as in a Hugging Face checkpoint."""

from collections import Counter

import numpy as np

from greenroom.kernels.weights import NUMPY_TYPES, Array, Dense, Weight
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.gguf_header import REDOWNLOAD
from greenroom.workers.loading.gguf_blocks import BLOCK_TYPES
from greenroom.workers.loading.safetensors import map_bytes

_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"} | {
    name: kind.format for name, kind in BLOCK_TYPES.items()
}
# Their files put the two channels that RoPE turns together side by side, not half a head apart.
_INTERLEAVED_FAMILIES = ("llama", "mixtral", "granitemoe")


class GgufSource:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors
        self._head_dim = checkpoint.config.head_dim
        self._interleaved = checkpoint.config.family in _INTERLEAVED_FAMILIES

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def census(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for info in self._tensors.values():
            counts[_FORMATS[info.dtype]] += info.elements
        return counts

    def read(self, name: str) -> Weight:
        info = self._tensors[name]
        damaged = SetupError(f"The tensor {name} in {info.path} is damaged.", REDOWNLOAD)
        try:
            data = map_bytes(info)
            if self._interleaved and name.split(".")[-2] in ("q_proj", "k_proj"):
                data = self._separate_pairs(data, rows=info.shape[0])
        except ValueError:
            raise damaged from None
        if info.dtype not in BLOCK_TYPES:
            format = _FORMATS[info.dtype]
            return Dense(format, data.view(NUMPY_TYPES[format]).reshape(info.shape))
        with np.errstate(over="ignore", invalid="ignore"):
            weight = BLOCK_TYPES[info.dtype].unpack(data, info.shape)
        if not all(part is None or _finite(part) for part in (weight.scales, weight.minimums)):
            raise damaged
        return weight

    def _separate_pairs(self, data: Array, rows: int) -> Array:
        """Blocks never span rows, so rows can be reordered while they are still bytes."""
        return data.reshape(rows // self._head_dim, self._head_dim // 2, 2, -1).swapaxes(1, 2).ravel()


def _finite(halves: Array) -> bool:
    """By the exponent's bits, since numpy's float16 arithmetic is slow."""
    return bool((halves.view(np.uint16) & 0x7C00).max() < 0x7C00)
