"""MiniMax M3: Llama's blocks, in which a small indexer picks the runs of tokens that attention reads."""

from collections.abc import Sequence

from greenroom.kernels.ops import GatedMlp, Gating, Ops, Routing, Tensor
from greenroom.kernels.sparse_ops import Indexer
from greenroom.spec.families.minimax import MiniMaxDetails
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.sparsity import index_store
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.experts import read_experts, read_mlp
from greenroom.workers.models.llama import Attention, Llama, RmsNorm


class IndexedAttention(Attention):
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        super().__init__(config, weights.undivided(), index)  # the indexer chooses for all heads
        own, name = config.details_as(MiniMaxDetails), f"model.layers.{index}.self_attn"
        name += ".index_" if f"{name}.index_q_proj.weight" in weights else ".indexer."
        dim = own.index_head_dim
        self.index_qk = [
            weights.matrix(f"{name}{part}_proj", count * dim, config.hidden_size)
            for part, count in (("q", own.index_n_heads), ("k", 1))
        ]
        self.head_norms += [RmsNorm(config, weights, f"{name}{part}_norm", dim) for part in "qk"]
        self.indexer = Indexer(
            index_store(index, dim), own.index_block_size, own.index_topk_blocks, own.index_local_blocks
        )

    def mix(self, ops: Ops, normed: Tensor, rotation: Tensor) -> Tensor:
        q, k, v, *index = ops.linears(normed, self.qkv + self.index_qk)
        q, k, index_q, index_k = (
            norm(ops, each) for norm, each in zip(self.head_norms, (q, k, *index), strict=True)
        )
        return ops.sparse.indexed_attention(q, k, v, rotation, self.layer, index_q, index_k, self.indexer)


def _read_mlp(weights: Weights, name: str, hidden: int, inner: int) -> GatedMlp:
    if (both := f"{name}.gate_up_proj.weight") not in weights:
        return read_mlp(weights, name, hidden, inner)
    widening, narrowing = weights.for_mlp(inner)
    gate, up = widening.slices(both, (2 * inner, hidden), [slice(inner), slice(inner, None)])
    return GatedMlp(gate, up, narrowing.matrix(f"{name}.down_proj", hidden, inner))


class FeedForward:
    """An MLP for every token, beside which all but the first layers have routed experts."""

    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        own, layer, hidden = config.details_as(MiniMaxDetails), f"model.layers.{index}", config.hidden_size
        self.norm = RmsNorm(config, weights, f"{layer}.post_attention_layernorm")
        self.gating = Gating(own.swiglu_alpha, limit=own.swiglu_limit, shift=1.0)
        self.experts: Sequence[GatedMlp] | None = None
        if index in config.dense_layers:
            self.mlp = _read_mlp(weights, f"{layer}.mlp", hidden, config.intermediate_size)
            return
        count, block, bias = config.num_local_experts, f"{layer}.block_sparse_moe", "e_score_correction_bias"
        if f"{block}.gate.weight" not in weights:  # as transformers holds it
            block, bias = f"{layer}.mlp", f"gate.{bias}"
        self.mlp = _read_mlp(weights, f"{block}.shared_experts", hidden, own.shared_intermediate_size)
        self.router = weights.exact_matrix(f"{block}.gate.weight", count, hidden)
        self.experts = read_experts(weights, block, count, hidden, config.expert_size)
        biases = weights.vector(f"{block}.{bias}", count)
        self.routing = Routing(config.num_experts_per_tok, scoring="sigmoid", bias=biases)
        self.scale = own.routed_scaling_factor

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        normed = self.norm(ops, x)
        x = ops.linear(ops.swiglu(normed, self.mlp.gate, self.mlp.up, self.gating), self.mlp.down, add_to=x)
        if self.experts is None:
            return x
        router_logits = ops.linear(normed, self.router)
        return ops.experts(normed, router_logits, self.experts, self.routing, self.scale, x, self.gating)


def _attention(config: ModelConfig, weights: Weights, index: int) -> Attention:
    is_indexed = index in config.details_as(MiniMaxDetails).indexed_layers
    return (IndexedAttention if is_indexed else Attention)(config, weights, index)


def minimax_m3(config: ModelConfig, weights: Weights) -> Llama:
    return Llama(config, weights, FeedForward, _attention)
