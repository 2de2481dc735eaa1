"""Weights on their way from a checkpoint to a back end: plain arrays, one row for each output."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from greenroom.spec.block_layout import FLOAT_BYTES

Array = NDArray[Any]
GROUP = 32  # inputs that are quantised together
# numpy has no bfloat16, so its bits travel as integers.
NUMPY_TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


@dataclass(frozen=True)
class Dense:
    format: str  # a key of NUMPY_TYPES
    values: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def select(self, index: Any) -> Self:
        return replace(self, values=self.values[index])

    def to_float32(self) -> Array:
        if self.format == "bfloat16":
            return (self.values.astype(np.uint32) << 16).view(np.float32)
        return self.values.astype(np.float32)

    def convert(self, format: str) -> "Dense":
        if format == self.format:
            return self
        values = self.to_float32()
        if format == "bfloat16":
            bits = values.view(np.uint32)
            values = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to nearest even
        return Dense(format, values.astype(NUMPY_TYPES[format], copy=False))


def _integers(bits: int, zero: int) -> Array:
    return np.arange(1 << bits, dtype=np.float32) - zero


def _small_floats(exponent_bits: int, mantissa_bits: int) -> Array:
    """The value of each code of a float with a sign, subnormals and no infinity."""
    exponent, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    sizes = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


@dataclass(frozen=True)
class CodeFormat:
    """weight = scale * levels[code] + minimum, with a scale and any minimum for every `span` inputs."""

    levels: Array
    span: int = GROUP
    has_minimums: bool = False

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 2 * (1 + self.has_minimums) / self.span


# Every stored format is brought to one of these. The 4-bit floats are doubled to make them whole.
CODE_FORMATS = {
    "q8_0": CodeFormat(_integers(8, 128)),
    "q8_1": CodeFormat(_integers(8, 0), has_minimums=True),
    "q6_k": CodeFormat(_integers(6, 32), span=16),
    "q5_0": CodeFormat(_integers(5, 16)),
    "q5_1": CodeFormat(_integers(5, 0), has_minimums=True),
    "q4_0": CodeFormat(_integers(4, 8)),
    "q4_1": CodeFormat(_integers(4, 0), has_minimums=True),
    "fp8": CodeFormat(_small_floats(4, 3)),
    "mxfp4": CodeFormat(2 * _small_floats(2, 1)),
    "nvfp4": CodeFormat(2 * _small_floats(2, 1), span=16),
}


def gpu_code_bits(format: str) -> int:
    """A GPU holds two codes to a byte, or one."""
    return 4 if CODE_FORMATS[format].bits == 4 else 8


def bytes_per_weight(format: str, on_gpu: bool) -> float:
    if format in FLOAT_BYTES:
        return FLOAT_BYTES[format]
    code = CODE_FORMATS[format]
    return code.bytes_per_weight + on_gpu * (gpu_code_bits(format) - code.bits) / 8


@dataclass(frozen=True)
class Quantized:
    """Rows are a whole number of groups long."""

    format: str  # a key of CODE_FORMATS
    codes: Array  # uint8, one for each weight
    scales: Array  # float16
    minimums: Array | None = None  # float16
    multiplier: float = 1.0  # of every weight, for scales beyond the range of float16

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def select(self, index: Any) -> Self:
        """Indexes every axis but the last."""
        minimums = None if self.minimums is None else self.minimums[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], minimums=minimums)

    def to_float32(self) -> Array:
        format = CODE_FORMATS[self.format]
        weights: Array = format.levels[self.codes].reshape(*self.scales.shape, format.span)
        weights *= self.scales[..., None]
        if self.minimums is not None:
            weights += self.minimums[..., None]
        weights *= np.float32(self.multiplier)
        return weights.reshape(self.shape)


Weight = Dense | Quantized


@dataclass(frozen=True)
class Packed:
    """A matrix in a back end's own layout, as bytes that can be stored and used again."""

    format: str
    outputs: int
    inputs: int
    multiplier: float
    data: Array
