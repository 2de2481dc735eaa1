"""Runs a rank's part of a model that knows little of ranks, by standing between it and the ops.

tensor    A block's first matrices are cut by outputs and its last by inputs, so one sum joins the ranks.
pipeline  A stage has some of the layers, and sends its rows to the next.
context   A rank keeps a stripe of the positions for its whole group's heads. All heads attend to each
          stripe, and the results merge by their log-sum-exp.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import msgspec

from greenroom.kernels.backend import Forward
from greenroom.kernels.latent_ops import LatentLayer, LatentOps, PartNorm, Turning
from greenroom.kernels.ops import SILU, AttentionLayer, GatedMlp, Gating, Matrix, Ops, Routing, Tensor, Vector
from greenroom.kernels.parallel_ops import Rows
from greenroom.spec.cache_shape import Store, Stripe
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.parallel import Share
from greenroom.spec.sharding import kv_sources, striped_layers
from greenroom.workers.loading.shares import ExpertsElsewhere, Summand, VocabularyPart

if TYPE_CHECKING:
    from greenroom.workers.parallel.collectives import Collectives


def on_rank(model: Forward, config: ModelConfig, share: Share, group: "Collectives") -> Forward:
    return lambda ops: model(cast(Ops, RankOps(ops, config, share, group)))


class RankOps:
    def __init__(self, ops: Ops, config: ModelConfig, share: Share, group: "Collectives") -> None:
        self._ops = ops
        self._config = config
        self._share = share
        self._group = group
        self._striped = striped_layers(config) if share.layout.context > 1 else set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    # Pipeline

    def receive(self, width: int) -> Tensor:
        before = self._share.rank + self._share.layout.tensor
        return self._ops.parallel.exchange([], [width], partial(self._group.receive, rank=before))[0]

    def send(self, x: Tensor) -> None:
        after = self._share.rank - self._share.layout.tensor
        self._ops.parallel.exchange([x], [], partial(self._group.send, rank=after))

    # Tensor

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        if not isinstance(table, VocabularyPart):
            return self._ops.embed(table, scale)
        first = self._share.part(self._config.vocab_size).start
        return self._sum(self._ops.parallel.embed_part(table.matrix, first, scale), None)

    def linear(self, x: Tensor, matrix: Matrix, scale: float = 1.0, add_to: Tensor | None = None) -> Tensor:
        match matrix:
            case Summand(part):
                return self._sum(self._ops.linear(x, part, scale), add_to)
            case VocabularyPart(part):
                return self._logits(self._ops.linear(x, part, scale))
        return self._ops.linear(x, matrix, scale, add_to)

    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        experts: Sequence[GatedMlp],
        routing: Routing,
        scale: float,
        add_to: Tensor | None,
        gating: Gating = SILU,
    ) -> Tensor:
        if isinstance(experts, ExpertsElsewhere):
            is_divided = self._share.layout.tensor > 1  # by rows: see experts/caller.py
        elif is_divided := isinstance(experts[0].down, Summand):
            experts = [expert._replace(down=expert.down.matrix) for expert in experts]
        if not is_divided:
            return self._ops.experts(x, router_logits, experts, routing, scale, add_to, gating)
        return self._sum(self._ops.experts(x, router_logits, experts, routing, scale, None, gating), add_to)

    def _sum(self, own: Tensor, add_to: Tensor | None) -> Tensor:
        (total,) = self._ops.parallel.exchange([own], [self._ops.parallel.width(own)], self._group.sum)
        return total if add_to is None else self._ops.add(add_to, total)

    def _logits(self, own: Tensor) -> Tensor | None:
        """Only rank 0 samples."""
        share, size, exchange = self._share, self._config.vocab_size, self._ops.parallel.exchange
        if share.rank:
            exchange([own], [], self._group.send_columns)
            return None
        columns = [
            msgspec.structs.replace(share, rank=rank).part(size) for rank in range(share.layout.tensor)
        ]
        return exchange([own], [size], partial(self._group.collect, columns=columns))[0]

    # Context

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        sinks: Vector | None = None,
    ) -> Tensor:
        if layer.index not in self._striped:
            return self._ops.attention(q, k, v, rotation, layer, sinks)
        ranks, sources = self._context, kv_sources(self._config, self._share)
        width = self._ops.parallel.width(q)
        q, k, v = self._join([q, k, v], [ranks, sources, sources])
        joined = replace(
            layer, heads=len(ranks) * layer.heads, kv_heads=len(sources) * layer.kv_heads, stripe=self._stripe
        )
        return self._merge(self._ops.parallel.attend_stripe(q, k, v, rotation, joined), width, sinks)

    @property
    def latent(self) -> LatentOps:
        return cast(LatentOps, _StripedLatentOps(self, self._ops)) if self._striped else self._ops.latent

    def attend_latent(self, queries: Tensor, layer: LatentLayer, rest: Tensor) -> Tensor:
        assert layer.lasting
        ranks, width = self._context, self._ops.parallel.width(queries)
        queries, rest = self._join([queries, rest], [ranks, ranks])
        joined = replace(layer, heads=len(ranks) * layer.heads, lasting=self.striped(layer.lasting))
        return self._merge(self._ops.parallel.attend_latent_stripe(queries, joined, rest), width, None)

    def striped(self, store: Store) -> Stripe:
        return Stripe.of(store, *self._stripe)

    @property
    def _context(self) -> range:
        return self._share.neighbours(self._share.layout.context)

    @property
    def _stripe(self) -> tuple[int, int]:
        return self._context.index(self._share.rank), len(self._context)

    def _join(self, parts: list[Tensor], sources: list[range]) -> list[Tensor]:
        group, count = self._group, len(parts)

        def work(*rows: Rows) -> None:
            group.join_heads(rows[:count], rows[count:], sources)

        joined = [
            self._ops.parallel.width(part) * len(ranks) for part, ranks in zip(parts, sources, strict=True)
        ]
        return self._ops.parallel.exchange(parts, joined, work)

    def _merge(self, part: tuple[Tensor, Tensor], width: int, sinks: Vector | None) -> Tensor:
        return self._ops.parallel.exchange(part, [width], partial(self._group.merge_stripes, sinks=sinks))[0]


class _StripedLatentOps:
    """Where any layer of latents is striped, all are."""

    def __init__(self, rank: RankOps, ops: Ops) -> None:
        self._rank = rank
        self._latent = ops.latent

    def __getattr__(self, name: str) -> Any:
        return getattr(self._latent, name)

    def write(
        self, store: Store, x: Tensor, turning: Turning | None = None, norm: PartNorm | None = None
    ) -> None:
        self._latent.write(self._rank.striped(store), x, turning, norm)

    def attend(self, queries: Tensor, layer: LatentLayer, rest: Tensor, selection: None = None) -> Tensor:
        return self._rank.attend_latent(queries, layer, rest)
