"""DeepSeek V4: compressed attention and shared experts, which read and write several residual streams."""

import numpy as np

from greenroom.kernels.latent_ops import Mixing
from greenroom.kernels.ops import Ops, Tensor
from greenroom.kernels.weights import Array
from greenroom.spec.errors import SetupError
from greenroom.spec.families.deepseek_v4 import DeepseekV4Details
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.sharding import stage_layers
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.compressed import CompressedAttention, Rotations
from greenroom.workers.models.ends import read_ends, stage
from greenroom.workers.models.llama import RmsNorm
from greenroom.workers.models.rope import rope_frequencies
from greenroom.workers.models.shared_experts import ExpertsAndShared


class Reader:
    """From the streams themselves it finds how to weigh them into a block's input, and how to update them."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        details: DeepseekV4Details,
        prefix: str,
        norm: str,
        writes: bool = True,
    ) -> None:
        count = details.hc_mult
        sizes = [count, count, count * count] if writes else [count]
        self.ones, self.epsilon = weights.constant(1.0, count * config.hidden_size), config.rms_norm_eps
        self.logits = weights.exact_matrix(f"{prefix}fn", sum(sizes), count * config.hidden_size)
        scales = weights.as_vector(np.repeat(weights.array(f"{prefix}scale", (len(sizes),)), sizes))
        biases = weights.vector(f"{prefix}base", sum(sizes))
        self.mixing = Mixing(count, scales, biases, details.hc_eps, details.hc_sinkhorn_iters)
        self.norm = RmsNorm(config, weights, norm)

    def __call__(self, ops: Ops, streams: Tensor) -> tuple[Tensor, Tensor]:
        logits = ops.linear(ops.rms_norm(streams, self.ones, self.epsilon), self.logits)
        weights = ops.latent.mixing(logits, self.mixing)
        return self.norm(ops, ops.latent.read_streams(streams, weights, self.mixing.streams)), weights


def _experts_by_token(config: ModelConfig, weights: Weights, name: str) -> Array:
    table = weights.array(name, (config.vocab_size, config.num_experts_per_tok)).astype(np.int32)
    if table.min() < 0 or table.max() >= config.num_local_experts:
        raise SetupError(f"The tensor {name} names an expert that does not exist.", "Download it again.")
    # An expert counts once. That changes nothing for a token that has no other.
    repeats = np.diff(np.sort(table)) == 0
    if (repeats.any(1) & ~repeats.all(1)).any():
        raise SetupError(f"The tensor {name} gives a token one expert twice, which is not supported.")
    return table


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, index: int, details: DeepseekV4Details) -> None:
        name, is_hashed = f"model.layers.{index}", index in details.hashed_layers
        self.for_attention = Reader(config, weights, details, f"{name}.attn_hc.", f"{name}.input_layernorm")
        self.attention = CompressedAttention(config, weights, index, details)
        self.for_experts = Reader(
            config, weights, details, f"{name}.ffn_hc.", f"{name}.post_attention_layernorm"
        )
        self.experts = ExpertsAndShared(config, weights, f"{name}.mlp", details.experts, biased=not is_hashed)
        self.table = _experts_by_token(config, weights, f"{name}.mlp.gate.tid2eid") if is_hashed else None

    def __call__(self, ops: Ops, streams: Tensor, rotations: Rotations) -> Tensor:
        x, weights = self.for_attention(ops, streams)
        streams = ops.latent.write_streams(streams, weights, self.attention(ops, x, rotations))
        x, weights = self.for_experts(ops, streams)
        logits = ops.linear(x, self.experts.router)
        if self.table is not None:
            logits = ops.latent.by_token(logits, self.table)
        return ops.latent.write_streams(streams, weights, self.experts(ops, x, logits, add_to=None))


class DeepseekV4:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.details = details = config.details_as(DeepseekV4Details)
        self.share, self.width = weights.share, details.hc_mult * config.hidden_size
        self.embedding, self.head = read_ends(config, weights)
        self.layers = [Layer(config, weights, index, details) for index in stage_layers(config, self.share)]
        self.for_head = Reader(config, weights, details, "model.hc_head.hc_", "model.norm", writes=False)
        self.near_rope = rope_frequencies(config)
        self.far_rope = rope_frequencies(config, rope=details.compress_rope)

    def __call__(self, ops: Ops) -> Tensor:
        if self.share.is_first_stage:
            streams = ops.latent.repeat(ops.embed(self.embedding), self.details.hc_mult)
        else:
            streams = stage(ops).receive(self.width)
        rotations, far = {0: Rotations(ops.rotation(*self.near_rope))}, ops.rotation(*self.far_rope)
        for size in sorted(set(self.details.group_sizes) - {0}):
            rotations[size] = Rotations(far, ops.latent.group_rotation(*self.far_rope, size))
        for layer in self.layers:
            streams = layer(ops, streams, rotations[layer.attention.group_size])
        if not self.share.is_last_stage:
            return stage(ops).send(streams)
        x, _ = self.for_head(ops, ops.output_rows(streams))
        return ops.linear(x, self.head)
