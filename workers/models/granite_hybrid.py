"""Granite 4: Mamba-2 layers beside a few of attention, and an MLP that any experts add to."""

import itertools

from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.families.hybrid import Hybrid
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.experts import Experts
from greenroom.workers.models.llama import Attention, Llama, Mixer, RmsNorm
from greenroom.workers.models.recurrent import ShortConvolution, read_recurrence
from greenroom.workers.models.rope import NO_ROPE


def _runs(*heights: int) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(heights, initial=0))]


class Mamba:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        hybrid, name = config.details_as(Hybrid), f"model.layers.{index}.mamba"
        shape, (convolution,), hidden = hybrid.recurrence, hybrid.convolutions, config.hidden_size
        self.norm = RmsNorm(config, weights, f"model.layers.{index}.input_layernorm")
        heights = (shape.value_width, convolution.width, shape.heads)
        self.inputs = weights.slices(f"{name}.in_proj.weight", (sum(heights), hidden), _runs(*heights))
        self.convolution = ShortConvolution(weights, name, index, convolution)
        skip = weights.vector(f"{name}.D", shape.heads)
        self.layer = read_recurrence(weights, name, index, shape)._replace(skip=skip)
        self.output_norm = RmsNorm(config, weights, f"{name}.norm", shape.value_width)
        self.output = weights.matrix(f"{name}.out_proj", hidden, shape.value_width)
        self.residual_scale = config.residual_multiplier

    def __call__(self, ops: Ops, x: Tensor, rotation: Tensor) -> Tensor:
        gate, vkq, time = ops.linears(self.norm(ops, x), self.inputs)
        v, k, q = self.convolution(ops, vkq)  # the paper's x, B and C
        mixed = ops.gated(ops.recurrent.recur(q, k, v, time, None, self.layer), gate, "silu")
        return ops.linear(self.output_norm(ops, mixed), self.output, self.residual_scale, add_to=x)


class SharedMlp:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        layer, hidden = f"model.layers.{index}", config.hidden_size
        name, inner = f"{layer}.shared_mlp", config.details_as(Hybrid).shared_size
        self.norm = RmsNorm(config, weights, f"{layer}.post_attention_layernorm")
        widening, narrowing = weights.for_mlp(inner)
        self.gate, self.up = widening.slices(
            f"{name}.input_linear.weight", (2 * inner, hidden), _runs(inner, inner)
        )
        self.down = narrowing.matrix(f"{name}.output_linear", hidden, inner)
        self.routed = Experts(config, weights, index) if config.num_local_experts else None
        self.residual_scale = config.residual_multiplier

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        normed, scale = self.norm(ops, x), self.residual_scale
        x = ops.linear(ops.swiglu(normed, self.gate, self.up), self.down, scale, add_to=x)
        if routed := self.routed:
            x = ops.experts(
                normed, ops.linear(normed, routed.router), routed.experts, routed.routing, scale, x
            )
        return x


def _mixer(config: ModelConfig, weights: Weights, index: int) -> Mixer:
    is_recurrent = index in config.details_as(Hybrid).recurrent_layers
    return (Mamba if is_recurrent else Attention)(config, weights, index)


def granite_hybrid(config: ModelConfig, weights: Weights) -> Llama:
    model = Llama(config, weights, SharedMlp, _mixer)
    if not config.details_as(Hybrid).has_rope:
        model.rope = NO_ROPE
    return model
