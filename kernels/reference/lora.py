"""The LoRA ops as their definitions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from greenroom.kernels.lora_ops import Adapted
from greenroom.kernels.ops import Gating
from greenroom.kernels.weights import Array

if TYPE_CHECKING:
    from greenroom.kernels.reference.ops import ReferenceOps


class ReferenceDeltas:
    def __init__(self) -> None:
        self.by_slot: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, slot: int, a: Array, b: Array) -> None:
        self.by_slot[slot] = torch.tensor(a), torch.tensor(b)

    def clear(self, slot: int) -> None:
        self.by_slot.pop(slot, None)


class ReferenceLoraOps:
    def __init__(self, ops: "ReferenceOps") -> None:
        self._ops = ops

    def linear(self, x: Tensor, matrix: Adapted, scale: float = 1.0, add_to: Tensor | None = None) -> Tensor:
        y, deltas = self._ops.linear(x, matrix.matrix), cast(ReferenceDeltas | None, matrix.deltas)
        for slot, (a, b) in deltas.by_slot.items() if deltas else ():
            own = self._slots(len(x)) == slot
            y[own] += x[own] @ a.T @ b.T
        return y * scale if add_to is None else add_to + y * scale

    def linears(self, x: Tensor, matrices: Sequence[Adapted]) -> list[Tensor]:
        return [self.linear(x, matrix) for matrix in matrices]

    def swiglu(self, x: Tensor, gate: Adapted, up: Adapted, gating: Gating) -> Tensor:
        return self._ops.apply_gating(self.linear(x, gate), self.linear(x, up), gating)

    def _slots(self, rows: int) -> Tensor:
        """Of all rows, or of the output rows, which are the same if they are as many."""
        spans = self._ops.spans
        counts = self._ops.counts if rows == sum(self._ops.counts) else [outputs for *_, outputs in spans]
        return torch.tensor([state.adapter for state, *_ in spans]).repeat_interleave(torch.tensor(counts))
