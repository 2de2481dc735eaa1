"""Gemma 3's text model: a norm on each side of every block, and a RoPE for each kind of layer."""

from typing import NamedTuple

from greenroom.kernels.ops import GELU_TANH, Ops, Tensor
from greenroom.spec.families.sliding import GemmaDetails
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.experts import read_mlp
from greenroom.workers.models.llama import Attention, Llama, RmsNorm
from greenroom.workers.models.rope import rope_frequencies


class Rotations(NamedTuple):
    full: Tensor
    sliding: Tensor


class GemmaAttention(Attention):
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        super().__init__(config, weights, index)
        self.after = RmsNorm(config, weights, f"model.layers.{index}.post_attention_layernorm")

    def __call__(self, ops: Ops, x: Tensor, rotation: Rotations) -> Tensor:
        own = rotation.full if self.layer.window is None else rotation.sliding
        branch = ops.linear(self.mix(ops, self.norm(ops, x), own), self.output)
        return ops.add(x, self.after(ops, branch))


class GemmaMlp:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        name = f"model.layers.{index}"
        self.before = RmsNorm(config, weights, f"{name}.pre_feedforward_layernorm")
        self.mlp = read_mlp(weights, f"{name}.mlp", config.hidden_size, config.intermediate_size)
        self.after = RmsNorm(config, weights, f"{name}.post_feedforward_layernorm")

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        inner = ops.swiglu(self.before(ops, x), self.mlp.gate, self.mlp.up, GELU_TANH)
        return ops.add(x, self.after(ops, ops.linear(inner, self.mlp.down)))


class Gemma(Llama):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights, GemmaMlp, GemmaAttention)
        self.sliding_rope = rope_frequencies(config, rope=config.details_as(GemmaDetails).sliding_rope)

    def shared(self, ops: Ops) -> Rotations:
        return Rotations(ops.rotation(*self.rope), ops.rotation(*self.sliding_rope))
