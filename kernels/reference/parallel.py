"""The parallel ops as their definitions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from greenroom.kernels.backend import Span
from greenroom.kernels.latent_ops import LatentLayer
from greenroom.kernels.ops import AttentionLayer, Routing
from greenroom.kernels.parallel_ops import Work
from greenroom.kernels.reference.routing import route
from greenroom.spec.cache_shape import Store

if TYPE_CHECKING:
    from greenroom.kernels.reference.ops import Linear, ReferenceOps


class ReferenceParallelOps:
    def __init__(self, ops: "ReferenceOps") -> None:
        self._ops = ops

    def exchange(self, inputs: Sequence[Tensor], widths: Sequence[int], work: Work) -> list[Tensor]:
        rows = len(inputs[0]) if inputs else sum(self._ops.counts)
        outs = [torch.empty(rows, width) for width in widths]
        if rows and (finish := work(*inputs, *outs)):
            finish()
        return outs

    def width(self, x: Tensor) -> int:
        return x.shape[1]

    def embed_part(self, table: "Linear", first_token: int, scale: float) -> Tensor:
        ids = torch.tensor(self._ops.tokens()) - first_token
        is_inside = (ids >= 0) & (ids < len(table.weight))
        return table.weight[ids * is_inside] * scale * is_inside[:, None]

    def attend_stripe(
        self, q: Tensor, k: Tensor, v: Tensor, rotation: Tensor, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        ops, parts = self._ops, []
        for span, queries in ops.by_span(ops.write(q, k, v, rotation, layer)):
            entries, hidden = self._read(layer.store, span)
            keys, values = entries.repeat_interleave(layer.heads // layer.kv_heads, dim=1).chunk(2, dim=1)
            parts.append(_attend(queries * layer.scale, keys, values, hidden))
        return _joined(parts)

    def attend_latent_stripe(
        self, queries: Tensor, layer: LatentLayer, rest: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert layer.lasting
        whole = torch.cat([torch.unflatten(x, -1, (layer.heads, -1)) for x in (queries, rest)], dim=-1)
        parts = []
        for span, own in self._ops.by_span(whole):
            entries, hidden = self._read(layer.lasting, span)
            keys = entries.expand(-1, layer.heads, -1)
            parts.append(
                _attend(own * layer.scale, keys, keys[..., : queries.shape[1] // layer.heads], hidden)
            )
        return _joined(parts)

    def experts_elsewhere(
        self,
        x: Tensor,
        router_logits: Tensor,
        routing: Routing,
        scale: float,
        add_to: Tensor | None,
        work: Work,
    ) -> Tensor:
        chosen, weights = route(router_logits, routing)
        chosen, order = chosen.sort(-1)
        results = torch.empty(*chosen.shape, x.shape[1])
        if len(x) and (finish := work(x.numpy(), chosen.int().numpy(), results.numpy())):
            finish()
        total = scale * (results * weights.gather(-1, order)[..., None]).sum(1)
        return total if add_to is None else add_to + total

    def _read(self, store: Store, span: Span) -> tuple[Tensor, Tensor]:
        """The entries that any row of the span sees, and [row][entry] those that each does not."""
        state, start, count, _ = span
        entries = self._ops.cache.read(store, state, 0, store.entries_before(start + count))
        seen = torch.tensor([store.entries_before(start + row + 1) for row in range(count)])
        return entries, torch.arange(len(entries)) >= seen[:, None]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    scores = torch.einsum("qhd,khd->qhk", queries, keys).masked_fill(hidden[:, None], -torch.inf)
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1), values).flatten(1), scores.logsumexp(-1)


def _joined(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return torch.cat([out for out, _ in parts]), torch.cat([log_weights for _, log_weights in parts])
