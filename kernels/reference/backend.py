"""The reference back end, which runs the model's Python again for every step."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from greenroom.kernels.backend import Capacity, Forward, Span, WholeSequence, whole_spans
from greenroom.kernels.draft_ops import Pass, PassExecutor, Places, Ring
from greenroom.kernels.lora_ops import DeltaShape
from greenroom.kernels.ops import GatedMlp, Gating, Ops, Tensor
from greenroom.kernels.reference.cache import ReferenceCache
from greenroom.kernels.reference.lora import ReferenceDeltas
from greenroom.kernels.reference.ops import Linear, ReferenceOps
from greenroom.kernels.reference.sampler import ReferenceSampler, sample_spans
from greenroom.kernels.reference.sparse import Votes
from greenroom.kernels.weights import GROUP, Array, Dense, Quantized, Weight
from greenroom.spec.block_layout import KV_BYTES
from greenroom.spec.sampling import SamplingParams, TokenScores


class ReferenceExecutor:
    def __init__(
        self, forward: Callable[[Ops], Tensor | None], cache: ReferenceCache, tick: Callable[[], None]
    ) -> None:
        self._forward = forward
        self._tick = tick
        self._cache = cache
        self._votes: Votes = {}
        self._logits = torch.empty(0)

    @torch.inference_mode()
    def run(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        self._compute(spans)
        return sample_spans(self._logits, spans, self._tick) if self._logits.shape[1] else ([], {})

    @torch.inference_mode()
    def encode(self, sequences: list[WholeSequence]) -> Array:
        self._compute(whole_spans(sequences))
        return self.logits(len(sequences))

    def logits(self, rows: int) -> Array:
        return self._logits[:rows].numpy()

    def remembered(self, ring: Ring, only: Places = ...) -> Array:
        return self._cache.ring(ring)[only].numpy()

    def _compute(self, spans: list[Span]) -> None:
        logits = self._forward(ReferenceOps(spans, self._cache, self._tick, self._votes))
        self._logits = torch.empty(0, 0) if logits is None else logits


class ReferenceBackend:
    kv_dtypes = tuple(KV_BYTES)

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self.description = f"reference (torch {torch.__version__}), {threads} threads"
        self.numerics = f"reference/{torch.__version__}"
        self._progress = 0

    def quantize(self, weight: Dense, format: str) -> Quantized:
        groups = weight.to_float32().reshape(*weight.shape[:-1], -1, GROUP)
        extreme = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)
        scales = np.abs(extreme) / 127 if format == "q8_0" else extreme / -8
        scaled = groups * np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
        if format == "q8_0":
            codes = 128 + np.trunc(scaled + np.copysign(0.5, scaled.astype(np.float64)))
        else:
            codes = np.minimum(15, np.trunc(scaled + 8.5))
        return Quantized(
            format, codes.astype(np.uint8).reshape(weight.shape), scales[..., 0].astype(np.float16)
        )

    def matrix(self, weight: Weight, bias: Array | None = None) -> Linear:
        return Linear(self.vector(weight.to_float32()), None if bias is None else self.vector(bias))

    def vector(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values)

    def deltas(self, shape: DeltaShape) -> ReferenceDeltas:
        return ReferenceDeltas()

    def sampler(self, params: SamplingParams, prompt_length: int) -> ReferenceSampler:
        return ReferenceSampler(params, prompt_length)

    def compile(self, forward: Forward, capacity: Capacity) -> ReferenceExecutor:
        return ReferenceExecutor(forward, ReferenceCache(capacity), self._tick)

    def compile_with(
        self, forward: Forward, capacity: Capacity, passes: Sequence[Pass]
    ) -> tuple[PassExecutor, list[PassExecutor]]:
        cache = ReferenceCache(capacity)
        further: list[PassExecutor] = [ReferenceExecutor(each.forward, cache, self._tick) for each in passes]
        return ReferenceExecutor(forward, cache, self._tick), further

    @torch.inference_mode()
    def run_experts(
        self, x: Array, chosen: Array, experts: Sequence[GatedMlp], gating: Gating, activation_dtype: str
    ) -> Array:
        ops, results = ReferenceOps([], ReferenceCache(Capacity(0, 0)), self._tick, {}), []
        for index, (gate, up, down) in enumerate(experts):
            rows = torch.from_numpy(x[np.nonzero(chosen == index)[0]])
            results.append(ops.linear(ops.swiglu(rows, gate, up, gating), down))
        return torch.cat(results).numpy()

    def bytes_per_weight(self, format: str) -> float:
        return 4

    def progress(self) -> int:
        return self._progress

    def _tick(self) -> None:
        self._progress += 1
