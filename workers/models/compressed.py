"""DeepSeek V4's attention. One vector is the key and the value of all heads.

A query sees a short window of tokens, and before it one entry for each group of tokens: all entries where
groups are long, and an indexer's choice where they are short. Values carry their keys' RoPE, so the result is
turned back by the query's position, which leaves only distances in it.
"""

from typing import NamedTuple

from greenroom.kernels.latent_ops import Compression, LatentLayer, PartNorm, Turning
from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.families.deepseek_v4 import CompressorStores, DeepseekV4Details
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.llama import RmsNorm


class Rotations(NamedTuple):
    own: Tensor
    group: Tensor | None = None  # of the first position of a row's group


def _last_channels(config: ModelConfig, rotation: Tensor, width: int) -> Turning:
    return Turning(rotation, width - (config.rotary_dim or 0), interleaved=True)


def _norm(config: ModelConfig, weights: Weights, name: str, width: int) -> PartNorm:
    return PartNorm(weights.vector(f"{name}.kv_norm.weight", width), config.rms_norm_eps)


class Compressor:
    """A group's tokens wait in the cache until its last one, so a sequence can stop and go on anywhere."""

    def __init__(self, config: ModelConfig, weights: Weights, name: str, stores: CompressorStores) -> None:
        self.config, self.store = config, stores.entries
        every, width = self.store.every, stores.values.width
        self.compression = Compression(stores.values, stores.gates, every, width > self.store.width)
        self.projections = [
            weights.matrix(f"{name}.{part}_proj", width, config.hidden_size) for part in ("kv", "gate")
        ]
        self.bias = weights.as_vector(weights.array(f"{name}.position_bias", (every, width)))
        self.norm = _norm(config, weights, name, self.store.width)

    def __call__(self, ops: Ops, x: Tensor, rotations: Rotations) -> None:
        values, gates = ops.linears(x, self.projections)
        ops.latent.write(self.compression.values, values)
        ops.latent.write(self.compression.gates, gates)
        turning = _last_channels(self.config, rotations.group, self.store.width)
        ops.latent.write(self.store, ops.latent.compress(self.compression, self.bias), turning, self.norm)


class Indexer:
    """It has narrower entries of its own. Positive factors on the scores are left out."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        name: str,
        details: DeepseekV4Details,
        stores: CompressorStores,
    ) -> None:
        self.config, self.shape = config, details.indexer
        heads, dim = self.shape.index_n_heads, self.shape.index_head_dim
        self.compressor = Compressor(config, weights, name, stores)
        self.queries = weights.matrix(f"{name}.q_b_proj", heads * dim, details.q_lora_rank)
        self.weights = weights.matrix(f"{name}.scorer.weights_proj", heads, config.hidden_size, exact=True)

    def __call__(self, ops: Ops, x: Tensor, query_latent: Tensor, rotations: Rotations) -> Tensor:
        self.compressor(ops, x, rotations)
        turning = _last_channels(self.config, rotations.own, self.shape.index_head_dim)
        queries = ops.latent.turn(ops.linear(query_latent, self.queries), self.shape.index_n_heads, turning)
        return ops.latent.select(
            queries, ops.linear(x, self.weights), self.compressor.store, self.shape.index_topk
        )


class CompressedAttention:
    def __init__(self, config: ModelConfig, weights: Weights, index: int, details: DeepseekV4Details) -> None:
        name, hidden, rank = f"model.layers.{index}.self_attn", config.hidden_size, details.q_lora_rank
        heads, dim = config.num_attention_heads, config.head_dim
        self.config, self.window, self.group_size = config, details.window(index), details.group_sizes[index]
        self.down = [
            weights.matrix(f"{name}.q_a_proj", rank, hidden),
            weights.matrix(f"{name}.kv_proj", dim, hidden),
        ]
        self.query_norm = RmsNorm(config, weights, f"{name}.q_a_norm", rank)
        self.queries = weights.matrix(f"{name}.q_b_proj", heads * dim, rank)
        self.ones = weights.constant(1.0, dim)
        self.entry_norm = _norm(config, weights, name, dim)
        self.sinks = weights.vector(f"{name}.sinks", heads)

        stores, inner = details.compressors(index), f"{name}.compressor"
        self.compressor = Compressor(config, weights, inner, stores[0]) if stores else None
        self.indexer = (
            Indexer(config, weights, f"{inner}.indexer", details, stores[1]) if stores[1:] else None
        )
        self.layer = LatentLayer(
            heads, config.attention_multiplier, stores[0].entries if stores else None, self.window
        )

        groups, each = details.o_groups, details.o_lora_rank
        parts = [slice(group * each, (group + 1) * each) for group in range(groups)]
        self.by_group = weights.slices(
            f"{name}.o_a_proj.weight", (groups * each, heads * dim // groups), parts
        )
        self.output = weights.matrix(f"{name}.o_b_proj", hidden, groups * each)

    def __call__(self, ops: Ops, x: Tensor, rotations: Rotations) -> Tensor:
        heads, turning = self.layer.heads, _last_channels(self.config, rotations.own, self.window.width)
        query_latent, entry = ops.linears(x, self.down)
        query_latent = self.query_norm(ops, query_latent)
        ops.latent.write(self.window, entry, turning, self.entry_norm)
        if self.compressor:
            self.compressor(ops, x, rotations)
        selection = self.indexer(ops, x, query_latent, rotations) if self.indexer else None
        queries = ops.rms_norm(ops.linear(query_latent, self.queries), self.ones, self.config.rms_norm_eps)
        queries = ops.latent.turn(queries, heads, turning)
        mixed = ops.latent.attend(queries, self.layer, selection=selection, sinks=self.sinks)
        mixed = ops.latent.turn(mixed, heads, turning, backwards=True)
        return ops.linear(ops.latent.by_head(mixed, self.by_group), self.output)
