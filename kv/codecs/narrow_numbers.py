"""The numbers of the 8-bit caches, as spec/block_layout.py defines them. numpy has neither type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_FP8_NAN, _FP8_LEAST_NORMAL = 0x7F, 2.0**-6
_EXPONENTS, _FRACTIONS = np.divmod(np.arange(128), 8)
_FP8_SIZES = np.where(_EXPONENTS, (8 + _FRACTIONS) * 2.0 ** (_EXPONENTS - 10), _FRACTIONS * 2.0**-9)
_FP8_SIZES[_FP8_NAN] = np.nan
FP8_VALUES: Array = np.concatenate([_FP8_SIZES, -_FP8_SIZES]).astype(np.float32)  # by code


def to_fp8(values: Array) -> Array:
    """The codes of float32 values within ±448, to nearest and ties to even."""
    sizes = np.abs(values)
    bits = sizes.view(np.uint32)
    # Drop 20 of the 23 fraction bits, and move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = np.rint(np.fmin(sizes, _FP8_LEAST_NORMAL) * 2**9).astype(np.uint32)
    codes = np.where(sizes < _FP8_LEAST_NORMAL, subnormal, np.minimum(normal, _FP8_NAN)).astype(np.uint8)
    signed: Array = codes | (np.signbit(values).view(np.uint8) << 7)
    return signed


def to_int8(values: Array) -> tuple[Array, Array]:
    """The codes, and a scale for each vector along the last axis. A NaN stays in its vector's scale."""
    scales = np.abs(values).max(-1) / np.float32(127)
    codes = np.rint(values / np.where(scales > 0, scales, np.float32(1))[..., None])
    return np.nan_to_num(codes).clip(-127, 127).astype(np.int8), scales
