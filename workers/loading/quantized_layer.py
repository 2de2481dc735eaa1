"""A quantised layer as every maker describes it, and its conversion to a format of the kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from greenroom.kernels.weights import CODE_FORMATS, Array, Quantized

_WITH_MINIMUMS = {"q4_0": "q4_1", "q8_0": "q8_1"}
# The largest scale is brought just under 2 to this power, so that 255 times it still fits a float16.
_SCALE_EXPONENT = 8


@dataclass(frozen=True)
class StoredLayer:
    """weight = multiplier * scale * (level of the code - zero), with a scale and a zero for each tile."""

    centred_format: str  # the key of CODE_FORMATS that gives the levels
    shape: tuple[int, int]
    tile: tuple[int, int]
    unpack_codes: Callable[[], Array]  # the slow part, which planning the memory does without
    scales: Array  # float32
    zeros: Array | None = None  # codes; the middle one when absent
    multiplier: float = 1.0

    @property
    def format(self) -> str:
        """Symmetric GPTQ stores zero points too, but needs no minimums."""
        middle = len(CODE_FORMATS[self.centred_format].levels) // 2
        if self.zeros is None or (self.zeros == middle).all():
            return self.centred_format
        return _WITH_MINIMUMS[self.centred_format]

    def to_quantized(self) -> Quantized:
        format, largest = self.format, float(np.abs(self.scales).max())
        # Dividing by a power of two loses no digit. A lone scale moves to the multiplier whole.
        unit = (
            largest
            if self.scales.size == 1 and largest
            else 2.0 ** (math.frexp(largest)[1] - _SCALE_EXPONENT)
        )
        scales = (self.scales / np.float64(unit)).astype(np.float16)
        minimums = None
        if self.zeros is not None and CODE_FORMATS[format].has_minimums:
            minimums = self._for_each_span(-scales * self.zeros.astype(np.float16))
        return Quantized(
            format, self.unpack_codes(), self._for_each_span(scales), minimums, unit * self.multiplier
        )

    def _for_each_span(self, for_each_tile: Array) -> Array:
        span = CODE_FORMATS[self.centred_format].span
        rows = np.arange(self.shape[0]) // self.tile[0]
        columns = np.arange(0, self.shape[1], span) // self.tile[1]
        return for_each_tile.take(columns, axis=1).take(rows, axis=0)
