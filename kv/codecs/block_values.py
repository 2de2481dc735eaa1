"""A block's bytes as numbers, and back, whichever back end laid them out."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom.spec.block_layout import BlockLayout, LayerLayout
from greenroom.spec.errors import SetupError
from greenroom.spec.options import FLOAT_BYTES, PAGE_TOKENS
from greenroom.spec.sizes import round_up

Array = NDArray[Any]

_CHANNEL_STEP = 16
# numpy has no bfloat16, so its bits travel as integers.
_STORED_AS = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2"}
_LARGEST = {"float32": (2 - 2**-23) * 2.0**127, "float16": 65504.0, "bfloat16": (2 - 2**-7) * 2.0**127}


class LayerRun:
    """Neighbouring layers of one shape, as float32 [keys, values][layer][head][token][channel]."""

    def __init__(self, layout: BlockLayout, layer: LayerLayout, count: int, start: int) -> None:
        self.shape = (2, count, layer.kv_heads, layout.block_size, layer.head_dim)
        self._layout = layout
        self._bytes = slice(start, start + count * layer.size)
        self._paged = (
            2,
            count,
            layer.kv_heads,
            layout.block_size // PAGE_TOKENS,
            PAGE_TOKENS,
            layer.head_dim,
        )

    def read(self, block: bytes) -> Array:
        values = np.empty(self._paged, np.float32)
        for side, stored in zip(values, self._views(self._elements(block)), strict=True):
            if self._layout.dtype == "bfloat16":
                np.left_shift(stored, 16, out=side.view(np.uint32), dtype=np.uint32)
            else:
                side[...] = stored
        return values.reshape(self.shape)

    def write(self, values: Array, block: memoryview) -> None:
        """Uses up `values`. Those beyond the type's range saturate, and the padding becomes zero."""
        dtype = self._layout.dtype
        values.clip(-_LARGEST[dtype], _LARGEST[dtype], out=values)
        if dtype == "bfloat16":
            values = values.view(np.uint32)
            values += 0x8000  # to nearest
            values >>= 16
        elements = self._elements(block)
        if self.shape[-1] % _CHANNEL_STEP:
            elements.fill(0)
        # Converting first is faster than converting while transposing.
        narrowed = values.astype(elements.dtype, copy=False).reshape(self._paged)
        for side, stored in zip(narrowed, self._views(elements), strict=True):
            stored[...] = side

    def _elements(self, block: bytes | memoryview) -> Array:
        return np.frombuffer(block, np.uint8)[self._bytes].view(_STORED_AS[self._layout.dtype])

    def _views(self, elements: Array) -> tuple[Array, Array]:
        """Keys and values in place, each [layer][head][page][token][channel], without the padding."""
        _, layers, heads, pages, tokens, channels = self._paged
        padded = round_up(channels, _CHANNEL_STEP)
        if self._layout.order == "rows":
            keys, values = elements.reshape(layers, 2, heads, pages, tokens, padded).swapaxes(0, 1)
        else:
            by_head = elements.reshape(layers, pages, heads, 2, tokens, padded)
            keys, values = by_head.transpose(3, 0, 2, 1, 4, 5)
            keys = keys.reshape(layers, heads, pages, padded, tokens).swapaxes(-1, -2)
        return keys[..., :channels], values[..., :channels]


def layer_runs(layout: BlockLayout) -> Iterator[LayerRun]:
    if layout.dtype not in FLOAT_BYTES:
        raise SetupError(
            f"A KV codec compresses a cache of floats, and this one holds {layout.dtype}.",
            f"Leave the codec out, or give --kv-cache-dtype one of: {', '.join(FLOAT_BYTES)}.",
        )
    start = 0
    for layer, run in groupby(layout.layers):
        count = len(list(run))
        yield LayerRun(layout, layer, count, start)
        start += count * layer.size
