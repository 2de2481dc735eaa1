"""Weights on their way from a checkpoint to a back end: plain arrays, one row for each output."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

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


@dataclass(frozen=True)
class CodeFormat:
    """weight = scale * (code - zero), with one scale for every `span` inputs."""

    bits: int
    span: int = GROUP

    @property
    def zero(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 2 / self.span


CODE_FORMATS = {"q8_0": CodeFormat(8), "q4_0": CodeFormat(4)}


@dataclass(frozen=True)
class Quantized:
    format: str  # a key of CODE_FORMATS
    codes: Array  # uint8, one for each weight
    scales: Array  # float16

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def select(self, index: Any) -> Self:
        """Indexes every axis but the last."""
        return replace(self, codes=self.codes[index], scales=self.scales[index])

    def to_float32(self) -> Array:
        format = CODE_FORMATS[self.format]
        levels = self.codes.reshape(*self.scales.shape, format.span).astype(np.float32) - format.zero
        weights: Array = levels * self.scales[..., None].astype(np.float32)
        return weights.reshape(self.shape)


Weight = Dense | Quantized
