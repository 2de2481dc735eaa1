"""Rounds each group of a matrix, a row or a column, to 16 even steps across the group's range.

A group may be only 16 numbers, which fill 8 bytes, so its grid takes 2 and not the usual 4: the
step's logarithm, and the lowest level counted in steps. Both are relative to the group itself, so a
large channel does not coarsen a small one.
"""

import numpy as np

from greenroom.kv.codecs.block_values import Array
from greenroom.kv.codecs.nibbles import Codebook, pack, packed_shape

_STEPS_IN_OCTAVE = 12
_STEPS = np.exp2(-np.arange(256) / _STEPS_IN_OCTAVE).astype(np.float32)  # from 1 down to 4e-7
_REACH = 115  # the most steps from zero to a grid's middle: with rounding, its lowest level fits a byte
_CODEBOOK = Codebook(np.arange(16))


class Uniform:
    def __init__(self, rows: int, columns: int, axis: int) -> None:
        """A group lies along `axis`, which is -1 or -2. Its range is at most 15."""
        self._columns = columns
        self._axis = axis
        groups = (rows, 1) if axis == -1 else (1, columns)
        self.record = np.dtype(
            [("step", "u1", groups), ("lowest", "i1", groups), ("codes", "u1", packed_shape(rows, columns))]
        )

    def encode(self, matrices: Array, records: Array) -> None:
        low, high = matrices.min(self._axis, keepdims=True), matrices.max(self._axis, keepdims=True)
        middle = (low + high) / 2
        wanted = np.maximum((high - low) / 15, np.abs(middle) / _REACH).clip(_STEPS[-1], _STEPS[0])
        records["step"] = np.rint(-_STEPS_IN_OCTAVE * np.log2(wanted))
        step = _STEPS[records["step"]]
        records["lowest"] = lowest = np.rint(middle / step - 7.5)
        codes = np.rint(matrices / step) - lowest
        records["codes"] = pack(codes.clip(0, 15).astype(np.uint8))

    def decode(self, records: Array) -> Array:
        matrices = _CODEBOOK.unpack(records["codes"], self._columns)
        matrices += records["lowest"].astype(np.float32)
        matrices *= _STEPS.take(records["step"])
        return matrices
