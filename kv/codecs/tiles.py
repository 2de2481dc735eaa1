"""What the codecs share: a block is cut into tiles, and each becomes a record of a fixed size.

A tile is one head's keys, or its values, for 16 tokens: [token][channel]. Each run of equal layers
is stored as its key records, its value records, and a byte for each tile: the power of two that was
divided out of it. So a codec sees only finite numbers below 2, and its sums and 16-bit scales cannot
overflow.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from greenroom.kv.codecs.block_values import Array, layer_runs
from greenroom.spec.block_layout import PAGE_TOKENS, BlockLayout


class TileFormat(Protocol):
    """Its methods take all of a run's tiles at once, and keep no state."""

    record: np.dtype[Any]

    def encode(self, tiles: Array, records: Array) -> None: ...
    def decode(self, records: Array) -> Array: ...


class TileCodec:
    def __init__(self, layout: BlockLayout, formats: Callable[[int], tuple[TileFormat, TileFormat]]) -> None:
        """`formats` gives those of keys and of values, for a head of so many channels."""
        self._runs = [(run, formats(run.shape[-1])) for run in layer_runs(layout)]
        parts = []
        for run, (keys, values) in self._runs:
            tiles = math.prod(run.shape[1:-1]) // PAGE_TOKENS
            sides = [("keys", keys.record, (tiles,)), ("values", values.record, (tiles,))]
            parts.append(np.dtype([*sides, ("exponents", "i1", (2, tiles, 1, 1))]))
        self._encoded = np.dtype([(f"run{index}", part) for index, part in enumerate(parts)])
        self.size = self._encoded.itemsize

    def encode(self, block: bytes) -> bytes:
        encoded = np.zeros(1, self._encoded)
        for (run, formats), part in zip(self._runs, encoded[0], strict=True):
            sides = run.read(block).reshape(2, -1, PAGE_TOKENS, run.shape[-1])
            sides[~np.isfinite(sides)] = 0  # or one of them would spoil its whole tile
            peaks = np.abs(sides).max(axis=(2, 3), keepdims=True)
            part["exponents"] = np.frexp(peaks)[1].clip(-126, 127)
            sides /= _gains(part)
            for format, tiles, name in zip(formats, sides, ("keys", "values"), strict=True):
                format.encode(tiles, part[name])
        return encoded.tobytes()

    def decode(self, data: bytes | memoryview, target: memoryview) -> None:
        [encoded] = np.frombuffer(data, self._encoded)
        for (run, formats), part in zip(self._runs, encoded, strict=True):
            sides = np.empty(run.shape, np.float32).reshape(2, -1, PAGE_TOKENS, run.shape[-1])
            for format, tiles, gains, name in zip(
                formats, sides, _gains(part), ("keys", "values"), strict=True
            ):
                with np.errstate(over="ignore"):  # writing saturates
                    np.multiply(format.decode(part[name]), gains, out=tiles)
            run.write(sides, target)


def _gains(part: Array) -> Array:
    gains: Array = np.ldexp(np.float32(1), part["exponents"])
    return gains
