"""Sparse attention as its definitions, one row and KV head at a time."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.backend import SequenceState
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.sparse_ops import Indexer, Selecting
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.sizes import ceil_div
from greenroom.spec.sparsity import SHELF_RUNS, Stages, rocket_stages

if TYPE_CHECKING:
    from greenroom.kernels.reference.ops import ReferenceOps

Votes = dict[tuple[int, int, int], Tensor]  # for each page, by slot, layer and KV head


class Group(NamedTuple):
    """The queries of one row that share a KV head."""

    state: SequenceState
    row: int
    position: int
    head: int
    queries: Tensor  # scaled


class ReferenceSparseOps:
    def __init__(self, ops: "ReferenceOps", votes: Votes) -> None:
        self._ops = ops
        self._cache = ops.cache
        self._votes = votes

    def indexed_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        index_q: Tensor,
        index_k: Tensor,
        indexer: Indexer,
    ) -> Tensor:
        index_q, index_k = (self._ops.rotated(x, rotation, indexer.keys.width) for x in (index_q, index_k))
        for (state, start, _, _), new in self._ops.by_span(index_k):
            self._cache.write(indexer.keys, state, start, new)

        def see(group: Group) -> tuple[Tensor, Tensor]:
            keys = self._cache.read(indexer.keys, group.state, 0, group.position + 1)[:, 0]
            merits = _in_runs(keys @ index_q[group.row, group.head], indexer.run, -torch.inf).amax(-1)
            merits[max(0, len(merits) - indexer.local_runs) :] = torch.inf
            return self._read(group, layer, indexer.run, _best(merits, indexer.top_runs))

        return self._attend(self._ops.write(q, k, v, rotation, layer), layer, None, see)

    def selecting_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        sinks: Tensor | None,
        method: Selecting,
    ) -> Tensor:
        q, run = self._ops.write(q, k, v, rotation, layer), method.run
        for state, start, count, _ in self._ops.spans:
            first, end = start // run, (start + count) // run
            if first < end:
                keys = self._cache.read(layer.store, state, first * run, end * run)[:, : layer.kv_heads]
                keys = torch.unflatten(keys, 0, (-1, run))
                self._cache.write(method.bounds, state, first, torch.cat([keys.amin(1), keys.amax(1)], 1))

        def see(group: Group) -> tuple[Tensor, Tensor]:
            length = group.state.sampler.prompt_length
            stages = rocket_stages(length, method.budget, layer.head_dim) if method.evicts else None
            if group.position >= length:
                return self._read(group, layer, run, self._select(group, layer, method, stages))
            scores, values = self._read_all(group, layer)
            if stages and group.position >= stages.first_voter:
                key = (group.state.slot, layer.index, group.head)
                if group.position == stages.first_voter:
                    self._votes[key] = torch.zeros(ceil_div(length, PAGE_TOKENS))
                votes = _in_runs(scores.softmax(-1).sum(0), PAGE_TOKENS, 0).sum(-1)
                self._votes[key][: len(votes)] += votes
            return scores, values

        return self._attend(q, layer, sinks, see)

    def skipping_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        sinks: Tensor | None,
        threshold: float,
    ) -> Tensor:
        def see(group: Group) -> tuple[Tensor, Tensor]:
            scores, values = self._read_all(group, layer)
            peaks = _in_runs(scores, PAGE_TOKENS, -torch.inf).amax(-1)
            skips = (peaks - peaks.cummax(-1).values).exp() < min(1, threshold / len(values))
            hidden = skips.repeat_interleave(PAGE_TOKENS, -1)[:, : len(values)]
            return scores.masked_fill(hidden, -torch.inf), values

        return self._attend(self._ops.write(q, k, v, rotation, layer), layer, sinks, see)

    def _select(
        self, group: Group, layer: AttentionLayer, method: Selecting, stages: Stages | None
    ) -> Tensor:
        runs, queries = torch.arange(group.position // method.run + 1), group.queries
        bounds = self._cache.read(method.bounds, group.state, 0, len(runs))
        low, high = bounds[:, group.head], bounds[:, layer.kv_heads + group.head]
        if stages:
            shelves = runs // SHELF_RUNS
            kept = self._kept(group, layer, method, stages)
            runs = runs[(shelves >= stages.old_shelves) | torch.isin(shelves, kept)]
            channels = _best(queries.abs().sum(0), stages.channels)
            queries, low, high = (
                queries.sum(0, keepdim=True)[:, channels],
                low[:, channels],
                high[:, channels],
            )
        merits = torch.maximum(low[runs, None] * queries, high[runs, None] * queries).sum((1, 2))
        merits[0] = merits[-1 - PAGE_TOKENS // method.run :] = torch.inf
        return runs[_best(merits, ceil_div(method.budget, method.run))]

    def _kept(self, group: Group, layer: AttentionLayer, method: Selecting, stages: Stages) -> Tensor:
        votes = self._votes[group.state.slot, layer.index, group.head]
        pooled = functional.max_pool1d(votes[None], 3, stride=1, padding=1)[0]
        merits = _in_runs(pooled, method.run * SHELF_RUNS // PAGE_TOKENS, 0).amax(-1)
        merits[0] = torch.inf
        return _best(merits[: stages.old_shelves], stages.kept_shelves)

    def _read_all(self, group: Group, layer: AttentionLayer) -> tuple[Tensor, Tensor]:
        return self._read(group, layer, group.position + 1, torch.tensor([0]))

    def _read(self, group: Group, layer: AttentionLayer, run: int, runs: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and values of the tokens that the group sees in these runs."""
        edges = ((first, min(first + run, group.position + 1)) for first in (runs * run).tolist())
        own = torch.cat([self._cache.read(layer.store, group.state, *edge) for edge in edges])
        return group.queries @ own[:, group.head].T, own[:, layer.kv_heads + group.head]

    def _attend(
        self,
        q: Tensor,
        layer: AttentionLayer,
        sinks: Tensor | None,
        see: Callable[[Group], tuple[Tensor, Tensor]],
    ) -> Tensor:
        outputs = []
        for group in self._groups(torch.unflatten(q * layer.scale, 1, (layer.kv_heads, -1))):
            scores, values = see(group)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(layer.kv_heads, -1, 1)[group.head]], -1)
            outputs.append(scores.softmax(-1)[:, : len(values)] @ values)
        return torch.stack(outputs).view(len(q), -1)

    def _groups(self, q: Tensor) -> Iterator[Group]:
        rows = ((state, start + i) for state, start, count, _ in self._ops.spans for i in range(count))
        for row, (state, position) in enumerate(rows):
            self._ops.tick()
            yield from (Group(state, row, position, head, queries) for head, queries in enumerate(q[row]))


def _in_runs(values: Tensor, run: int, padding: float) -> Tensor:
    padded = functional.pad(values, (0, -values.shape[-1] % run), value=padding)
    return torch.unflatten(padded, -1, (-1, run))


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(descending=True, stable=True)[:count].sort().values
