"""Mixtral, Qwen3-MoE and GraniteMoE: Llama with routed experts in place of the MLP."""

from collections.abc import Sequence
from functools import partial

from greenroom.kernels.ops import GatedMlp, Ops, Routing, Tensor
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.llama import Block, Llama, Mlp, RmsNorm

Names = tuple[str, str, str]  # of the gate, up and down projections

# Checkpoints name these in many ways: as published, as transformers holds them, and as GGUF files do.
_BLOCKS = ("block_sparse_moe", "mlp")
_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
_SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_STACKED = (
    ("input_linear.weight", "input_linear.weight", "output_linear.weight"),
    ("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"),
    ("gate_proj.weight", "up_proj.weight", "down_proj.weight"),
)


def read_mlp(
    weights: Weights, name: str, hidden: int, inner: int, bias: bool = False, parts: Names = _SEPARATE[0]
) -> GatedMlp:
    (gate, up, down), (widening, narrowing) = parts, weights.for_mlp(inner)
    return GatedMlp(
        widening.matrix(f"{name}.{gate}", inner, hidden, bias=bias),
        widening.matrix(f"{name}.{up}", inner, hidden, bias=bias),
        narrowing.matrix(f"{name}.{down}", hidden, inner, bias=bias),
    )


def read_experts(
    weights: Weights, block: str, count: int, hidden: int, inner: int, bias: bool = False
) -> Sequence[GatedMlp]:
    return weights.experts(block, count, partial(_read_some, block, (count, hidden, inner), bias))


def _read_some(
    block: str, shape: tuple[int, int, int], bias: bool, weights: Weights, wanted: Sequence[int]
) -> list[GatedMlp]:
    count, hidden, inner = shape
    stacked = next((names for names in _STACKED if f"{block}.{names[0]}" in weights), None)
    if stacked is None or bias:
        parts = _SEPARATE[f"{block}.experts.0.w1.weight" in weights]
        return [read_mlp(weights, f"{block}.experts.{i}", hidden, inner, bias, parts) for i in wanted]
    gate, up, down = (f"{block}.{name}" for name in stacked)
    height = 2 * inner if gate == up else inner  # in a shared stack, the gate's rows come first
    widening, narrowing = weights.for_mlp(inner)
    gates, ups = (
        widening.slices(name, (count, height, hidden), [(expert, rows) for expert in wanted])
        for name, rows in ((gate, slice(inner)), (up, slice(-inner, None)))
    )
    return list(map(GatedMlp, gates, ups, narrowing.slices(down, (count, hidden, inner), list(wanted))))


class Experts:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        layer, count, hidden = f"model.layers.{index}", config.num_local_experts, config.hidden_size
        places = [(f"{layer}.{block}", router) for block in _BLOCKS for router in _ROUTERS]
        block, router = next((place for place in places if ".".join(place) in weights), places[0])
        self.norm = RmsNorm(config, weights, f"{layer}.post_attention_layernorm")
        self.router = weights.exact_matrix(f"{block}.{router}", count, hidden)
        self.experts = read_experts(weights, block, count, hidden, config.expert_size)
        self.routing = Routing(config.num_experts_per_tok, config.norm_topk_prob)
        self.residual_scale = config.residual_multiplier

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        normed = self.norm(ops, x)
        router_logits = ops.linear(normed, self.router)
        return ops.experts(normed, router_logits, self.experts, self.routing, self.residual_scale, add_to=x)


def _feed_forward(config: ModelConfig, weights: Weights, index: int) -> Block:
    return (Mlp if index in config.dense_layers else Experts)(config, weights, index)


def llama_with_experts(config: ModelConfig, weights: Weights) -> Llama:
    return Llama(config, weights, _feed_forward)
