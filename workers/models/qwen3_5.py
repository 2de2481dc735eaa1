"""Qwen3.5 and Qwen3-Next: three gated delta nets to each layer of gated attention."""

import numpy as np

from greenroom.kernels.ops import AttentionLayer, Matrix, Ops, Tensor
from greenroom.spec.families.hybrid import Hybrid
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.recurrent import Recurrence
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.experts import Experts, read_mlp
from greenroom.workers.models.llama import Block, Llama, Mixer, Mlp, RmsNorm
from greenroom.workers.models.recurrent import ShortConvolution, read_recurrence


def _unweave(weights: Weights, name: str, inputs: int, heads: int, *matrices: list[int]) -> list[Matrix]:
    """The stored rows go head by head. Each matrix takes the next parts of every head, of these heights."""
    heights = [height for matrix in matrices for height in matrix]
    rows = np.arange(heads * sum(heights)).reshape(heads, -1)
    parts = iter(np.split(rows, np.cumsum(heights), axis=1))
    indices = [np.concatenate([next(parts).ravel() for _ in matrix]) for matrix in matrices]
    return weights.slices(f"{name}.weight", (rows.size, inputs), indices)


def _read_inputs(weights: Weights, name: str, hidden: int, shape: Recurrence) -> list[Matrix]:
    """The projections to qkv, the output's gate, beta and the time step."""
    if f"{name}_qkvz.weight" in weights:  # Qwen3-Next's, which go by key head
        heads, run = shape.key_heads, shape.heads // shape.key_heads
        keys, values = shape.key_dim, run * shape.value_dim
        wide = _unweave(weights, f"{name}_qkvz", hidden, heads, [keys, keys, values], [values])
        return wide + _unweave(weights, f"{name}_ba", hidden, heads, [run], [run])
    qkv = 2 * shape.key_width + shape.value_width
    heights = {"qkv": qkv, "z": shape.value_width, "b": shape.heads, "a": shape.heads}
    return [weights.matrix(f"{name}_{part}", height, hidden) for part, height in heights.items()]


class GatedDeltaNet:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        hybrid, name = config.details_as(Hybrid), f"model.layers.{index}.linear_attn"
        shape, hidden = hybrid.recurrence, config.hidden_size
        self.norm = RmsNorm(config, weights, f"model.layers.{index}.input_layernorm")
        self.inputs = _read_inputs(weights, f"{name}.in_proj", hidden, shape)
        self.convolution = ShortConvolution(weights, name, index, hybrid.convolutions[0])
        self.layer = read_recurrence(weights, name, index, shape)
        # This norm alone has no 1 added to its weights.
        self.head_norm = weights.vector(f"{name}.norm.weight", shape.value_dim), config.rms_norm_eps
        self.output = weights.matrix(f"{name}.out_proj", hidden, shape.value_width)

    def __call__(self, ops: Ops, x: Tensor, rotation: Tensor) -> Tensor:
        qkv, gate, beta, time = ops.linears(self.norm(ops, x), self.inputs)
        q, k, v = self.convolution(ops, qkv)
        mixed = ops.rms_norm(ops.recurrent.recur(q, k, v, time, beta, self.layer), *self.head_norm)
        return ops.linear(ops.gated(mixed, gate, "silu"), self.output, add_to=x)


class GatedAttention:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        name, hidden = f"model.layers.{index}.self_attn", config.hidden_size
        own_heads, own_kv_heads = (len(weights.share.part(count)) for count in (heads, kv_heads))
        self.layer = AttentionLayer(index, own_heads, own_kv_heads, dim, config.attention_multiplier)
        self.norm = RmsNorm(config, weights, f"model.layers.{index}.input_layernorm")
        self.inputs = _unweave(weights.by_outputs(heads, dim), f"{name}.q_proj", hidden, heads, [dim], [dim])
        by_kv_head = weights.by_outputs(kv_heads, dim)
        self.inputs += [by_kv_head.matrix(f"{name}.{part}_proj", kv_heads * dim, hidden) for part in "kv"]
        self.q_norm, self.k_norm = (RmsNorm(config, weights, f"{name}.{part}_norm", dim) for part in "qk")
        self.output = weights.by_inputs(heads, dim).matrix(f"{name}.o_proj", hidden, heads * dim)

    def __call__(self, ops: Ops, x: Tensor, rotation: Tensor) -> Tensor:
        q, gate, k, v = ops.linears(self.norm(ops, x), self.inputs)
        mixed = ops.attention(self.q_norm(ops, q), self.k_norm(ops, k), v, rotation, self.layer)
        return ops.linear(ops.gated(mixed, gate, "sigmoid"), self.output, add_to=x)


class GatedSharedExpert(Experts):
    """Beside the routed experts is one that every token takes, as far as a gate lets it."""

    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        super().__init__(config, weights, index)
        name, inner = f"model.layers.{index}.mlp.shared_expert", config.details_as(Hybrid).shared_size
        self.shared = read_mlp(weights, name, config.hidden_size, inner)
        self.shared_gate = weights.matrix(f"{name}_gate", 1, config.hidden_size, exact=True)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        normed = self.norm(ops, x)
        shared = ops.linear(ops.swiglu(normed, self.shared.gate, self.shared.up), self.shared.down)
        x = ops.add(x, ops.gated(shared, ops.linear(normed, self.shared_gate), "sigmoid"))
        return ops.experts(normed, ops.linear(normed, self.router), self.experts, self.routing, 1.0, add_to=x)


def _mixer(config: ModelConfig, weights: Weights, index: int) -> Mixer:
    is_recurrent = index in config.details_as(Hybrid).recurrent_layers
    return (GatedDeltaNet if is_recurrent else GatedAttention)(config, weights, index)


def feed_forward(config: ModelConfig, weights: Weights, index: int) -> Block:
    has_experts = config.num_local_experts and index not in config.dense_layers
    return (GatedSharedExpert if has_experts else Mlp)(config, weights, index)


def qwen3_5(config: ModelConfig, weights: Weights) -> Llama:
    return Llama(config, weights, feed_forward, _mixer)
