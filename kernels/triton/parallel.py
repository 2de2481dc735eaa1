"""Records the parallel ops. An exchange is in no graph, so it cuts a step into pieces."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from greenroom.kernels.latent_ops import LatentLayer
from greenroom.kernels.ops import AttentionLayer, GatedMlp, Gating, Routing
from greenroom.kernels.parallel_ops import Work
from greenroom.kernels.triton import rows as by_row
from greenroom.kernels.triton.device import Device, download
from greenroom.kernels.triton.inputs import Sizes
from greenroom.kernels.triton.matrices import Matrix, to_device
from greenroom.kernels.triton.product import product
from greenroom.kernels.triton.program import Launch
from greenroom.kernels.triton.symbols import Symbol, Value
from greenroom.kernels.weights import Array

if TYPE_CHECKING:
    from greenroom.kernels.triton.recorder import Recorder


class ParallelRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops

    def exchange(self, inputs: Sequence[Value], widths: Sequence[int], work: Work) -> list[Symbol]:
        sources = list(map(self._ops.computed, inputs))
        outs = [
            self._ops.new(width, torch.float32, sources[0].extent if sources else "rows") for width in widths
        ]
        self._record(work, *sources, *outs)
        return outs

    def width(self, x: Value) -> int:
        return self._ops.computed(x).width

    def embed_part(self, table: Matrix, first_token: int, scale: float) -> Symbol:
        ops = self._ops
        return ops.lookup(table, ops.inputs.tokens, shift=-first_token, scale=scale, is_part=True)

    def attend_stripe(
        self, q: Value, k: Value, v: Value, rotation: Symbol, layer: AttentionLayer
    ) -> tuple[Symbol, Symbol]:
        ops = self._ops
        written, log_weights = (
            ops.write(q, k, v, rotation, layer),
            ops.new(layer.heads, torch.float32, "rows"),
        )
        return ops.attend(*written, layer, None, log_weights=log_weights.memory), log_weights

    def attend_latent_stripe(self, queries: Value, layer: LatentLayer, rest: Value) -> tuple[Symbol, Symbol]:
        log_weights = self._ops.new(layer.heads, torch.float32, "rows")
        return self._ops.latent.attend(queries, layer, rest, log_weights=log_weights.memory), log_weights

    def experts_elsewhere(
        self,
        x: Value,
        router_logits: Symbol,
        routing: Routing,
        scale: float,
        add_to: Value | None,
        work: Work,
    ) -> Value:
        ops, x = self._ops, self._ops.narrow(x)
        chosen, shares, _ = ops.route(router_logits, routing)

        def call(x: torch.Tensor, chosen: torch.Tensor, results: torch.Tensor) -> Callable[[], None]:
            on_host = np.empty((*chosen.shape, x.shape[1]), np.float32)
            wait = work(x.float().cpu().numpy(), chosen.cpu().numpy(), on_host)

            def finish() -> None:
                if wait:
                    wait()
                results.copy_(torch.from_numpy(on_host).flatten(1))

            return finish

        results = ops.new(routing.top_k * x.width, ops.dtype, x.extent)
        self._record(call, x, chosen, results)
        return ops.mix_experts(results, shares, scale, add_to)

    def _record(self, work: Work, *symbols: Symbol) -> None:
        tensors, extent = [symbol.memory for symbol in symbols], symbols[0].extent
        unfinished: list[Callable[[], None] | None] = []

        def begin(rows: int, sizes: Sizes | None) -> None:
            unfinished.append(work(*(tensor[:rows] for tensor in tensors)))

        def end(rows: int, sizes: Sizes | None) -> None:
            if finish := unfinished.pop():
                finish()

        self._ops.launches += [Launch(begin, extent, True, "begin"), Launch(end, extent, True, "end")]


def run_experts(
    device: Device,
    exact: bool,
    x: Array,
    chosen: Array,
    experts: Sequence[GatedMlp],
    gating: Gating,
    dtype: str,
) -> Array:
    """One expert at a time, since a stack would have to be made anew whenever one came or went."""
    kind, flat = getattr(torch, dtype), chosen.ravel()
    pairs = np.flatnonzero(flat >= 0)
    pairs = pairs[np.argsort(flat[pairs], kind="stable")]
    inputs = to_device(device, x[pairs // chosen.shape[1]]).to(kind)
    gates, ups, gated = (device.empty((len(pairs), experts[0].gate.outputs), kind) for _ in range(3))
    results, multiply = device.empty(inputs.shape, kind), partial(product, device=device, exact=exact)
    ends = np.cumsum(np.bincount(flat[pairs], minlength=len(experts))).tolist()
    runs = [
        (expert, slice(*run))
        for expert, *run in zip(experts, [0, *ends], ends, strict=False)
        if run[0] < run[1]
    ]
    for expert, own in runs:
        device.submit(partial(multiply, inputs[own], gates[own], matrix=expert.gate))
        device.submit(partial(multiply, inputs[own], ups[own], matrix=expert.up))
    device.submit(partial(by_row.combine, gates, gated, ups, function="swiglu", gating=gating))
    for expert, own in runs:
        device.submit(partial(multiply, gated[own], results[own], matrix=expert.down))
    device.mark_progress()
    return download(device, results).float().numpy()
