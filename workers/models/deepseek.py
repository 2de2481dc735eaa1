"""DeepSeek V3: latent attention and shared experts. In V3.2 and GLM, an indexer picks what is read."""

from functools import partial

from greenroom.kernels.latent_ops import Turning
from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.families.deepseek import DeepseekDetails
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.latent import LatentAttention
from greenroom.workers.models.llama import Block, Mlp, RmsNorm
from greenroom.workers.models.rope import rope_frequencies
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


class Deepseek:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        details, shape = config.details_as(DeepseekDetails), (config.vocab_size, config.hidden_size)

        def feed_forward(index: int) -> Block:
            if index in config.dense_layers:
                return Mlp(config, weights, index)
            return SharedExperts(config, weights, index, details.experts)

        self.embedding = weights.matrix("model.embed_tokens", *shape)
        self.layers = [
            (LatentAttention(config, weights, index, details.latent), feed_forward(index))
            for index in range(config.num_hidden_layers)
        ]
        indexed = details.indexer.layers if details.indexer else ()
        self.indexers = {index: Indexer(config, weights, index, details) for index in indexed}
        self.norm = RmsNorm(config, weights, "model.norm")
        self.head = self.embedding if config.tie_word_embeddings else weights.matrix("lm_head", *shape)
        self.rope = rope_frequencies(config)

    def __call__(self, ops: Ops) -> Tensor:
        x, rotation, selection = ops.embed(self.embedding), ops.rotation(*self.rope), None

        def select(index: int, normed: Tensor, query_latent: Tensor) -> Tensor:
            nonlocal selection  # a layer with no indexer uses the latest
            if index in self.indexers:
                selection = self.indexers[index](ops, rotation, normed, query_latent)
            return selection

        for index, (attention, feed_forward) in enumerate(self.layers):
            x = attention(ops, x, rotation, partial(select, index))
            if index == len(self.layers) - 1:
                x = ops.output_rows(x)
            x = feed_forward(ops, x)
        return ops.linear(self.norm(ops, x), self.head)
