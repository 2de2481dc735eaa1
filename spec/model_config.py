"""The shape of a model, read from a Hugging Face `config.json`."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from greenroom.spec.errors import SetupError

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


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


Json = dict[str, Any]


def _llama(raw: Json) -> Json:
    bias = raw.get("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias, "mlp_bias": raw.get("mlp_bias", False)}


def _mistral(raw: Json) -> Json:
    return {"windows": _windows(raw, raw.get("sliding_window", 4096), first_sliding=0)}


def _qwen_windows(raw: Json) -> list[int | None]:
    window = raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None
    return _windows(raw, window, first_sliding=raw.get("max_window_layers", 28))


def _qwen2(raw: Json) -> Json:
    return {"qkv_bias": True, "windows": _qwen_windows(raw)}


def _qwen3(raw: Json) -> Json:
    own = {"qk_norm": True, "head_dim": raw.get("head_dim", 128), "windows": _qwen_windows(raw)}
    return _llama(raw) | own


def _granite_moe(raw: Json) -> Json:
    scales = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    experts = {name: raw[name] for name in ("num_local_experts", "num_experts_per_tok")}
    return _llama(raw) | experts | {name: raw.get(name, 1.0) for name in scales}


def _bert(raw: Json) -> Json:
    """The rest is in encoder_config.py."""
    if raw.get("position_embedding_type", "absolute") != "absolute" or raw.get("is_decoder"):
        raise ValueError("an encoder needs position_embedding_type 'absolute', and is_decoder false")
    if raw["hidden_size"] % raw["num_attention_heads"]:
        raise ValueError("num_attention_heads must divide hidden_size")
    return {}


ENCODER_FAMILIES = ("bert", "roberta", "xlm-roberta")
# What each `model_type` adds to the fields that all share.
FAMILIES: dict[str, Callable[[Json], Json]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "granitemoe": _granite_moe,
    **dict.fromkeys(ENCODER_FAMILIES, _bert),
}
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_SHARED_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
    "rms_norm_eps",
    "tie_word_embeddings",
)


def _windows(raw: Json, window: int | None, first_sliding: int) -> list[int | None]:
    if kinds := raw.get("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window if layer >= first_sliding else None for layer in range(raw["num_hidden_layers"])]


def _rope(raw: Json) -> Json:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if kind not in FIXED_ROPE_TYPES:
        raise SetupError(
            f"RoPE scaling {kind!r} is not supported: cached keys must not depend on a sequence's length.",
            f"Use a checkpoint with one of: {', '.join(FIXED_ROPE_TYPES)}.",
        )
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor") or 1) != 1:
        raise SetupError("RoPE on part of a head (partial_rotary_factor) is not supported.")
    rope.setdefault("rope_theta", raw.get("rope_theta", 10000.0))
    return rope


def parse_model_config(raw: Json, source: str) -> ModelConfig:
    family = raw.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise SetupError(
            f"{source} has the architecture {family!r}, which Greenroom does not support.",
            f"Use a model of one of these types: {', '.join(FAMILIES)}.",
        )
    usual = "gelu" if family in ENCODER_FAMILIES else "silu"
    if raw.get("hidden_act", usual) != usual:
        raise SetupError(f"{source} uses the activation {raw['hidden_act']!r}; only {usual!r} is supported.")
    try:
        fields = {name: raw[name] for name in _SHARED_FIELDS if name in raw}
        fields |= {
            "family": family,
            "num_key_value_heads": raw.get("num_key_value_heads") or raw["num_attention_heads"],
            "head_dim": raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"],
            "rope": _rope(raw),
            "windows": [None] * raw["num_hidden_layers"],
        }
        fields |= FAMILIES[family](raw)
        fields.setdefault("attention_multiplier", fields["head_dim"] ** -0.5)
        config = msgspec.convert(fields, ModelConfig)
        _check(config)
    except KeyError as error:
        raise SetupError(f"{source} lacks the field {error}.", "Add it, or download it again.") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise SetupError(f"{source} is not a usable model configuration: {error}.") from None
    return config


def _check(config: ModelConfig) -> None:
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    if config.head_dim % 2:
        raise ValueError("head_dim must be even")
    if len(config.windows) != config.num_hidden_layers:
        raise ValueError("layer_types must have one entry for each layer")
    if config.num_local_experts and not 0 < config.num_experts_per_tok <= config.num_local_experts:
        raise ValueError("num_experts_per_tok must be between 1 and num_local_experts")
