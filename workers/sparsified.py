"""Applies --sparse-attention to a model that knows nothing of it, by standing between it and the ops."""

from typing import Any, cast

from greenroom.kernels.backend import Forward
from greenroom.kernels.ops import AttentionLayer, Ops, Tensor, Vector
from greenroom.kernels.sparse_ops import Selecting
from greenroom.spec.sparse_plan import SparsePlan


class _SparsifiedOps:
    def __init__(self, ops: Ops, plan: SparsePlan) -> None:
        self._ops = ops
        self._plan = plan

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        sinks: Vector | None = None,
    ) -> Tensor:
        ops, plan = self._ops, self._plan
        if layer.index not in plan.layers:
            return ops.attention(q, k, v, rotation, layer, sinks)
        if plan.method == "skip-softmax":
            return ops.sparse.skipping_attention(q, k, v, rotation, layer, sinks, plan.threshold)
        method = Selecting(plan.bounds[layer.index], plan.budget, evicts=plan.method == "rocketkv")
        return ops.sparse.selecting_attention(q, k, v, rotation, layer, sinks, method)


def sparsified(model: Forward, plan: SparsePlan) -> Forward:
    return (lambda ops: model(cast(Ops, _SparsifiedOps(ops, plan)))) if plan.method else model
