"""Gemma 3's text model: a norm on each side of every block, and a RoPE for each kind of layer."""

from greenroom.kernels.ops import GELU_TANH, Ops, Tensor
from greenroom.spec.families.sliding import GemmaDetails
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.experts import read_mlp
from greenroom.workers.models.llama import Attention, RmsNorm
from greenroom.workers.models.rope import rope_frequencies


class GemmaLayer:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        name = f"model.layers.{index}"
        self.slides = config.windows[index] is not None
        self.attention = Attention(config, weights, index)
        self.after_attention = RmsNorm(config, weights, f"{name}.post_attention_layernorm")
        self.before_mlp = RmsNorm(config, weights, f"{name}.pre_feedforward_layernorm")
        self.mlp = read_mlp(weights, f"{name}.mlp", config.hidden_size, config.intermediate_size)
        self.after_mlp = RmsNorm(config, weights, f"{name}.post_feedforward_layernorm")

    def attend(self, ops: Ops, x: Tensor, rotation: Tensor) -> Tensor:
        branch = ops.linear(self.attention.mix(ops, x, rotation), self.attention.output)
        return ops.add(x, self.after_attention(ops, branch))

    def feed_forward(self, ops: Ops, x: Tensor) -> Tensor:
        inner = ops.swiglu(self.before_mlp(ops, x), self.mlp.gate, self.mlp.up, GELU_TANH)
        return ops.add(x, self.after_mlp(ops, ops.linear(inner, self.mlp.down)))


class Gemma:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        shape = (config.vocab_size, config.hidden_size)
        self.embedding = weights.matrix("model.embed_tokens", *shape)
        self.embedding_scale = config.embedding_multiplier
        self.layers = [GemmaLayer(config, weights, index) for index in range(config.num_hidden_layers)]
        self.norm = RmsNorm(config, weights, "model.norm")
        self.head = self.embedding if config.tie_word_embeddings else weights.matrix("lm_head", *shape)
        self.full_rope = rope_frequencies(config)
        self.sliding_rope = rope_frequencies(config, rope=config.details_as(GemmaDetails).sliding_rope)

    def __call__(self, ops: Ops) -> Tensor:
        x = ops.embed(self.embedding, self.embedding_scale)
        full, sliding = ops.rotation(*self.full_rope), ops.rotation(*self.sliding_rope)
        for layer in self.layers:
            x = layer.attend(ops, x, sliding if layer.slides else full)
            if layer is self.layers[-1]:
                x = ops.output_rows(x)
            x = layer.feed_forward(ops, x)
        return ops.linear(self.norm(ops, x), self.head)
