"""The models' kinds of attention as heads need them: they can also write keys and values, and no more."""

from dataclasses import replace
from typing import Any, Protocol

from greenroom.kernels.latent_ops import Turning
from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.families.deepseek import DeepseekDetails
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.latent import LatentAttention
from greenroom.workers.models.llama import Attention, RmsNorm
from greenroom.workers.models.qwen3_5 import GatedAttention


class Writer(Protocol):
    norm: RmsNorm

    def __call__(self, ops: Ops, x: Tensor, rotation: Tensor) -> Tensor: ...
    def write(self, ops: Ops, normed: Tensor, rotation: Tensor) -> None: ...


class PlainWriter(Attention):
    def __init__(
        self, config: ModelConfig, weights: Weights, index: int, inputs: int = 0, **sight: Any
    ) -> None:
        """`sight` has fields of its layer, which say what a query sees."""
        super().__init__(config, weights, index, inputs=inputs)
        self.layer = replace(self.layer, **sight)

    def write(self, ops: Ops, normed: Tensor, rotation: Tensor) -> None:
        k, v = ops.linears(normed, self.qkv[1:])
        ops.draft.write(self.head_norms[1](ops, k) if self.head_norms else k, v, rotation, self.layer)


class GatedWriter(GatedAttention):
    def __init__(self, config: ModelConfig, weights: Weights, index: int, first_key: int) -> None:
        super().__init__(config, weights, index)
        self.layer = replace(self.layer, first_key=first_key)

    def write(self, ops: Ops, normed: Tensor, rotation: Tensor) -> None:
        k, v = ops.linears(normed, self.inputs[2:])
        ops.draft.write(self.k_norm(ops, k), v, rotation, self.layer)


class LatentWriter(LatentAttention):
    def __init__(self, config: ModelConfig, weights: Weights, index: int, first_key: int) -> None:
        super().__init__(config, weights, index, config.details_as(DeepseekDetails).latent)
        self.layer = replace(self.layer, first_key=first_key)

    def write(self, ops: Ops, normed: Tensor, rotation: Tensor) -> None:
        turning = Turning(rotation, self.shape.kv_lora_rank, self.shape.rope_interleave)
        ops.latent.write(self.store, ops.linear(normed, self.down[0]), turning, self.latent_norm)
