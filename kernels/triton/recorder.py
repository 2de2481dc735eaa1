"""The ops interface as a recorder: each call appends launches and returns a symbolic tensor.

The residual stream is 32-bit. What enters and leaves a product has the activations' type. A launch
holds tensors and never a symbol, which would keep its buffer from being used again.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from greenroom.kernels.backend import Capacity
from greenroom.kernels.ops import SILU, Activation, AttentionLayer, Gate, GatedMlp, Gating, Routing
from greenroom.kernels.triton import experts as by_expert
from greenroom.kernels.triton import rows as by_row
from greenroom.kernels.triton.attention import DENSE, Sparing
from greenroom.kernels.triton.cache import LayerCache, rotate_and_write
from greenroom.kernels.triton.draft import DraftRecorder
from greenroom.kernels.triton.encoder_attention import bidirectional_attention
from greenroom.kernels.triton.inputs import Column, Sizes, StepInputs
from greenroom.kernels.triton.latent import LatentRecorder
from greenroom.kernels.triton.lora import LoraRecorder
from greenroom.kernels.triton.matrices import Matrix, can_stack, stack, stackable_runs, to_device
from greenroom.kernels.triton.parallel import ParallelRecorder
from greenroom.kernels.triton.product import lookup, product
from greenroom.kernels.triton.program import Launch
from greenroom.kernels.triton.recurrent import RecurrentRecorder
from greenroom.kernels.triton.shared import Shared
from greenroom.kernels.triton.sparse import SparseRecorder
from greenroom.kernels.triton.symbols import Buffers, Normed, Sum, Symbol, Value
from greenroom.kernels.weights import Array
from greenroom.spec.encoder_config import Pooling
from greenroom.spec.errors import SetupError
from greenroom.spec.sizes import ceil_div


class Recorder:
    def __init__(self, shared: Shared, capacity: Capacity) -> None:
        self.shared = shared
        self.device = device = shared.device
        self.launches: list[Launch] = []
        self.inputs = StepInputs(device, capacity)
        self.cache = shared.cache
        # The latest step's tokens, which the next may need before the host has seen them.
        self.sampled = device.empty((max(1, capacity.max_output_rows),), torch.int32).zero_()
        self.capacity = capacity
        self.exact = shared.exact
        self.dtype: torch.dtype = getattr(torch, capacity.activation_dtype)
        self.new = Buffers(device, capacity).new
        self._routes: dict[tuple[int, int], torch.Tensor] = {}
        self.latent = LatentRecorder(self)
        self.lora = LoraRecorder(self)
        self.parallel = ParallelRecorder(self)
        self.recurrent = RecurrentRecorder(self)
        self.sparse = SparseRecorder(self)
        self.draft = DraftRecorder(self)

    def embed(self, table: Matrix, scale: float = 1.0) -> Symbol:
        return self.lookup(table, self.inputs.tokens, sampled=self.sampled, scale=scale)

    def rotation(self, frequencies: Array, scale: float) -> Symbol:
        out = self.new(2 * len(frequencies), torch.float32, "rows")
        on_device = to_device(self.device, frequencies)
        self.record(by_row.rotation, out, positions=self.inputs.positions, frequencies=on_device, scale=scale)
        return out

    def rms_norm(self, x: Value, weight: torch.Tensor, epsilon: float) -> Normed:
        return Normed(x, weight, None, epsilon)

    def layer_norm(self, x: Value, weight: torch.Tensor, bias: torch.Tensor, epsilon: float) -> Normed:
        return Normed(x, weight, bias, epsilon)

    def linear(self, x: Value, matrix: Matrix, scale: float = 1.0, add_to: Value | None = None) -> Value:
        return self.scaled(self.linears(x, [matrix])[0], scale, add_to)

    def scaled(self, out: Symbol, scale: float, add_to: Value | None) -> Value:
        if add_to is None and scale == 1:
            return out
        return Sum((None if add_to is None else self.computed(add_to), out), scale)

    def linears(self, x: Value, matrices: Sequence[Matrix]) -> list[Symbol]:
        x = self.narrow(x)
        if len(runs := stackable_runs(matrices)) > 1:
            return [out for run in runs for out in self.linears(x, run)]
        matrix = stack(self.device, matrices)
        assert matrix.inputs == x.width
        out = self.new(matrix.outputs, self.dtype, x.extent)
        if self.exact or matrix.values.dtype != self.dtype:
            self.record(product, x, out, matrix=matrix, device=self.device, exact=self.exact)
        else:
            bias = None if matrix.bias is None else matrix.bias.to(self.dtype)
            self.record(_torch_product, x, out, matrix=matrix, bias=bias)
        return out.split([each.outputs for each in matrices])

    def activated(self, x: Value, matrix: Matrix, activation: Activation) -> Symbol:
        return self.combine(self.linears(x, [matrix])[0], None, self.dtype, function=activation)

    def swiglu(self, x: Value, gate: Matrix, up: Matrix, gating: Gating = SILU) -> Symbol:
        gated, raised = self.linears(x, [gate, up])
        return self.combine(gated, raised, self.dtype, function="swiglu", gating=gating)

    def add(self, x: Value, y: Value) -> Sum:
        return Sum((self.computed(x), self.computed(y, torch.float32)), 1.0)

    def gated(self, x: Value, gate: Value, function: Gate) -> Symbol:
        return self.combine(self.computed(x), self.computed(gate), self.dtype, function=function)

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        rotation: Symbol,
        layer: AttentionLayer,
        sinks: torch.Tensor | None = None,
    ) -> Symbol:
        return self.attend(*self.write(q, k, v, rotation, layer), layer, sinks)

    def write(
        self, q: Value, k: Value, v: Value, rotation: Symbol, layer: AttentionLayer
    ) -> tuple[Symbol, LayerCache]:
        """The first half of attention. Returns the rotated queries."""
        q, k, v = self.computed(q), self.computed(k), self.computed(v)
        cache, queries = self.cache.add(layer.store), self.new(q.width, self.dtype, "rows")
        slots, _ = self.inputs.places(layer.store, cache.group)
        self.record(rotate_and_write, q, k, v, rotation, queries, slots=slots, cache=cache, layer=layer)
        return queries, cache

    def attend(
        self,
        queries: Symbol,
        cache: LayerCache,
        layer: AttentionLayer,
        sinks: torch.Tensor | None,
        sparing: Sparing = DENSE,
        log_weights: torch.Tensor | None = None,
    ) -> Symbol:
        inputs, out = self.inputs, self.new(queries.width, self.dtype, "rows")
        attention = self.shared.attention(layer, sparing)
        listing = inputs.listing(attention, cache.group)
        launch = partial(
            attention.launch, queries.memory, out.memory, cache=cache, scale=layer.scale, sinks=sinks
        )

        def attend(rows: int, sizes: Sizes | None) -> None:
            counts = sizes.tasks[attention] if sizes else attention.counts_for_graph(rows)
            launch(counts, words=inputs.words, listing=listing.on_device, log_weights=log_weights)

        self.launches.append(Launch(attend, "rows", is_ragged=True))
        return out

    def experts(
        self,
        x: Value,
        router_logits: Symbol,
        experts: Sequence[GatedMlp],
        routing: Routing,
        scale: float,
        add_to: Value | None,
        gating: Gating = SILU,
    ) -> Sum:
        x, device, count, top_k = self.narrow(x), self.device, len(experts), routing.top_k
        firsts, downs = [m for expert in experts for m in expert[:2]], [expert.down for expert in experts]
        if not (can_stack(firsts) and can_stack(downs)):
            raise SetupError("A layer's experts are stored in different formats.", "Use --device cpu.")
        _, shares, routes = self.route(router_logits, routing)
        inner = experts[0].gate.outputs
        widths = (2 * inner, inner, x.width)
        wide, gated, results = (self.new(top_k * width, self.dtype, x.extent) for width in widths)
        multiply = partial(product, device=device, exact=self.exact)
        first, down = stack(device, firsts), stack(device, downs)

        def compute(x: torch.Tensor, *by_pair: torch.Tensor) -> None:
            rows = len(x)
            wide, gated, results = (tensor.view(rows * top_k, -1) for tensor in by_pair)
            load = (min(rows, ceil_div(rows * top_k, count)), rows)
            multiply(x, wide, routes, matrix=first, rows_per_expert=load)
            by_row.combine(wide[:, :inner], gated, wide[:, inner:], function="swiglu", gating=gating)
            multiply(gated, results, routes, matrix=down, rows_per_expert=load)

        self.record(compute, x, wide, gated, results)
        return self.mix_experts(results, shares, scale, add_to)

    def route(self, logits: Symbol, routing: Routing) -> tuple[Symbol, Symbol, torch.Tensor]:
        """Each row's experts and their weights, and each expert's rows."""
        if (size := (logits.width, 1 + len(logits.memory))) not in self._routes:
            self._routes[size] = self.device.empty(size, torch.int32)
        chosen, shares = (
            self.new(routing.top_k, kind, logits.extent) for kind in (torch.int32, torch.float32)
        )
        true_rows = self.inputs.num_rows if logits.extent == "rows" else self.inputs.num_output_rows
        route = partial(by_expert.route, routing=routing)
        self.record(route, logits, chosen, shares, routes=self._routes[size], true_rows=true_rows)
        return chosen, shares, self._routes[size]

    def mix_experts(self, results: Symbol, shares: Symbol, scale: float, add_to: Value | None) -> Sum:
        mixed = self.new(results.width // shares.width, torch.float32, results.extent)
        self.record(by_expert.mix, results, shares, mixed)
        return Sum((self.computed(add_to) if add_to else None, mixed), scale)

    def output_rows(self, x: Value) -> Symbol:
        return self.pool(x, "last")

    def embed_places(self, x: Value, positions: Matrix, first_position: int, segments: Matrix) -> Sum:
        by_segment = self.lookup(segments, self.inputs.segments())
        by_position = self.lookup(positions, self.inputs.positions, shift=first_position)
        return Sum((self.computed(x), self.combine(by_segment, by_position, torch.float32)), 1.0)

    def bidirectional_attention(self, q: Value, k: Value, v: Value, heads: int, scale: float) -> Symbol:
        q, k, v = self.narrow(q), self.narrow(k), self.narrow(v)
        inputs, out = self.inputs, self.new(q.width, self.dtype, "rows")
        launch = partial(bidirectional_attention, q.memory, k.memory, v.memory, out.memory)

        def attend(rows: int, sizes: Sizes | None) -> None:
            assert sizes
            last_rows, positions = (
                inputs.output_rows.on_device[: sizes.output_rows],
                inputs.positions.on_device,
            )
            launch(
                last_rows=last_rows, positions=positions, longest=sizes.longest_span, heads=heads, scale=scale
            )

        self.launches.append(Launch(attend, "rows", is_ragged=True))
        return out

    def pool(self, x: Value, pooling: Pooling) -> Symbol:
        x, inputs = self.computed(x), self.inputs
        out = self.new(x.width, torch.float32, "output_rows")
        pool = partial(by_row.pool, x.memory, pooling=pooling)
        self.record(pool, out, last_rows=inputs.output_rows, positions=inputs.positions)
        return out

    def computed(self, value: Value, dtype: torch.dtype | None = None) -> Symbol:
        """Records what is still owed for it. `dtype` is a wish, which only a norm grants."""
        if isinstance(value, Symbol):
            return value
        if isinstance(value, Normed):
            value.result = value.result or self._norm(value, dtype or self.dtype)
            return value.result
        if isinstance(value.terms, tuple):
            residual, branch = value.terms
            value.terms = self.combine(branch, residual, torch.float32, scale=value.scale)
        return value.terms

    def _norm(self, normed: Normed, dtype: torch.dtype) -> Symbol:
        source = normed.x
        norm = partial(by_row.norm, weight=normed.weight, bias=normed.bias, epsilon=normed.epsilon)
        if isinstance(source, Sum) and isinstance(source.terms, tuple):
            residual, branch = source.terms
            if residual is not None and residual.memory.is_contiguous():
                out = self.new(branch.width, dtype, branch.extent)
                source.terms = self.new(branch.width, torch.float32, branch.extent)
                self.record(norm, branch, out, residual, source.terms, scale=source.scale)
                return out
        x = self.computed(source)
        out = self.new(x.width, dtype, x.extent)
        self.record(norm, x, out)
        return out

    def narrow(self, value: Value) -> Symbol:
        x = self.computed(value)
        return x if x.memory.dtype == self.dtype else self.combine(x, None, self.dtype)

    def combine(self, x: Symbol, other: Symbol | None, dtype: torch.dtype, **how: object) -> Symbol:
        out = self.new(x.width, dtype, x.extent)
        self.record(by_row.combine, x, out, *([other] if other else []), **how)
        return out

    def lookup(self, table: Matrix, ids: Column, **how: object) -> Symbol:
        out = self.new(table.inputs, torch.float32, "rows")
        self.record(lookup, out, table=table, ids=ids, device=self.device, **how)
        return out

    def record(self, function: Callable[..., object], /, *symbols: Symbol, **fixed: object) -> None:
        """The function will get each symbol's rows of the step, and each column's words."""
        tensors = [symbol.memory for symbol in symbols]

        def run(rows: int, sizes: Sizes | None) -> None:
            named = {
                name: each.on_device if isinstance(each, Column) else each for name, each in fixed.items()
            }
            function(*(tensor[:rows] for tensor in tensors), **named)

        self.launches.append(Launch(run, symbols[0].extent))


def _torch_product(x: torch.Tensor, out: torch.Tensor, *, matrix: Matrix, bias: torch.Tensor | None) -> None:
    if bias is None:
        torch.mm(x, matrix.values.T, out=out)
    else:
        torch.addmm(bias, x, matrix.values.T, out=out)
