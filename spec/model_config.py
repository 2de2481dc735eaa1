"""The shape of a model, read from a Hugging Face `config.json`."""

from typing import Annotated, Any, TypeVar

import msgspec

from greenroom.spec.cache_shape import Store, attention_store

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Details = TypeVar("Details", bound=msgspec.Struct)


class RopeConfig(msgspec.Struct, frozen=True):
    """Rotary position embedding. The names are those of `rope_parameters`."""

    rope_type: str = "default"
    rope_theta: float = 10000.0
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # Of each pair's frequency. GGUF files keep Llama 3's scaling in this form.
    divisors: tuple[Annotated[float, msgspec.Meta(gt=0)], ...] | None = None


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    family: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope: RopeConfig
    windows: tuple[int | None, ...]  # how many tokens each layer sees, or None for all
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_multiplier: float
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    num_local_experts: int = 0
    num_experts_per_tok: int = 0
    # Each field from here on needs a default that means what models without it do: see `identity`.
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = True
    dense_layers: tuple[int, ...] = ()  # with an MLP, in a model of experts
    rotary_dim: Size | None = None  # how many of a head's channels turn, if not all
    norm_offset: float = 0.0  # added to the weights of RMS norms
    stores: tuple[Store, ...] = ()  # what its layers keep, unless that is every token's keys and values
    details: dict[str, Any] | None = None  # what only its family's own files read

    @property
    def cache_stores(self) -> tuple[Store, ...]:
        layers = range(self.num_hidden_layers)
        return self.stores or tuple(
            attention_store(i, self.num_key_value_heads, self.head_dim) for i in layers
        )

    def details_as(self, kind: type[Details]) -> Details:
        return msgspec.convert(self.details, kind)

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    def identity(self) -> dict[str, Any]:
        """What block keys cover. Stored blocks outlive a release, so a newer field counts only if set."""
        fields = msgspec.structs.fields(self)
        newer = self.__struct_fields__.index("moe_intermediate_size")
        return {
            field.name: getattr(self, field.name)
            for index, field in enumerate(fields)
            if index < newer or getattr(self, field.name) != field.default
        }
