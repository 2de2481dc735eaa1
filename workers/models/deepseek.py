"""DeepSeek V3: latent attention and shared experts. In V3.2 and GLM, an indexer picks what is read."""

from dataclasses import dataclass

from greenroom.kernels.latent_ops import Turning
from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.families.deepseek import DeepseekDetails
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.latent import LatentAttention
from greenroom.workers.models.llama import Block, Llama, Mlp
from greenroom.workers.models.shared_experts import SharedExperts

_KEY_EPSILON = 1e-6


class Indexer:
    """A few narrow heads score one small key for each token. Positive factors on the scores are left out."""

    def __init__(self, config: ModelConfig, weights: Weights, index: int, details: DeepseekDetails) -> None:
        assert details.indexer and details.latent.q_lora_rank
        self.shape, self.store = details.indexer, details.indexer.store(index)
        name, hidden = f"model.layers.{index}.self_attn.indexer", config.hidden_size
        heads, dim = self.shape.index_n_heads, self.shape.index_head_dim
        self.queries = weights.matrix(f"{name}.wq_b", heads * dim, details.latent.q_lora_rank)
        self.key_and_weights = [
            weights.matrix(f"{name}.wk", dim, hidden),
            weights.matrix(f"{name}.weights_proj", heads, hidden, exact=True),
        ]
        self.key_norm = [weights.vector(f"{name}.k_norm.{part}", dim) for part in ("weight", "bias")]

    def __call__(self, ops: Ops, rotation: Tensor, x: Tensor, query_latent: Tensor) -> Tensor:
        turning, (weight, bias) = Turning(rotation, 0, self.shape.interleaved), self.key_norm
        key, weights = ops.linears(x, self.key_and_weights)
        ops.latent.write(self.store, ops.layer_norm(key, weight, bias, _KEY_EPSILON), turning)
        queries = ops.latent.turn(ops.linear(query_latent, self.queries), self.shape.index_n_heads, turning)
        return ops.latent.select(queries, weights, self.store, self.shape.index_topk)


@dataclass
class Shared:
    rotation: Tensor
    selection: Tensor | None = None  # the latest, which a layer with no indexer uses too


class DeepseekAttention:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        details = config.details_as(DeepseekDetails)
        self.attention = LatentAttention(config, weights, index, details.latent)
        is_indexed = details.indexer and index in details.indexer.layers
        self.indexer = Indexer(config, weights, index, details) if is_indexed else None

    def __call__(self, ops: Ops, x: Tensor, shared: Shared) -> Tensor:
        def select(normed: Tensor, query_latent: Tensor) -> Tensor:
            if self.indexer:
                shared.selection = self.indexer(ops, shared.rotation, normed, query_latent)
            return shared.selection

        return self.attention(ops, x, shared.rotation, select)


def feed_forward(config: ModelConfig, weights: Weights, index: int) -> Block:
    if index in config.dense_layers:
        return Mlp(config, weights, index)
    return SharedExperts(config, weights, index, config.details_as(DeepseekDetails).experts)


class Deepseek(Llama):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights, feed_forward, DeepseekAttention)

    def shared(self, ops: Ops) -> Shared:
        return Shared(ops.rotation(*self.rope))
