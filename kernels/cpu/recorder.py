"""The ops interface as a recorder: each call appends a native op and returns a symbolic tensor."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from greenroom.kernels.backend import Capacity
from greenroom.kernels.cpu.memory import Arena, reserve
from greenroom.kernels.ops import Activation, AttentionLayer, GatedMlp
from greenroom.kernels.weights import GROUP, Array
from greenroom.spec.block_layout import head_bytes
from greenroom.spec.encoder_config import Pooling
from greenroom.spec.sizes import round_up


@dataclass(frozen=True)
class PackedMatrix:
    native: Any
    format: str
    outputs: int
    inputs: int
    memory: tuple[Array | None, ...]  # what `native` points into


@dataclass(frozen=True, eq=False)
class Symbol:
    """Rows that will exist when the program runs."""

    native: Any
    width: int
    output_rows_only: bool
    memory: Array


@dataclass(frozen=True)
class Normed:
    """A norm not yet recorded. A product applies it on the way in; other ops need it computed."""

    x: Symbol
    norm: Any


Value = Symbol | Normed


class Recorder:
    def __init__(self, native: ModuleType, pool: Any, capacity: Capacity) -> None:
        self.program = native.Program(pool, capacity.max_rows, capacity.max_output_rows)
        self.caches: list[tuple[AttentionLayer, Array]] = []  # each as [block][byte]
        self._native = native
        self.capacity = capacity
        self._arena = Arena()
        self._unused: dict[int, list[Array]] = defaultdict(list)
        self._borrowed: list[object] = []  # native ops hold bare pointers into these

    def embed(self, table: PackedMatrix, scale: float = 1.0) -> Symbol:
        out = self._new(table.inputs)
        self.program.embed(self._borrow(table), scale, out.native)
        return out

    def rotation(self, frequencies: Array, scale: float) -> Symbol:
        out = self._new(2 * len(frequencies))
        self.program.rotation(frequencies.tolist(), scale, out.native)
        return out

    def rms_norm(self, x: Value, weight: Array, epsilon: float) -> Normed:
        x = self.computed(x)
        assert x.width % len(weight) == 0
        self._borrowed.append(weight)
        return Normed(x, self._native.Norm(weight, epsilon))

    def layer_norm(self, x: Value, weight: Array, bias: Array, epsilon: float) -> Symbol:
        x = self.computed(x)
        out = self._new(x.width, like=x)
        self._borrowed += [weight, bias]
        self.program.layer_norm(x.native, weight, bias, epsilon, out.native)
        return out

    def linear(
        self, x: Value, matrix: PackedMatrix, scale: float = 1.0, add_to: Value | None = None
    ) -> Symbol:
        residual = None if add_to is None else self.computed(add_to)
        assert residual is None or residual.width == matrix.outputs
        out = self._new(matrix.outputs, like=x)
        self._project(x, [(matrix, out, False)], residual, scale)
        return out

    def linears(self, x: Value, matrices: Sequence[PackedMatrix]) -> list[Symbol]:
        projections = [(matrix, self._new(matrix.outputs, like=x), False) for matrix in matrices]
        self._project(x, projections)
        return [out for _, out, _ in projections]

    def activated(self, x: Value, matrix: PackedMatrix, activation: Activation) -> Symbol:
        x = self.computed(x)
        assert matrix.inputs == x.width
        out = self._new(matrix.outputs, like=x)
        function = self._native.Activation[activation]
        projection = self._native.Projection(self._borrow(matrix), out.native, False, function)
        self.program.linear(x.native, None, [projection], None, 1.0)
        return out

    def swiglu(self, x: Value, gate: PackedMatrix, up: PackedMatrix) -> Symbol:
        assert gate.outputs == up.outputs
        out = self._new(gate.outputs, like=x)
        self._project(x, [(gate, out, False), (up, out, True)])
        return out

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        rotation: Symbol,
        layer: AttentionLayer,
        sinks: Array | None = None,
    ) -> Symbol:
        q, k, v = self.computed(q), self.computed(k), self.computed(v)
        assert q.width == layer.heads * layer.head_dim and rotation.width == layer.head_dim
        assert k.width == v.width == layer.kv_heads * layer.head_dim
        out = self._new(q.width)
        assert sinks is None or len(sinks) == layer.heads
        sink_list = [] if sinks is None else sinks.tolist()
        shape = self._native.AttentionShape(
            layer.heads, layer.kv_heads, layer.head_dim, layer.window or 0, layer.scale, sink_list
        )
        self.program.attention(
            q.native, k.native, v.native, rotation.native, shape, self._cache(layer), out.native
        )
        return out

    def experts(
        self,
        x: Value,
        router_logits: Symbol,
        experts: Sequence[GatedMlp],
        top_k: int,
        scale: float,
        add_to: Value,
    ) -> Symbol:
        x, add_to = self.computed(x), self.computed(add_to)
        # The native op prepares each input once, for whichever experts it goes to.
        assert len({(e.gate.format, e.up.format, e.down.format) for e in experts}) == 1
        assert experts[0].gate.format == experts[0].up.format and router_logits.width == len(experts)
        out = self._new(add_to.width, like=x)
        natives = [self._native.Expert(*map(self._borrow, expert)) for expert in experts]
        self.program.experts(x.native, router_logits.native, natives, top_k, add_to.native, scale, out.native)
        return out

    def output_rows(self, x: Value) -> Symbol:
        x = self.computed(x)
        out = self._allocate(x.width, output_rows_only=True)
        self.program.output_rows(x.native, out.native)
        return out

    def embed_places(
        self, x: Value, positions: PackedMatrix, first_position: int, segments: PackedMatrix
    ) -> Symbol:
        x = self.computed(x)
        assert positions.inputs == segments.inputs == x.width and first_position >= 0
        out = self._new(x.width)
        self.program.embed_places(
            x.native, self._borrow(positions), first_position, self._borrow(segments), out.native
        )
        return out

    def bidirectional_attention(self, q: Value, k: Value, v: Value, heads: int, scale: float) -> Symbol:
        q, k, v = self.computed(q), self.computed(k), self.computed(v)
        assert q.width == k.width == v.width and q.width % (2 * heads) == 0
        out = self._new(q.width)
        self.program.bidirectional_attention(q.native, k.native, v.native, heads, scale, out.native)
        return out

    def pool(self, x: Value, pooling: Pooling) -> Symbol:
        x = self.computed(x)
        out = self._allocate(x.width, output_rows_only=True)
        self.program.pool(x.native, self._native.Pooling[pooling], out.native)
        return out

    def computed(self, value: Value) -> Symbol:
        if isinstance(value, Symbol):
            return value
        out = self._new(value.x.width, like=value)
        self.program.norm(value.x.native, value.norm, out.native)
        return out

    def _project(
        self,
        value: Value,
        projections: list[tuple[PackedMatrix, Symbol, bool]],
        residual: Symbol | None = None,
        scale: float = 1.0,
    ) -> None:
        x, norm = (value.x, value.norm) if isinstance(value, Normed) else (value, None)
        assert all(matrix.inputs == x.width for matrix, _, _ in projections)
        natives = [
            self._native.Projection(self._borrow(m), out.native, gated) for m, out, gated in projections
        ]
        self.program.linear(x.native, norm, natives, residual and residual.native, scale)

    def _cache(self, layer: AttentionLayer) -> Any:
        capacity, dtype = self.capacity, self.capacity.kv_dtype
        token_bytes = 2 * layer.kv_heads * head_bytes(layer.head_dim, dtype)
        memory = reserve(capacity.num_blocks * capacity.block_size * token_bytes)
        self.caches.append((layer, memory.reshape(capacity.num_blocks, -1)))
        kv_type = getattr(self._native.KvType, dtype)
        return self._native.KvCache(
            memory, kv_type, layer.cache_group, capacity.num_blocks, capacity.block_size
        )

    def _borrow(self, matrix: PackedMatrix) -> Any:
        self._borrowed.append(matrix)
        return matrix.native

    def _new(self, width: int, like: Value | None = None) -> Symbol:
        source = like.x if isinstance(like, Normed) else like
        return self._allocate(width, source is not None and source.output_rows_only)

    def _allocate(self, width: int, output_rows_only: bool) -> Symbol:
        rows = self.capacity.max_output_rows if output_rows_only else self.capacity.max_rows
        stride = round_up(width, GROUP)
        unused = self._unused[rows * stride]
        memory = unused.pop() if unused else self._arena.take(rows * stride * 4).view(np.float32)
        self._borrowed.append(memory)
        native = self._native.Tensor(memory, rows, width, output_rows_only)
        symbol = Symbol(native, width, output_rows_only, memory.reshape(rows, stride))
        # Once the model drops a symbol, no later op can read it, so later ops may reuse its memory.
        # All layers thereby share a few buffers, which stay in the processor's cache.
        weakref.finalize(symbol, unused.append, memory)
        return symbol
