"""Applies adapters to a model that knows nothing of them, by standing between it and the ops."""

from collections.abc import Sequence
from typing import Any, cast

from greenroom.kernels.backend import Forward
from greenroom.kernels.lora_ops import Adapted
from greenroom.kernels.ops import SILU, Gating, Matrix, Ops, Tensor


class _AdaptedOps:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(self, x: Tensor, matrix: Matrix, scale: float = 1.0, add_to: Tensor | None = None) -> Tensor:
        ops = self._ops.lora if isinstance(matrix, Adapted) else self._ops
        return ops.linear(x, matrix, scale, add_to)

    def linears(self, x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
        if adapted := _all_adapted(matrices):
            return self._ops.lora.linears(x, adapted)
        return self._ops.linears(x, matrices)

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix, gating: Gating = SILU) -> Tensor:
        if adapted := _all_adapted([gate, up]):
            return self._ops.lora.swiglu(x, adapted[0], adapted[1], gating)
        return self._ops.swiglu(x, gate, up, gating)


def _all_adapted(matrices: Sequence[Matrix]) -> list[Adapted]:
    """Or none, if none is."""
    if not any(isinstance(each, Adapted) for each in matrices):
        return []
    return [each if isinstance(each, Adapted) else Adapted(each, None) for each in matrices]


def adapted(model: Forward) -> Forward:
    """Wrap it last, so that it is nearest the back end: a rank's deltas must precede its sums."""
    return lambda ops: model(cast(Ops, _AdaptedOps(ops)))
