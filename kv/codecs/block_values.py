"""A block's bytes as numbers, and back, whichever back end laid them out."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from greenroom.kv.codecs.narrow_numbers import FP8_VALUES, to_fp8, to_int8
from greenroom.spec.block_layout import FLOAT_BYTES, KV_SCALE_BYTES, PAGE_TOKENS, BlockLayout, LayerLayout
from greenroom.spec.errors import SetupError
from greenroom.spec.sizes import round_up

Array = NDArray[Any]

_CHANNEL_STEP = 16
# numpy has no bfloat16 or fp8, so their bits travel as integers.
_STORED_AS = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2", "fp8": "u1", "int8": "i1"}
_LARGEST = {"float32": (2 - 2**-23) * 2.0**127, "float16": 65504.0, "bfloat16": (2 - 2**-7) * 2.0**127}
_LARGEST |= {"fp8": 448.0, "int8": _LARGEST["float32"]}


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

    def read(self, block: bytes | memoryview) -> Array:
        dtype, values = self._layout.dtype, np.empty(self._paged, np.float32)
        for side, (stored, scales) in zip(values, self.views(block), strict=True):
            if dtype == "bfloat16":
                np.left_shift(stored, 16, out=side.view(np.uint32), dtype=np.uint32)
            elif dtype == "int8":
                with np.errstate(invalid="ignore", over="ignore"):  # a scale may be infinite
                    np.multiply(stored, scales[..., None], out=side)
            else:
                side[...] = FP8_VALUES[stored] if dtype == "fp8" else stored
        return values.reshape(self.shape)

    def write(self, values: Array, block: memoryview) -> None:
        """Uses up `values`. Those beyond the type's range saturate, and the padding becomes zero."""
        dtype = self._layout.dtype
        values = values.clip(-_LARGEST[dtype], _LARGEST[dtype], out=values).reshape(self._paged)
        if self.shape[-1] % _CHANNEL_STEP:
            np.frombuffer(block, np.uint8)[self._bytes].fill(0)
        for side, (stored, scales) in zip(values, self.views(block), strict=True):
            if dtype == "bfloat16":
                side = side.view(np.uint32)
                side += 0x8000  # to nearest
                side >>= 16
            elif dtype == "int8":
                side, scales[...] = to_int8(side)
            elif dtype == "fp8":
                side = to_fp8(side)
            # Converting first is faster than converting while transposing.
            stored[...] = side.astype(stored.dtype, copy=False)

    def views(self, block: bytes | memoryview) -> list[tuple[Array, Array]]:
        """Keys and values in place, each [layer][head][page][token][channel] without the padding.

        Beside each are its scales, [layer][head][page][token], which are empty unless the type has any.
        """
        _, layers, heads, pages, tokens, channels = self._paged
        own, number = np.frombuffer(block, np.uint8)[self._bytes], _STORED_AS[self._layout.dtype]
        padded, scaled = round_up(channels, _CHANNEL_STEP), tokens * (self._layout.dtype in KV_SCALE_BYTES)
        slabs: Array
        if self._layout.order == "rows":
            slab = np.dtype(
                [("numbers", number, (pages, tokens, padded)), ("scales", "<f4", (pages, scaled))]
            )
            slabs = own.view(slab).reshape(layers, 2, heads).swapaxes(0, 1)
            keys, values = slabs["numbers"]
        else:
            slab = np.dtype([("numbers", number, (tokens, padded)), ("scales", "<f4", (scaled,))])
            slabs = own.view(slab).reshape(layers, pages, heads, 2).transpose(3, 0, 2, 1)
            keys, values = slabs["numbers"]
            keys = keys.reshape(layers, heads, pages, padded, tokens).swapaxes(-1, -2)
        return list(zip((keys[..., :channels], values[..., :channels]), slabs["scales"], strict=True))


def layer_runs(layout: BlockLayout) -> Iterator[LayerRun]:
    """For a codec."""
    if layout.dtype not in FLOAT_BYTES:
        raise SetupError(
            f"A KV codec compresses a cache of floats, and this one holds {layout.dtype}.",
            f"Leave the codec out, or give --kv-cache-dtype one of: {', '.join(FLOAT_BYTES)}.",
        )
    return any_layer_runs(layout)


def any_layer_runs(layout: BlockLayout) -> Iterator[LayerRun]:
    start = 0
    for layer, run in groupby(layout.layers):
        count = len(list(run))
        yield LayerRun(layout, layer, count, start)
        start += count * layer.size
