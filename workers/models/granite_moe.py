"""GraniteMoE: Llama with routed experts in place of the MLP."""

from greenroom.kernels.ops import GatedMlp, Ops, Tensor
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.llama import Llama, RmsNorm

# The router and the stacks of gate, up and down matrices: as published, from transformers, and from GGUF.
_NAMINGS = (
    ("router.layer.weight", "input_linear.weight", "input_linear.weight", "output_linear.weight"),
    ("router.weight", "experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"),
    ("router.weight", "gate_proj.weight", "up_proj.weight", "down_proj.weight"),
)


class Experts:
    def __init__(self, config: ModelConfig, weights: Weights, layer: str) -> None:
        count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        prefix = f"{layer}.block_sparse_moe."
        names = next((names for names in _NAMINGS if prefix + names[1] in weights), _NAMINGS[0])
        router, gate, up, down = (prefix + name for name in names)
        self.norm = RmsNorm(config, weights, f"{layer}.post_attention_layernorm")
        self.router = weights.exact_matrix(router, count, hidden)
        height = 2 * inner if gate == up else inner  # in a shared stack, the gate's rows come first
        gates, ups = (
            weights.slices(name, (count, height, hidden), [(expert, rows) for expert in range(count)])
            for name, rows in ((gate, slice(inner)), (up, slice(-inner, None)))
        )
        downs = weights.slices(down, (count, hidden, inner), list(range(count)))
        self.experts = list(map(GatedMlp, gates, ups, downs))
        self.top_k = config.num_experts_per_tok
        self.residual_scale = config.residual_multiplier

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        normed = self.norm(ops, x)
        router_logits = ops.linear(normed, self.router)
        return ops.experts(normed, router_logits, self.experts, self.top_k, self.residual_scale, add_to=x)


def granite_moe(config: ModelConfig, weights: Weights) -> Llama:
    return Llama(config, weights, feed_forward=Experts)
