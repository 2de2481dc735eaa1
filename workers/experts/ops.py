"""Sends a model's use of experts to the expert workers, by standing between it and the ops."""

from functools import partial
from typing import Any, cast

from greenroom.kernels.backend import Forward
from greenroom.kernels.ops import SILU, Gating, Ops, Routing, Tensor
from greenroom.workers.experts.caller import ExpertCaller
from greenroom.workers.loading.shares import ExpertsElsewhere


class _CallingOps:
    def __init__(self, ops: Ops, caller: ExpertCaller) -> None:
        self._ops = ops
        self._caller = caller

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        experts: ExpertsElsewhere,
        routing: Routing,
        scale: float,
        add_to: Tensor | None,
        gating: Gating = SILU,
    ) -> Tensor:
        work = partial(self._caller.call, experts.layer, gating)
        return self._ops.parallel.experts_elsewhere(x, router_logits, routing, scale, add_to, work)


def calling_experts(model: Forward, caller: ExpertCaller) -> Forward:
    return lambda ops: model(cast(Ops, _CallingOps(ops, caller)))
