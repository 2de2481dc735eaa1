"""The CPU back end: picks a native module, packs weights for it, and runs recordings."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from greenroom.kernels.backend import BackendUnavailableError, Capacity, Forward, Span, WholeSequence
from greenroom.kernels.cpu.cache import CpuCache
from greenroom.kernels.cpu.lora import CpuDeltas
from greenroom.kernels.cpu.memory import Arena, reserve_small
from greenroom.kernels.cpu.recorder import PackedMatrix, Recorder
from greenroom.kernels.draft_ops import Pass, PassExecutor, Places, Ring
from greenroom.kernels.lora_ops import DeltaShape
from greenroom.kernels.noise import noise_key
from greenroom.kernels.ops import GatedMlp, Gating, Ops, Tensor
from greenroom.kernels.weights import CODE_FORMATS, GROUP, Array, Dense, Packed, Quantized, Weight
from greenroom.spec.block_layout import FLOAT_BYTES, KV_BYTES, BlockLayout
from greenroom.spec.errors import SetupError
from greenroom.spec.sampling import SamplingParams, TokenScores

# Raise this with any change that alters a bit of a result or of a packed matrix: caches are keyed by it.
KERNEL_VERSION = 1
ISA_VARIABLE = "GREENROOM_CPU_ISA"


def _module(isa: str) -> ModuleType:
    try:
        return import_module(f"greenroom.kernels.cpu._{isa}")
    except ImportError:
        raise BackendUnavailableError(
            "Greenroom's native kernels are not installed.",
            "To get them, install a C++20 compiler and Python's headers, then reinstall Greenroom.",
        ) from None


def instruction_sets() -> list[str]:
    """Those that this machine can run, best first."""
    names: list[str] = _module("portable").supported_instruction_sets()
    return names


class CpuExecutor:
    def __init__(self, forward: Callable[[Ops], Tensor | None], recorder: Recorder) -> None:
        self._recorder = recorder
        self._cache = recorder.cache
        self._exchanges = recorder.parallel.exchanges
        self._logits: Array = np.empty((0, 0), np.float32)
        if (result := forward(recorder)) is not None:
            logits = recorder.computed(result)
            recorder.program.set_logits(logits.native)
            self._logits = logits.memory[:, : logits.width]

    def run(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        for _ in self.compute(spans):
            pass
        return self.conclude(spans)

    def compute(self, spans: list[Span]) -> Iterator[None]:
        if not self._exchanges:
            return
        first, counts = 0, [sum(span[2] for span in spans), sum(span[3] for span in spans)]
        for end, output_rows_only, work, arrays in self._exchanges:
            self._recorder.program.run_part(spans, first, end)
            first, rows = end, counts[output_rows_only]
            if rows and (finish := work(*[array[:rows] for array in arrays])):
                yield
                finish()

    def conclude(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        first = self._exchanges[-1].place if self._exchanges else 0
        tokens, scores = self._recorder.program.run(spans, first)
        return tokens, {row: TokenScores(*fields) for row, fields in scores.items()}

    def encode(self, sequences: list[WholeSequence]) -> Array:
        self._recorder.program.encode(sequences)
        return self.logits(len(sequences))

    def logits(self, rows: int) -> Array:
        return self._logits[:rows]

    def remembered(self, ring: Ring, only: Places = ...) -> Array:
        return self._cache.ring(ring)[only]

    def sparse_reads(self) -> tuple[int, int]:
        """So far: the tokens that sparse attention could see, and those whose values it read."""
        reads = self._recorder.sparse.reads
        return reads.visible, reads.read

    @property
    def block_layout(self) -> BlockLayout:
        return self._cache.places.layout("pages")

    def export_blocks(self, blocks: list[int], targets: list[Array]) -> None:
        for block, target in zip(blocks, targets, strict=True):
            target[:] = self._cache.blocks[block]

    def import_blocks(self, blocks: list[int], sources: list[Array]) -> None:
        for block, source in zip(blocks, sources, strict=True):
            self._cache.blocks[block] = source


class CpuBackend:
    layout = f"cpu/{KERNEL_VERSION}"
    kv_dtypes = tuple(KV_BYTES)

    def __init__(self, threads: int, isa: str | None = None) -> None:
        supported = instruction_sets()
        isa = isa or os.environ.get(ISA_VARIABLE) or supported[0]
        if isa not in supported:
            raise SetupError(
                f"This machine cannot run the instruction set {isa!r}.",
                f"Unset {ISA_VARIABLE}, or set it to one of: {', '.join(supported)}.",
            )
        self.description = f"cpu ({isa}), {threads} threads"
        # Every instruction set with a fused multiply-add computes the same bits.
        self.numerics = f"cpu/{KERNEL_VERSION}/{'portable' if isa == 'portable' else 'fma'}"
        self._native = _module(isa)
        self._pool = self._native.ThreadPool(threads)
        self._arena = Arena()
        self._expert_runner = self._native.ExpertRunner(self._pool)

    def quantize(self, weight: Dense, format: str) -> Quantized:
        codes = np.empty(weight.shape, np.uint8)
        scales = np.empty((*weight.shape[:-1], weight.shape[-1] // GROUP), np.float16)
        quantize = getattr(self._native, f"quantize_{weight.format}")
        quantize(self._pool, np.ascontiguousarray(weight.values), CODE_FORMATS[format].bits, codes, scales)
        return Quantized(format, codes, scales)

    def matrix(self, weight: Weight, bias: Array | None = None) -> PackedMatrix:
        return self.bind(self._pack(weight, reserve_small), bias)

    def pack(self, weight: Weight) -> Packed:
        return self._pack(weight, self._arena.take)

    def _pack(self, weight: Weight, allocate: Callable[[int], Array]) -> Packed:
        if isinstance(weight, Dense):
            multiplier, parts = 1.0, [weight.values, None, None]
        else:
            multiplier, parts = weight.multiplier, [weight.codes, weight.scales, weight.minimums]
        outputs, inputs = weight.shape
        data = allocate(self._native.packed_bytes(weight.format, outputs, inputs))
        packed = Packed(weight.format, outputs, inputs, multiplier, data)
        contiguous = (part if part is None else np.ascontiguousarray(part) for part in parts)
        self._native.pack(self._pool, self.bind(packed).native, *contiguous)
        return packed

    def bind(self, packed: Packed, bias: Array | None = None) -> PackedMatrix:
        format, outputs, inputs = packed.format, packed.outputs, packed.inputs
        bias = None if bias is None else np.pad(bias, (0, -outputs % GROUP))
        native = self._native.Matrix(format, packed.data, outputs, inputs, packed.multiplier, bias)
        return PackedMatrix(native, format, outputs, inputs, (packed.data, bias))

    def vector(self, values: Array) -> Array:
        return values

    def deltas(self, shape: DeltaShape) -> CpuDeltas:
        return CpuDeltas(self._native, shape, self._arena.take)

    def sampler(self, params: SamplingParams, prompt_length: int) -> Any:
        return self._native.Sampler(
            noise_key=noise_key(params.seed, params.choice),
            prompt_length=prompt_length,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=params.logit_bias,
            min_tokens=params.min_tokens,
            stop_token_ids=params.stop_token_ids,
            logprobs=-1 if params.logprobs is None else params.logprobs,
            prompt_logprobs=-1 if params.prompt_logprobs is None else params.prompt_logprobs,
        )

    def compile(self, forward: Forward, capacity: Capacity) -> CpuExecutor:
        return self.compile_with(forward, capacity, [])[0]

    def compile_with(
        self, forward: Forward, capacity: Capacity, passes: Sequence[Pass]
    ) -> tuple[CpuExecutor, list[PassExecutor]]:
        cache = CpuCache(self._native, capacity)
        model = CpuExecutor(forward, Recorder(self._native, self._pool, capacity, cache))
        further: list[PassExecutor] = []
        for own_forward, rows, outputs in passes:
            own = replace(capacity, max_rows=rows, max_output_rows=outputs, max_sequences=capacity.num_slots)
            further.append(CpuExecutor(own_forward, Recorder(self._native, self._pool, own, cache)))
        cache.allocate()
        return model, further

    def run_experts(
        self, x: Array, chosen: Array, experts: Sequence[GatedMlp], gating: Gating, activation_dtype: str
    ) -> Array:
        width, native = x.shape[1], self._native
        padded = np.pad(x, ((0, 0), (0, -width % GROUP))) if width % GROUP else x
        results = np.empty((np.count_nonzero(chosen >= 0), padded.shape[1]), np.float32)
        natives = [native.Expert(gate.native, up.native, down.native) for gate, up, down in experts]
        self._expert_runner.run(padded, chosen, natives, native.Gating(*gating), results)
        return results[:, :width]

    def bytes_per_weight(self, format: str) -> float:
        return FLOAT_BYTES.get(format) or CODE_FORMATS[format].bytes_per_weight

    def progress(self) -> int:
        return int(self._pool.progress())
