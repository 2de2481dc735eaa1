"""The tensors that a model handles while it is recorded, and the buffers behind them."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch

from greenroom.kernels.backend import Capacity
from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.program import Extent


@dataclass(frozen=True, eq=False)
class Symbol:
    """Rows that will exist when the program runs."""

    memory: torch.Tensor  # for as many rows as a step can have
    extent: Extent
    whole: "Symbol | None" = None  # that it is some columns of

    @property
    def width(self) -> int:
        return self.memory.shape[1]

    def split(self, widths: list[int]) -> "list[Symbol]":
        return [Symbol(part, self.extent, self) for part in torch.split(self.memory, widths, dim=1)]


@dataclass(eq=False)
class Sum:
    """residual + scale * branch, not yet recorded, so that a norm can add them on its way."""

    terms: tuple[Symbol | None, Symbol] | Symbol  # or their sum, once it is recorded
    scale: float


@dataclass(eq=False)
class Normed:
    """A norm not yet recorded, so that whoever needs it can choose its type."""

    x: "Value"
    weight: torch.Tensor
    bias: torch.Tensor | None
    epsilon: float
    result: Symbol | None = None


Value = Symbol | Sum | Normed


class Buffers:
    """Once the model drops a symbol, no later op can read it, so a later op may have its memory.

    All layers thereby share a few buffers, a step allocates nothing, and its peak is known exactly.
    """

    def __init__(self, device: Device, capacity: Capacity) -> None:
        self._device = device
        self._rows = {"rows": capacity.max_rows, "output_rows": capacity.max_output_rows}
        self._unused: dict[object, list[torch.Tensor]] = defaultdict(list)

    def new(self, width: int, dtype: torch.dtype, extent: Extent) -> Symbol:
        unused = self._unused[width, dtype, extent]
        memory = unused.pop() if unused else self._device.empty((self._rows[extent], width), dtype)
        symbol = Symbol(memory, extent)
        weakref.finalize(symbol, unused.append, memory)
        return symbol
