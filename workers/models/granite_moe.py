"""GraniteMoE: Llama with routed experts in place of the MLP."""

from greenroom.kernels.ops import GatedMlp, Ops, Tensor
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.llama import Llama, RmsNorm

# The router, the stacked gate and up matrices, and the stacked down matrices.
_PUBLISHED_NAMES = ("router.layer.weight", "input_linear.weight", "output_linear.weight")
_TRANSFORMERS_NAMES = ("router.weight", "experts.gate_up_proj", "experts.down_proj")


class Experts:
    def __init__(self, config: ModelConfig, weights: Weights, layer: str) -> None:
        count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        prefix = f"{layer}.block_sparse_moe."
        names = _TRANSFORMERS_NAMES if prefix + _TRANSFORMERS_NAMES[0] in weights else _PUBLISHED_NAMES
        router, gate_up, down = (prefix + name for name in names)
        self.norm = RmsNorm(config, weights, f"{layer}.post_attention_layernorm")
        self.router = weights.exact_matrix(router, count, hidden)
        gates, ups = (
            weights.slices(gate_up, (count, 2 * inner, hidden), [(expert, rows) for expert in range(count)])
            for rows in (slice(inner), slice(inner, None))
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
