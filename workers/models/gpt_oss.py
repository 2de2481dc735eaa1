"""gpt-oss: Llama with a sink in each head's softmax, and experts that have biases and a clamped gate."""

from functools import partial

from greenroom.kernels.ops import Gating, Ops, Routing, Tensor
from greenroom.spec.families.sliding import GptOssDetails
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.experts import read_experts
from greenroom.workers.models.llama import Attention, Llama, RmsNorm


class ClampedExperts:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        layer, count, hidden = f"model.layers.{index}", config.num_local_experts, config.hidden_size
        details = config.details_as(GptOssDetails)
        self.norm = RmsNorm(config, weights, f"{layer}.post_attention_layernorm")
        self.router = weights.matrix(f"{layer}.mlp.router", count, hidden, bias=True, exact=True)
        self.experts = read_experts(weights, f"{layer}.mlp", count, hidden, config.expert_size, bias=True)
        self.routing = Routing(config.num_experts_per_tok)
        self.gating = Gating(slope=details.swiglu_alpha, limit=details.swiglu_limit, shift=1.0)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        normed = self.norm(ops, x)
        router_logits = ops.linear(normed, self.router)
        return ops.experts(normed, router_logits, self.experts, self.routing, 1.0, x, self.gating)


def gpt_oss(config: ModelConfig, weights: Weights) -> Llama:
    return Llama(config, weights, ClampedExperts, partial(Attention, sinks=True))
