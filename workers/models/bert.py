"""The BERT encoder: post-norm blocks, then pooling to an embedding or a classifier's one logit.

RoBERTa differs only in its first position and in the names of its tensors.
"""

from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.encoder_config import EncoderConfig
from greenroom.spec.model_config import ModelConfig
from greenroom.workers.loading.weights import Weights


class LayerNorm:
    def __init__(self, config: ModelConfig, encoder: EncoderConfig, weights: Weights, owner: str) -> None:
        name = f"{owner}.LayerNorm"
        parts = ("gamma", "beta") if f"{name}.gamma" in weights else ("weight", "bias")  # the oldest names
        self.weight, self.bias = (weights.vector(f"{name}.{part}", config.hidden_size) for part in parts)
        self.epsilon = encoder.layer_norm_eps

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)


class Layer:
    def __init__(self, config: ModelConfig, encoder: EncoderConfig, weights: Weights, name: str) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.heads, self.scale = config.num_attention_heads, config.attention_multiplier
        self.qkv = [
            weights.matrix(f"{name}.attention.self.{part}", hidden, hidden, bias=True)
            for part in ("query", "key", "value")
        ]
        self.output = weights.matrix(f"{name}.attention.output.dense", hidden, hidden, bias=True)
        self.attention_norm = LayerNorm(config, encoder, weights, f"{name}.attention.output")
        self.up = weights.matrix(f"{name}.intermediate.dense", inner, hidden, bias=True)
        self.down = weights.matrix(f"{name}.output.dense", hidden, inner, bias=True)
        self.mlp_norm = LayerNorm(config, encoder, weights, f"{name}.output")

    def attend(self, ops: Ops, x: Tensor) -> Tensor:
        q, k, v = ops.linears(x, self.qkv)
        return ops.bidirectional_attention(q, k, v, self.heads, self.scale)

    def finish(self, ops: Ops, x: Tensor, mixed: Tensor) -> Tensor:
        """The rest of the layer, which treats each row by itself."""
        x = self.attention_norm(ops, ops.linear(mixed, self.output, add_to=x))
        return self.mlp_norm(ops, ops.linear(ops.activated(x, self.up, "gelu"), self.down, add_to=x))


class Classifier:
    def __init__(self, config: ModelConfig, weights: Weights, prefix: str) -> None:
        size, is_bert = config.hidden_size, config.family == "bert"
        dense = f"{prefix}pooler.dense" if is_bert else "classifier.dense"
        self.dense = weights.matrix(dense, size, size, bias=True, exact=True)
        output = "classifier" if is_bert else "classifier.out_proj"
        self.output = weights.matrix(output, 1, size, bias=True, exact=True)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.activated(x, self.dense, "tanh"), self.output)


class UnitLength:
    """x / |x|, which is an RMS norm whose every weight is 1 / sqrt(size)."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.weight = weights.constant(config.hidden_size**-0.5, config.hidden_size)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, 1e-30)


class Bert:
    def __init__(self, config: ModelConfig, encoder: EncoderConfig, weights: Weights) -> None:
        self.encoder = encoder
        # A checkpoint that was saved with a head has the encoder under its family's name.
        bare = "embeddings.word_embeddings.weight" in weights
        prefix = "" if bare else "bert." if config.family == "bert" else "roberta."
        name, hidden = f"{prefix}embeddings", config.hidden_size
        self.words = weights.matrix(f"{name}.word_embeddings", config.vocab_size, hidden)
        self.positions = weights.matrix(
            f"{name}.position_embeddings", config.max_position_embeddings, hidden, exact=True
        )
        self.segments = weights.matrix(
            f"{name}.token_type_embeddings", encoder.type_vocab_size, hidden, exact=True
        )
        self.norm = LayerNorm(config, encoder, weights, name)
        self.layers = [
            Layer(config, encoder, weights, f"{prefix}encoder.layer.{index}")
            for index in range(config.num_hidden_layers)
        ]
        self.head: Classifier | UnitLength | None = None
        if encoder.scores:
            self.head = Classifier(config, weights, prefix)
        elif encoder.normalize:
            self.head = UnitLength(config, weights)

    def __call__(self, ops: Ops) -> Tensor:
        x = ops.embed_places(
            ops.embed(self.words), self.positions, self.encoder.first_position, self.segments
        )
        x = self.norm(ops, x)
        *earlier, last = self.layers
        for layer in earlier:
            x = layer.finish(ops, x, layer.attend(ops, x))
        mixed, pooling = last.attend(ops, x), self.encoder.pooling
        if pooling in ("first", "last"):  # one row is wanted, and it has now heard from all the others
            x = last.finish(ops, ops.pool(x, pooling), ops.pool(mixed, pooling))
        else:
            x = ops.pool(last.finish(ops, x, mixed), pooling)
        return self.head(ops, x) if self.head else x
