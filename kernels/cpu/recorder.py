"""The ops interface as a recorder: each call appends a native op and returns a symbolic tensor."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from greenroom.kernels.backend import Capacity
from greenroom.kernels.cpu.cache import CpuCache
from greenroom.kernels.cpu.draft import DraftRecorder
from greenroom.kernels.cpu.latent import LatentRecorder
from greenroom.kernels.cpu.lora import LoraRecorder
from greenroom.kernels.cpu.memory import Arena
from greenroom.kernels.cpu.parallel import ParallelRecorder
from greenroom.kernels.cpu.recurrent import RecurrentRecorder
from greenroom.kernels.cpu.sparse import SparseRecorder
from greenroom.kernels.ops import SILU, Activation, AttentionLayer, Gate, GatedMlp, Gating, Routing
from greenroom.kernels.weights import GROUP, Array
from greenroom.spec.cache_shape import Store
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

    @property
    def width(self) -> int:
        return self.x.width


Value = Symbol | Normed


class Recorder:
    def __init__(self, native: ModuleType, pool: Any, capacity: Capacity, cache: CpuCache) -> None:
        self.program = native.Program(pool, capacity.max_rows, capacity.max_output_rows)
        self.cache = cache
        self.native = native
        self.capacity = capacity
        self._arena = Arena()
        self._unused: dict[int, list[Array]] = defaultdict(list)
        self.borrowed: list[object] = []  # native ops hold bare pointers into these
        self.draft = DraftRecorder(self)
        self.latent = LatentRecorder(self)
        self.lora = LoraRecorder(self)
        self.parallel = ParallelRecorder(self)
        self.recurrent = RecurrentRecorder(self)
        self.sparse = SparseRecorder(self)

    def embed(self, table: PackedMatrix, scale: float = 1.0) -> Symbol:
        out = self.new(table.inputs)
        self.program.embed(self.borrow(table), scale, out.native)
        return out

    def rotation(self, frequencies: Array, scale: float) -> Symbol:
        out = self.new(2 * len(frequencies))
        self.program.rotation(frequencies.tolist(), scale, out.native)
        return out

    def rms_norm(self, x: Value, weight: Array, epsilon: float) -> Normed:
        x = self.computed(x)
        assert x.width % len(weight) == 0
        self.borrowed.append(weight)
        return Normed(x, self.native.Norm(weight, epsilon))

    def layer_norm(self, x: Value, weight: Array, bias: Array, epsilon: float) -> Symbol:
        x = self.computed(x)
        out = self.new(x.width, like=x)
        self.borrowed += [weight, bias]
        self.program.layer_norm(x.native, weight, bias, epsilon, out.native)
        return out

    def linear(
        self, x: Value, matrix: PackedMatrix, scale: float = 1.0, add_to: Value | None = None
    ) -> Symbol:
        residual = None if add_to is None else self.computed(add_to)
        assert residual is None or residual.width == matrix.outputs
        out = self.new(matrix.outputs, like=x)
        self._project(x, [(matrix, out, None)], residual, scale)
        return out

    def linears(self, x: Value, matrices: Sequence[PackedMatrix]) -> list[Symbol]:
        projections = [(matrix, self.new(matrix.outputs, like=x), None) for matrix in matrices]
        self._project(x, projections)
        return [out for _, out, _ in projections]

    def activated(self, x: Value, matrix: PackedMatrix, activation: Activation) -> Symbol:
        x = self.computed(x)
        assert matrix.inputs == x.width
        out = self.new(matrix.outputs, like=x)
        function = self.native.Activation[activation]
        projection = self.native.Projection(self.borrow(matrix), out.native, None, function)
        self.program.linear(x.native, None, [projection], None, 1.0)
        return out

    def swiglu(self, x: Value, gate: PackedMatrix, up: PackedMatrix, gating: Gating = SILU) -> Symbol:
        assert gate.outputs == up.outputs
        out = self.new(gate.outputs, like=x)
        self._project(x, [(gate, out, None), (up, out, self.native.Gating(*gating))])
        return out

    def add(self, x: Value, y: Value) -> Symbol:
        x, y = self.computed(x), self.computed(y)
        assert (x.width, x.output_rows_only) == (y.width, y.output_rows_only)
        out = self.new(x.width, like=x)
        self.program.add(x.native, y.native, out.native)
        return out

    def gated(self, x: Value, gate: Value, function: Gate) -> Symbol:
        x, gate = self.computed(x), self.computed(gate)
        assert gate.width in (1, x.width) and x.output_rows_only == gate.output_rows_only
        out = self.new(x.width, like=x)
        self.program.gated(x.native, gate.native, function == "silu", out.native)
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
        shape, out = self.attention_shape(q, k, v, rotation, layer, sinks), self.new(q.width)
        self.program.attention(
            q.native, k.native, v.native, rotation.native, shape, self.store(layer.store), out.native
        )
        return out

    def attention_shape(
        self,
        q: Symbol | None,
        k: Symbol,
        v: Symbol,
        rotation: Symbol,
        layer: AttentionLayer,
        sinks: Array | None,
    ) -> Any:
        assert q is None or q.width == layer.heads * layer.head_dim
        assert k.width == v.width == layer.kv_heads * layer.head_dim and rotation.width <= layer.head_dim
        assert sinks is None or len(sinks) == layer.heads
        sink_list = [] if sinks is None else sinks.tolist()
        return self.native.AttentionShape(
            *(layer.heads, layer.kv_heads, layer.head_dim, layer.window or 0, layer.scale, sink_list),
            *(layer.first_key, layer.sees_ahead, layer.is_anchored),
        )

    def experts(
        self,
        x: Value,
        router_logits: Symbol,
        experts: Sequence[GatedMlp],
        routing: Routing,
        scale: float,
        add_to: Value | None,
        gating: Gating = SILU,
    ) -> Symbol:
        x, residual = self.computed(x), self.computed(add_to) if add_to else None
        # The native op prepares each input once, for whichever experts it goes to.
        assert len({(e.gate.format, e.up.format, e.down.format) for e in experts}) == 1
        assert experts[0].gate.format == experts[0].up.format and router_logits.width == len(experts)
        out = self.new(x.width, like=x)
        natives = [self.native.Expert(*map(self.borrow, expert)) for expert in experts]
        self.program.experts(
            x.native,
            router_logits.native,
            natives,
            self.routing(routing, len(experts)),
            self.native.Gating(*gating),
            residual and residual.native,
            scale,
            out.native,
        )
        return out

    def routing(self, routing: Routing, num_experts: int) -> Any:
        top_k, normalized, scoring, bias, *groups = routing
        assert bias is None or len(bias) == num_experts
        biases = [] if bias is None else bias.tolist()
        return self.native.Routing(top_k, normalized, self.native.Scoring[scoring], biases, *groups)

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
        out = self.new(x.width)
        self.program.embed_places(
            x.native, self.borrow(positions), first_position, self.borrow(segments), out.native
        )
        return out

    def bidirectional_attention(self, q: Value, k: Value, v: Value, heads: int, scale: float) -> Symbol:
        q, k, v = self.computed(q), self.computed(k), self.computed(v)
        assert q.width == k.width == v.width and q.width % (2 * heads) == 0
        out = self.new(q.width)
        self.program.bidirectional_attention(q.native, k.native, v.native, heads, scale, out.native)
        return out

    def pool(self, x: Value, pooling: Pooling) -> Symbol:
        x = self.computed(x)
        out = self._allocate(x.width, output_rows_only=True)
        self.program.pool(x.native, self.native.Pooling[pooling], out.native)
        return out

    def computed(self, value: Value) -> Symbol:
        if isinstance(value, Symbol):
            return value
        out = self.new(value.x.width, like=value)
        self.program.norm(value.x.native, value.norm, out.native)
        return out

    def _project(
        self,
        value: Value,
        projections: list[tuple[PackedMatrix, Symbol, Any]],
        residual: Symbol | None = None,
        scale: float = 1.0,
    ) -> None:
        self.program.linear(*self.operands(value, projections), residual and residual.native, scale)

    def operands(
        self, value: Value, projections: list[tuple[PackedMatrix, Symbol, Any]]
    ) -> tuple[Any, Any, list[Any]]:
        """A native product's input, norm and projections."""
        x, norm = (value.x, value.norm) if isinstance(value, Normed) else (value, None)
        assert all(matrix.inputs == x.width for matrix, _, _ in projections)
        natives = [
            self.native.Projection(self.borrow(m), out.native, gating) for m, out, gating in projections
        ]
        return x.native, norm, natives

    def store(self, store: Store) -> Any:
        return self.cache.store(store)

    def borrow(self, matrix: PackedMatrix) -> Any:
        self.borrowed.append(matrix)
        return matrix.native

    def new(self, width: int, like: Value | None = None) -> Symbol:
        source = like.x if isinstance(like, Normed) else like
        return self._allocate(width, source is not None and source.output_rows_only)

    def _allocate(self, width: int, output_rows_only: bool) -> Symbol:
        rows = self.capacity.max_output_rows if output_rows_only else self.capacity.max_rows
        stride = round_up(width, GROUP)
        unused = self._unused[rows * stride]
        memory = unused.pop() if unused else self._arena.take(rows * stride * 4).view(np.float32)
        self.borrowed.append(memory)
        native = self.native.Tensor(memory, rows, width, output_rows_only)
        symbol = Symbol(native, width, output_rows_only, memory.reshape(rows, stride))
        # Once the model drops a symbol, no later op can read it, so later ops may reuse its memory.
        # All layers thereby share a few buffers, which stay in the processor's cache.
        weakref.finalize(symbol, unused.append, memory)
        return symbol
