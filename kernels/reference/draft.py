"""The ops of drafting heads as their definitions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from greenroom.kernels.draft_ops import Ring
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.weights import Array

if TYPE_CHECKING:
    from greenroom.kernels.reference.ops import ReferenceOps


class ReferenceDraftOps:
    def __init__(self, ops: "ReferenceOps") -> None:
        self._ops = ops

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=-1)

    def fill(self, vector: Tensor) -> Tensor:
        return vector.repeat(sum(self._ops.counts), 1)

    def spread(self, x: Tensor, columns: Array, width: int) -> Tensor:
        out = torch.full((len(x), width), -torch.inf)
        out[:, torch.tensor(columns, dtype=torch.long)] = x
        return out

    def write(self, k: Tensor, v: Tensor, rotation: Tensor, layer: AttentionLayer) -> None:
        self._ops.write(k, k, v, rotation, layer)

    def remember(self, ring: Ring, x: Tensor) -> None:
        for (state, start, _, _), rows in self._ops.by_span(x):
            for position, row in enumerate(rows, start):
                self._ops.cache.ring(ring)[state.slot, position % ring.length] = row

    def recall(self, ring: Ring, offset: int, own: Tensor | None = None) -> Tensor:
        out = torch.zeros(sum(self._ops.counts), ring.width)
        for (state, start, count, _), rows in self._ops.by_span(torch.arange(len(out))):
            for position, row in enumerate(rows, start + offset):
                if own is not None and start <= position < start + count:
                    out[row] = own[row + offset]
                elif position >= state.first_remembered:
                    out[row] = self._ops.cache.ring(ring)[state.slot, position % ring.length]
        return out
