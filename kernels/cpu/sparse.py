"""Records sparse attention: the write, a choice of runs, and attention to those."""

from typing import TYPE_CHECKING, Any

import numpy as np

from greenroom.kernels.cpu.memory import reserve
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.sparse_ops import Indexer, Selecting
from greenroom.kernels.weights import Array
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.sizes import ceil_div
from greenroom.spec.sparsity import SHELF_RUNS

if TYPE_CHECKING:
    from greenroom.kernels.cpu.recorder import Recorder, Symbol, Value


class SparseRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops
        self._parts = ops.native.SequencePart
        self.reads = ops.native.Reads(0, 0)

    def indexed_attention(
        self,
        q: "Value",
        k: "Value",
        v: "Value",
        rotation: "Symbol",
        layer: AttentionLayer,
        index_q: "Value",
        index_k: "Value",
        indexer: Indexer,
    ) -> "Symbol":
        ops, dim = self._ops, indexer.keys.width
        q, index_q, index_k = ops.computed(q), ops.computed(index_q), ops.computed(index_k)
        assert index_q.width == layer.kv_heads * dim and index_k.width == dim >= rotation.width
        attended, out = self._write(q, k, v, rotation, layer, None, self._parts.nothing)
        shape = ops.native.AttentionShape(layer.kv_heads, 1, dim, 0, 1.0, [], 0, False, False)
        index = ops.native.Attended(index_q.native, rotation.native, shape, ops.store(indexer.keys))
        selection = self._selection(layer, indexer.run, indexer.top_runs)
        ops.program.select_by_index(index, index_k.native, indexer.local_runs, selection)
        ops.program.attend_to_runs(attended, selection, self._parts.all, self.reads, out.native)
        return out

    def selecting_attention(
        self,
        q: "Value",
        k: "Value",
        v: "Value",
        rotation: "Symbol",
        layer: AttentionLayer,
        sinks: Array | None,
        method: Selecting,
    ) -> "Symbol":
        ops, q = self._ops, self._ops.computed(q)
        attended, out = self._write(q, k, v, rotation, layer, sinks, self._parts.prompt)
        selection = self._selection(layer, method.run, ceil_div(method.budget, method.run))
        eviction = self._eviction(layer, method) if method.evicts else None
        ops.program.select_by_bounds(attended, ops.store(method.bounds), eviction, selection)
        ops.program.attend_to_runs(attended, selection, self._parts.answer, self.reads, out.native)
        return out

    def skipping_attention(
        self,
        q: "Value",
        k: "Value",
        v: "Value",
        rotation: "Symbol",
        layer: AttentionLayer,
        sinks: Array | None,
        threshold: float,
    ) -> "Symbol":
        q = self._ops.computed(q)
        attended, out = self._write(q, k, v, rotation, layer, sinks, self._parts.nothing)
        self._ops.program.skipping_attention(attended, threshold, self.reads, out.native)
        return out

    def _write(
        self,
        q: "Symbol",
        k: "Value",
        v: "Value",
        rotation: "Symbol",
        layer: AttentionLayer,
        sinks: Array | None,
        dense: Any,
    ) -> "tuple[Any, Symbol]":
        """The rows in the `dense` part attend at once."""
        ops = self._ops
        k, v = ops.computed(k), ops.computed(v)
        assert layer.window is None and not layer.first_key and not layer.sees_ahead
        shape = ops.attention_shape(q, k, v, rotation, layer, sinks)
        attended = ops.native.Attended(q.native, rotation.native, shape, ops.store(layer.store))
        out = ops.new(q.width)
        ops.program.writing_attention(attended, k.native, v.native, dense, out.native)
        return attended, out

    def _selection(self, layer: AttentionLayer, run: int, most: int) -> Any:
        """Its memory is free for the next symbol, so it must be used before another is made."""
        most = min(most, ceil_div(self._ops.capacity.longest, run))
        return self._ops.native.RunSelection(self._ops.new(layer.kv_heads * (1 + most)).native, run, most)

    def _eviction(self, layer: AttentionLayer, method: Selecting) -> Any:
        capacity = self._ops.capacity
        pages, shelves = (ceil_div(capacity.longest, each) for each in (PAGE_TOKENS, method.run * SHELF_RUNS))
        shape = (capacity.num_slots, layer.kv_heads, pages + shelves)
        memory = reserve(4 * int(np.prod(shape))).view(np.int32).reshape(shape)
        self._ops.borrowed.append(memory)
        return self._ops.native.Eviction(memory, pages, method.budget)
