"""The Llama decoder: pre-norm blocks of grouped-query attention and a gated MLP."""

from collections.abc import Callable, Sequence
from typing import Any

from greenroom.kernels.ops import AttentionLayer, Ops, Tensor
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.sharding import stage_layers
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.ends import read_ends, stage
from greenroom.workers.models.rope import rope_frequencies

Block = Callable[[Ops, Tensor], Tensor]
Mixer = Callable[[Ops, Tensor, Any], Tensor]  # of the rows and what layers share: attention, or its like


class RmsNorm:
    def __init__(self, config: ModelConfig, weights: Weights, name: str, size: int | None = None) -> None:
        self.weight = weights.vector(f"{name}.weight", size or config.hidden_size, config.norm_offset)
        self.epsilon = config.rms_norm_eps

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)


class Attention:
    def __init__(
        self, config: ModelConfig, weights: Weights, index: int, sinks: bool = False, inputs: int = 0
    ) -> None:
        heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        name, hidden = f"model.layers.{index}.self_attn", config.hidden_size
        own_heads, own_kv_heads = (len(weights.share.part(count)) for count in (heads, kv_heads))
        self.layer = AttentionLayer(
            index, own_heads, own_kv_heads, dim, config.attention_multiplier, config.windows[index]
        )
        self.norm = RmsNorm(config, weights, f"model.layers.{index}.input_layernorm")
        self.qkv = [
            weights.by_outputs(count, dim).matrix(
                f"{name}.{part}_proj", count * dim, inputs or hidden, bias=config.qkv_bias
            )
            for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        ]
        self.head_norms = [
            RmsNorm(config, weights, f"{name}.{part}_norm", dim) for part in "qk" if config.qk_norm
        ]
        self.sinks = weights.by_outputs(heads).vector(f"{name}.sinks", heads) if sinks else None
        self.output = weights.by_inputs(heads, dim).matrix(
            f"{name}.o_proj", hidden, heads * dim, bias=config.output_bias
        )
        self.residual_scale = config.residual_multiplier

    def __call__(self, ops: Ops, x: Tensor, rotation: Tensor) -> Tensor:
        mixed = self.mix(ops, self.norm(ops, x), rotation)
        return ops.linear(mixed, self.output, self.residual_scale, add_to=x)

    def mix(self, ops: Ops, normed: Tensor, rotation: Tensor) -> Tensor:
        """The heads' results, before the output projection."""
        q, k, v = ops.linears(normed, self.qkv)
        if self.head_norms:
            q, k = self.head_norms[0](ops, q), self.head_norms[1](ops, k)
        return ops.attention(q, k, v, rotation, self.layer, self.sinks)


class Mlp:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        layer = f"model.layers.{index}"
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.norm = RmsNorm(config, weights, f"{layer}.post_attention_layernorm")
        widening, narrowing = weights.for_mlp(inner)
        self.gate = widening.matrix(f"{layer}.mlp.gate_proj", inner, hidden, bias=bias)
        self.up = widening.matrix(f"{layer}.mlp.up_proj", inner, hidden, bias=bias)
        self.down = narrowing.matrix(f"{layer}.mlp.down_proj", hidden, inner, bias=bias)
        self.residual_scale = config.residual_multiplier

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        inner = ops.swiglu(self.norm(ops, x), self.gate, self.up)
        return ops.linear(inner, self.down, self.residual_scale, add_to=x)


class Llama:
    """Also the decoder of every other family with one residual stream, which brings its own blocks."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        feed_forward: Callable[[ModelConfig, Weights, int], Block] = Mlp,
        attention: Callable[[ModelConfig, Weights, int], Mixer] = Attention,
    ) -> None:
        self.config = config
        self.share = weights.share
        self.embedding, self.head = read_ends(config, weights)
        self.layers = [
            (attention(config, weights, index), feed_forward(config, weights, index))
            for index in stage_layers(config, self.share)
        ]
        self.norm = RmsNorm(config, weights, "model.norm")
        self.rope = rope_frequencies(config)

    def __call__(self, ops: Ops) -> Tensor:
        return self.tapped(ops, ())[0]

    def shared(self, ops: Ops) -> Any:
        """What the layers of one pass have in common."""
        return ops.rotation(*self.rope)

    def tapped(self, ops: Ops, taps: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """The logits, and all rows of the hidden state after each of these numbers of layers."""
        if self.share.is_first_stage:
            x = ops.embed(self.embedding, self.config.embedding_multiplier)
        else:
            x = stage(ops).receive(self.config.hidden_size)
        shared, states, last = self.shared(ops), {}, len(self.layers)
        for index, (attention, feed_forward) in enumerate(self.layers):
            if index in taps:
                states[index] = x
            x = attention(ops, x, shared)
            if index + 1 == last and last not in taps and self.share.is_last_stage:
                x = ops.output_rows(x)  # the other rows have now left all their keys and values
            x = feed_forward(ops, x)
        if not self.share.is_last_stage:
            stage(ops).send(x)
            return None, []
        if last in taps:
            states[last], x = x, ops.output_rows(x)
        logits = ops.linear(self.norm(ops, x), self.head, 1 / self.config.logits_scaling)
        return logits, [states[tap] for tap in taps]
