"""The Triton back end: weights go to a device, and a model is recorded for it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
import triton

from greenroom.kernels.backend import BackendUnavailableError, Capacity, Forward
from greenroom.kernels.draft_ops import Pass
from greenroom.kernels.lora_ops import DeltaShape
from greenroom.kernels.ops import GatedMlp, Gating
from greenroom.kernels.triton import lora, matrices, parallel
from greenroom.kernels.triton.cuda import CudaDevice
from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.executor import TritonExecutor, TritonPass, record
from greenroom.kernels.triton.interpreted import InterpretedDevice
from greenroom.kernels.triton.sampler import SequenceSampler
from greenroom.kernels.triton.shared import Shared
from greenroom.kernels.weights import Array, Dense, Quantized, Weight
from greenroom.spec.block_layout import KV_BYTES
from greenroom.spec.machine import DeviceMemory
from greenroom.spec.options import WorkerOptions
from greenroom.spec.sampling import SamplingParams

# Raise this with any change that alters a bit of a result: caches are keyed by it.
KERNEL_VERSION = 1


class TritonBackend:
    kv_dtypes = tuple(KV_BYTES)

    def __init__(self, device: Device, exact: bool = False, graphs: bool = True) -> None:
        self.device = device
        mode = "exact" if exact else "fast"
        self.description = (
            f"triton {triton.__version__} on {device.name}, {mode}{'' if graphs else ', eager'}"
        )
        self.numerics = f"triton/{KERNEL_VERSION}/{triton.__version__}/{device.architecture}/{mode}"
        self._exact = exact
        self._graphs = graphs

    def quantize(self, weight: Dense, format: str) -> Quantized:
        return matrices.quantize(self.device, weight, format)

    def matrix(self, weight: Weight, bias: Array | None = None) -> matrices.Matrix:
        return matrices.upload_matrix(self.device, weight, bias)

    def vector(self, values: Array) -> torch.Tensor:
        return matrices.to_device(self.device, values)

    def deltas(self, shape: DeltaShape) -> lora.TritonDeltas:
        return lora.TritonDeltas(self.device, shape)

    def sampler(self, params: SamplingParams, prompt_length: int) -> SequenceSampler:
        return SequenceSampler(params, prompt_length)

    def compile(self, forward: Forward, capacity: Capacity) -> TritonExecutor:
        return self.compile_with(forward, capacity, ())[0]

    def compile_with(
        self, forward: Forward, capacity: Capacity, passes: Sequence[Pass]
    ) -> tuple[TritonExecutor, list[TritonPass]]:
        shared = Shared(self.device, capacity, self._exact)
        model = record(shared, forward, capacity)
        recordings = [
            record(shared, own, replace(capacity, max_rows=rows, max_output_rows=output_rows))
            for own, rows, output_rows in passes
        ]
        others = [TritonPass(each, self._graphs) for each in recordings]
        return TritonExecutor(model, self._graphs, others), others

    def run_experts(
        self, x: Array, chosen: Array, experts: Sequence[GatedMlp], gating: Gating, activation_dtype: str
    ) -> Array:
        return parallel.run_experts(self.device, self._exact, x, chosen, experts, gating, activation_dtype)

    def bytes_per_weight(self, format: str) -> float:
        return matrices.bytes_per_weight(format)

    def progress(self) -> int:
        return self.device.progress()

    def memory(self) -> DeviceMemory:
        return self.device.memory()

    def starting(self) -> AbstractContextManager[None]:
        return self.device.starting()


def open_triton(options: WorkerOptions, threads: int) -> TritonBackend:
    kind, _, index = (options.device or "cuda").partition(":")
    # The variable decides how kernels are defined, so it must be set before Triton is imported.
    if kind == "cpu" and not triton.knobs.runtime.interpret:
        raise BackendUnavailableError(
            "On a CPU the triton back end runs only under Triton's interpreter, which is for tests.",
            "Leave out --backend, or set TRITON_INTERPRET=1.",
        )
    if kind == "cuda" and triton.knobs.runtime.interpret:
        raise BackendUnavailableError(
            "With TRITON_INTERPRET set, the kernels cannot run on a GPU.", "Unset it, or add --device cpu."
        )
    torch.set_num_threads(threads)
    device = InterpretedDevice() if kind == "cpu" else CudaDevice(int(index or 0))
    return TritonBackend(device, options.exact, graphs=not options.enforce_eager)
