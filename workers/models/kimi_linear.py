"""Kimi Linear: delta nets in which each channel of a key has its own decay, beside latent attention.

The decays tell the order of tokens, so attention has no RoPE.
"""

from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.families.hybrid import KimiDetails
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.experts import read_mlp
from greenroom.workers.models.latent import LatentAttention
from greenroom.workers.models.llama import Block, Llama, Mixer, RmsNorm
from greenroom.workers.models.recurrent import ShortConvolution, read_recurrence
from greenroom.workers.models.rope import NO_ROPE
from greenroom.workers.models.shared_experts import SharedExperts


class DeltaAttention:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        kimi, name = config.details_as(KimiDetails), f"model.layers.{index}.self_attn"
        shape, hidden = kimi.recurrence, config.hidden_size
        width, dim = shape.value_width, shape.value_dim
        self.norm = RmsNorm(config, weights, f"model.layers.{index}.input_layernorm")
        heights = {"q": width, "k": width, "v": width, "f_a": dim, "g_a": dim, "b": shape.heads}
        self.inputs = [weights.matrix(f"{name}.{part}_proj", rows, hidden) for part, rows in heights.items()]
        # The time steps and the output's gate pass through a narrow layer.
        self.time, self.gate = (weights.matrix(f"{name}.{part}_b_proj", width, dim) for part in "fg")
        self.convolutions = [ShortConvolution(weights, name, index, each) for each in kimi.convolutions]
        self.layer = read_recurrence(weights, name, index, shape)
        self.head_norm = RmsNorm(config, weights, f"{name}.o_norm", dim)
        self.output = weights.matrix(f"{name}.o_proj", hidden, width)

    def __call__(self, ops: Ops, x: Tensor, rotation: Tensor) -> Tensor:
        *qkv, time, gate, beta = ops.linears(self.norm(ops, x), self.inputs)
        (q,), (k,), (v,) = (convolve(ops, own) for convolve, own in zip(self.convolutions, qkv, strict=True))
        mixed = ops.recurrent.recur(q, k, v, ops.linear(time, self.time), beta, self.layer)
        gated = ops.gated(self.head_norm(ops, mixed), ops.linear(gate, self.gate), "sigmoid")
        return ops.linear(gated, self.output, add_to=x)


def _mixer(config: ModelConfig, weights: Weights, index: int) -> Mixer:
    kimi = config.details_as(KimiDetails)
    if index in kimi.recurrent_layers:
        return DeltaAttention(config, weights, index)
    attention = LatentAttention(config, weights, index, kimi.latent)
    return lambda ops, x, rotation: attention(ops, x)


def _feed_forward(config: ModelConfig, weights: Weights, index: int) -> Block:
    if index not in config.dense_layers:
        return SharedExperts(config, weights, index, config.details_as(KimiDetails).experts)
    layer = f"model.layers.{index}"
    # transformers saves a dense MLP under the name that published checkpoints give only to experts.
    name = "block_sparse_moe" if f"{layer}.block_sparse_moe.up_proj.weight" in weights else "mlp"
    norm = RmsNorm(config, weights, f"{layer}.post_attention_layernorm")
    gate, up, down = read_mlp(weights, f"{layer}.{name}", config.hidden_size, config.intermediate_size)
    return lambda ops, x: ops.linear(ops.swiglu(norm(ops, x), gate, up), down, add_to=x)


def kimi_linear(config: ModelConfig, weights: Weights) -> Llama:
    model = Llama(config, weights, _feed_forward, _mixer)
    model.rope = NO_ROPE
    return model
