"""Records sparse attention: the write, a choice of runs, and attention to those."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from greenroom.kernels.backend import SequenceState, Span
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.sparse_ops import Indexer, Selecting
from greenroom.kernels.triton.attention import Sparing
from greenroom.kernels.triton.cache import LayerCache, rotate_and_write
from greenroom.kernels.triton.eviction import Eviction, StageColumns
from greenroom.kernels.triton.inputs import Column, for_each_row
from greenroom.kernels.triton.run_attention import attend_to_runs
from greenroom.kernels.triton.run_buffer import BufferInputs, Openings, RunBuffer
from greenroom.kernels.triton.run_selection import TILE_ROWS, select_by_bounds, select_by_index
from greenroom.kernels.triton.runs import SparseLayer
from greenroom.kernels.triton.symbols import Symbol, Value
from greenroom.kernels.weights import Array
from greenroom.spec.sizes import ceil_div, round_up
from greenroom.spec.sparsity import SHELF_RUNS, rocket_stages

if TYPE_CHECKING:
    from greenroom.kernels.triton.recorder import Recorder

_MOST_MERITS = 64 << 20


def _by_row(spans: list[Span], describe: Callable[[SequenceState], int]) -> Array:
    return for_each_row(spans, [describe(span[0]) for span in spans])


def _prompt_lengths(spans: list[Span]) -> Array:
    return _by_row(spans, lambda state: state.sampler.prompt_length)


@dataclass(frozen=True)
class _Stage:
    """Fills a column with one field of each row's `Stages`. Layers with equal ones share the column."""

    field: str
    budget: int
    head_dim: int

    def __call__(self, spans: list[Span]) -> Array:
        stages = partial(rocket_stages, budget=self.budget, head_dim=self.head_dim)
        return _by_row(spans, lambda state: getattr(stages(state.sampler.prompt_length), self.field))


class SparseRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops
        self._merits: dict[tuple[int, int], torch.Tensor] = {}
        self.buffer_inputs: BufferInputs | None = None

    def indexed_attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        rotation: Symbol,
        layer: AttentionLayer,
        index_q: Value,
        index_k: Value,
        indexer: Indexer,
    ) -> Symbol:
        ops = self._ops
        index_q, index_k = ops.computed(index_q), ops.computed(index_k)
        queries, cache = ops.write(q, k, v, rotation, layer)
        keys, index_queries = ops.cache.add(indexer.keys), ops.new(index_q.width, ops.dtype, "rows")
        shape = AttentionLayer(layer.index, layer.kv_heads, 1, indexer.keys.width, 1.0)
        write = partial(rotate_and_write, cache=keys, layer=shape, has_values=False)
        ops.record(
            write, index_q, index_k, index_k, rotation, index_queries, slots=ops.inputs.slots(keys.group)
        )

        own = self._layer(layer, cache, None, indexer.run, indexer.top_runs)
        chosen, out = self._selections(own), ops.new(queries.width, ops.dtype, "rows")
        select = partial(select_by_index, layer=own, keys=keys, local=indexer.local_runs)
        ops.record(select, index_queries, chosen, merits=self._merits_for(own))
        return self._attend(own, queries, chosen, None, out)

    def selecting_attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        rotation: Symbol,
        layer: AttentionLayer,
        sinks: torch.Tensor | None,
        method: Selecting,
    ) -> Symbol:
        ops = self._ops
        queries, cache = ops.write(q, k, v, rotation, layer)
        out = ops.attend(queries, cache, layer, sinks, Sparing(prompts_only=True))
        lengths = ops.inputs.by_row(_prompt_lengths)
        own = self._layer(layer, cache, lengths, method.run, ceil_div(method.budget, method.run))
        chosen, merits, eviction = self._selections(own), self._merits_for(own), None
        if method.evicts:
            fields = ("kept_shelves", "evicted", "channels")
            stages = (ops.inputs.by_row(_Stage(field, method.budget, layer.head_dim)) for field in fields)
            columns = StageColumns(ops.inputs.by_row(self._slots), *stages)
            eviction = Eviction(own, columns, ops.capacity.num_slots, merits.shape[-1] // SHELF_RUNS)
        select = partial(select_by_bounds, layer=own, bounds=ops.cache.add(method.bounds), eviction=eviction)
        ops.record(select, queries, chosen, slots=ops.inputs.slots(cache.group), merits=merits)
        return self._attend(own, queries, chosen, sinks, out)

    def skipping_attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        rotation: Symbol,
        layer: AttentionLayer,
        sinks: torch.Tensor | None,
        threshold: float,
    ) -> Symbol:
        queries, cache = self._ops.write(q, k, v, rotation, layer)
        return self._ops.attend(queries, cache, layer, sinks, Sparing(threshold=threshold))

    def _attend(
        self, layer: SparseLayer, queries: Symbol, chosen: Symbol, sinks: torch.Tensor | None, out: Symbol
    ) -> Symbol:
        ops, buffer, homes = self._ops, None, []
        if layer.shape.store.id in ops.capacity.host_stores:
            self.buffer_inputs = self.buffer_inputs or BufferInputs(
                ops.inputs.by_row(Openings()),
                ops.inputs.by_row(self._slots),
                ops.device.empty((2,), torch.int64).zero_(),
            )
            buffer = RunBuffer(layer, self.buffer_inputs, ops.capacity.num_slots, self._most_runs(layer.run))
            homes = [self._selections(layer)]
            ops.record(buffer.refill, chosen, *homes, self._selections(layer))
        ops.record(attend_to_runs, queries, chosen, out, *homes, layer=layer, sinks=sinks, buffer=buffer)
        return out

    def _layer(
        self, shape: AttentionLayer, cache: LayerCache, prompt_lengths: Column | None, run: int, most: int
    ) -> SparseLayer:
        assert shape.window is None
        device, inputs = self._ops.device, self._ops.inputs
        tables, most = inputs.table_starts(cache.group), min(most, self._most_runs(run))
        return SparseLayer(device, inputs, shape, cache, tables, prompt_lengths, run, most)

    def _most_runs(self, run: int) -> int:
        return round_up(ceil_div(self._ops.capacity.longest, run), SHELF_RUNS)

    def _selections(self, layer: SparseLayer) -> Symbol:
        return self._ops.new(layer.shape.kv_heads * (1 + layer.most), torch.int32, "rows")

    def _merits_for(self, layer: SparseLayer) -> torch.Tensor:
        heads, runs = shape = layer.shape.kv_heads, self._most_runs(layer.run)
        if shape not in self._merits:
            rows = min(self._ops.capacity.max_rows, ceil_div(_MOST_MERITS, heads * runs))
            self._merits[shape] = self._ops.device.empty((round_up(rows, TILE_ROWS), *shape), torch.float32)
        return self._merits[shape]

    def _slots(self, spans: list[Span]) -> Array:
        """No kernel checks them again."""
        capacity = self._ops.capacity
        for state, start, count, _ in spans:
            length = max(start + count, state.sampler.prompt_length)
            if not 0 <= state.slot < capacity.num_slots or length > capacity.longest:
                raise IndexError("a slot or a sequence is beyond the executor's capacity")
        return _by_row(spans, lambda state: state.slot)
