"""4-bit codes, two to a byte along the last axis, the first in the low half."""

import numpy as np

from greenroom.kv.codecs.block_values import Array
from greenroom.spec.sizes import ceil_div


def packed_shape(*shape: int) -> tuple[int, ...]:
    return (*shape[:-1], ceil_div(shape[-1], 2))


def pack(codes: Array) -> Array:
    packed = codes[..., ::2].copy()
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] * np.uint8(16)
    return packed


class Codebook:
    """The 16 numbers that the codes stand for."""

    def __init__(self, levels: Array) -> None:
        byte = np.arange(256)
        pairs = np.stack([levels[byte & 15], levels[byte >> 4]], axis=1).astype(np.float32)
        self._pairs = pairs.view(np.uint64).ravel()  # so that one look-up gives both of a byte's numbers

    def unpack(self, packed: Array, count: int) -> Array:
        numbers: Array = self._pairs.take(packed, mode="wrap").view(np.float32)
        return numbers[..., :count]
