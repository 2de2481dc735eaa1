"""Multi-head latent attention. A token leaves one short latent, and one part of a key that heads share.

A head's key is K·latent and its value V·latent. Since q·(K·latent) = (Kᵀ·q)·latent, and V can follow the
weighted sum, neither is ever made: K is absorbed into the query, and attention runs on the latents.
"""

from collections.abc import Callable

import numpy as np

from greenroom.kernels.latent_ops import LatentLayer, PartNorm, Turning
from greenroom.kernels.ops import Ops, Tensor
from greenroom.kernels.weights import Array
from greenroom.spec.families.latent import LatentShape
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.llama import RmsNorm

# From the layer's normed input and the queries' latent, to the entries that each row attends to.
Selector = Callable[[Tensor, Tensor], Tensor]
_LATENT_EPSILON = 1e-6  # whatever the model's other norms use


class LatentAttention:
    def __init__(self, config: ModelConfig, weights: Weights, index: int, shape: LatentShape) -> None:
        name, hidden, heads = (
            f"model.layers.{index}.self_attn",
            config.hidden_size,
            config.num_attention_heads,
        )
        rank, own, bias = shape.kv_lora_rank, shape.qk_nope_head_dim, config.qkv_bias
        self.shape, self.store = shape, shape.store(index)
        own_heads = weights.share.part(heads)
        self.layer = LatentLayer(len(own_heads), config.attention_multiplier, self.store)
        self.norm = RmsNorm(config, weights, f"model.layers.{index}.input_layernorm")
        self.down = [weights.matrix(f"{name}.kv_a_proj_with_mqa", self.store.width, hidden, bias=bias)]
        self.latent_norm = PartNorm(weights.vector(f"{name}.kv_a_layernorm.weight", rank), _LATENT_EPSILON)
        if shape.q_lora_rank:
            self.down.append(weights.matrix(f"{name}.q_a_proj", shape.q_lora_rank, hidden, bias=bias))
            self.query_norm = weights.vector(f"{name}.q_a_layernorm.weight", shape.q_lora_rank)

        # Each head's query has a part for the head's own key, and then one for the shared key.
        rows = np.arange(heads * shape.key_size).reshape(heads, -1)[own_heads]
        self.own_query, self.shared_query = weights.slices(
            f"{name}.q_b_proj.weight" if shape.q_lora_rank else f"{name}.q_proj.weight",
            (heads * shape.key_size, shape.q_lora_rank or hidden),
            [rows[:, :own].flatten(), rows[:, own:].flatten()],
        )
        up, each = f"{name}.kv_b_proj.weight", own + shape.v_head_dim
        size, starts = (heads * each, rank), [head * each for head in own_heads]
        transposed = {f"keys {start}": _transposed(slice(start, start + own)) for start in starts}
        self.keys = weights.derived(up, size, transposed)
        self.values = weights.slices(up, size, [slice(start + own, start + each) for start in starts])
        self.output = weights.by_inputs(heads, shape.v_head_dim).matrix(
            f"{name}.o_proj", hidden, heads * shape.v_head_dim, bias=config.output_bias
        )

    def __call__(
        self, ops: Ops, x: Tensor, rotation: Tensor | None = None, select: Selector | None = None
    ) -> Tensor:
        """Without a rotation, the shared key has no RoPE."""
        normed = self.norm(ops, x)
        entry, *narrow = ops.linears(normed, self.down)
        source = ops.rms_norm(narrow[0], self.query_norm, _LATENT_EPSILON) if narrow else normed
        queries = ops.latent.by_head(ops.linear(source, self.own_query), self.keys)
        shared, turning = ops.linear(source, self.shared_query), None
        if rotation is not None:
            turning = Turning(rotation, self.shape.kv_lora_rank, self.shape.rope_interleave)
            shared = ops.latent.turn(shared, self.layer.heads, turning._replace(first=0))
        ops.latent.write(self.store, entry, turning, self.latent_norm)
        mixed = ops.latent.attend(queries, self.layer, shared, select(normed, source) if select else None)
        return ops.linear(ops.latent.by_head(mixed, self.values), self.output, add_to=x)


def _transposed(rows: slice) -> Callable[[Array], Array]:
    return lambda matrix: matrix[rows].T
