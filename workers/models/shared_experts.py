"""Routed experts beside an MLP that every token takes. A bias sways the router's choice alone."""

import math

from greenroom.kernels.ops import Gating, Ops, Routing, Scoring, Tensor
from greenroom.spec.families.latent import ExpertsShape
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.experts import read_experts, read_mlp
from greenroom.workers.models.llama import RmsNorm

_SCORINGS: dict[str, Scoring] = {"sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


class ExpertsAndShared:
    """The experts under the name `block`, with no norm before them."""

    def __init__(
        self, config: ModelConfig, weights: Weights, block: str, shape: ExpertsShape, biased: bool = True
    ) -> None:
        count, hidden = config.num_local_experts, config.hidden_size
        self.router = weights.exact_matrix(f"{block}.gate.weight", count, hidden)
        self.experts = read_experts(weights, block, count, hidden, config.expert_size)
        self.routing = Routing(
            config.num_experts_per_tok,
            config.norm_topk_prob,
            _SCORINGS[shape.scoring_func],
            weights.vector(f"{block}.gate.e_score_correction_bias", count) if biased else None,
            shape.n_group,
            shape.topk_group,
        )
        self.scale = shape.routed_scaling_factor
        self.gating = Gating(limit=shape.swiglu_limit or math.inf)
        self.shared = None
        if inner := shape.n_shared_experts * config.expert_size:
            self.shared = read_mlp(weights, f"{block}.shared_experts", hidden, inner)

    def __call__(self, ops: Ops, x: Tensor, router_logits: Tensor, add_to: Tensor | None) -> Tensor:
        if self.shared:
            gate, up, down = self.shared
            add_to = ops.linear(ops.swiglu(x, gate, up, self.gating), down, add_to=add_to)
        return ops.experts(x, router_logits, self.experts, self.routing, self.scale, add_to, self.gating)


class SharedExperts:
    """A pre-norm block of them."""

    def __init__(self, config: ModelConfig, weights: Weights, index: int, shape: ExpertsShape) -> None:
        layer = f"model.layers.{index}"
        block = "block_sparse_moe" if f"{layer}.block_sparse_moe.gate.weight" in weights else "mlp"
        self.norm = RmsNorm(config, weights, f"{layer}.post_attention_layernorm")
        self.experts = ExpertsAndShared(config, weights, f"{layer}.{block}", shape)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        normed = self.norm(ops, x)
        return self.experts(ops, normed, ops.linear(normed, self.experts.router), add_to=x)
