"""Records the parallel ops."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from greenroom.kernels.latent_ops import LatentLayer
from greenroom.kernels.ops import AttentionLayer, Routing
from greenroom.kernels.parallel_ops import Work
from greenroom.kernels.weights import Array

if TYPE_CHECKING:
    from greenroom.kernels.cpu.recorder import PackedMatrix, Recorder, Symbol, Value


class Exchange(NamedTuple):
    place: int  # the number of ops before it
    output_rows_only: bool
    work: Work
    arrays: list[Array]


class ParallelRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self.exchanges: list[Exchange] = []
        self._ops = ops

    def exchange(self, inputs: Sequence["Value"], widths: Sequence[int], work: Work) -> list["Symbol"]:
        ops = self._ops
        sources = list(map(ops.computed, inputs))
        outs = [ops.new(width, like=sources[0] if sources else None) for width in widths]
        # Their memory may last have held a wider tensor, and ops rely on a row's padding being zeros.
        for out in outs:
            if out.width < out.memory.shape[1]:
                ops.program.clear(out.native)
        symbols = [*sources, *outs]
        arrays = [symbol.memory[:, : symbol.width] for symbol in symbols]
        self.exchanges.append(Exchange(ops.program.size(), symbols[0].output_rows_only, work, arrays))
        return outs

    def width(self, x: "Value") -> int:
        return x.width

    def embed_part(self, table: "PackedMatrix", first_token: int, scale: float) -> "Symbol":
        out = self._ops.new(table.inputs)
        self._ops.program.embed_part(self._ops.borrow(table), first_token, scale, out.native)
        return out

    def attend_stripe(
        self, q: "Value", k: "Value", v: "Value", rotation: "Symbol", layer: AttentionLayer
    ) -> tuple["Symbol", "Symbol"]:
        ops = self._ops
        q, k, v = ops.computed(q), ops.computed(k), ops.computed(v)
        shape, store = ops.attention_shape(q, k, v, rotation, layer, None), ops.store(layer.store)
        out, log_weights = ops.new(q.width), ops.new(layer.heads)
        ops.program.stripe_attention(
            q.native, k.native, v.native, rotation.native, shape, store, out.native, log_weights.native
        )
        return out, log_weights

    def attend_latent_stripe(
        self, queries: "Value", layer: LatentLayer, rest: "Value"
    ) -> tuple["Symbol", "Symbol"]:
        log_weights = self._ops.new(layer.heads)
        return self._ops.latent.attend(queries, layer, rest, log_weights=log_weights), log_weights

    def experts_elsewhere(
        self,
        x: "Value",
        router_logits: "Symbol",
        routing: Routing,
        scale: float,
        add_to: "Value | None",
        work: Work,
    ) -> "Symbol":
        ops, top_k = self._ops, routing.top_k
        x, residual = ops.computed(x), ops.computed(add_to) if add_to else None
        width, stride = x.width, x.memory.shape[1]
        choices = ops.new(2 * top_k, like=x)
        ops.program.route(router_logits.native, ops.routing(routing, router_logits.width), choices.native)

        def call(x: Array, choices: Array, results: Array) -> Callable[[], None] | None:
            results = results.reshape(len(x), top_k, stride)
            results[..., width:] = 0
            return work(x, choices[:, :top_k].astype(np.int32), results[..., :width])

        (results,) = self.exchange([x, choices], [top_k * stride], call)
        out = ops.new(width, like=x)
        ops.program.mix_experts(
            results.native, choices.native, residual and residual.native, scale, out.native
        )
        return out
