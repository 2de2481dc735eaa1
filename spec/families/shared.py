"""What the families' configurations have in common."""

from typing import Any

from greenroom.spec.errors import SetupError

Json = dict[str, Any]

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


def text_config(raw: Json) -> Json:
    """That of the text model, also in a checkpoint that reads images."""
    tied = {name: raw[name] for name in ["tie_word_embeddings"] if raw.get(name) is not None}
    return dict(raw.get("text_config") or raw) | tied


def shared_fields(raw: Json, activation: str = "silu") -> Json:
    """Of a ModelConfig, where they have their usual names."""
    if raw.get("hidden_act", activation) != activation:
        raise ValueError(f"it uses the activation {raw['hidden_act']!r}; only {activation!r} is supported")
    return {name: raw[name] for name in _SHARED_FIELDS if name in raw} | {
        "num_key_value_heads": raw.get("num_key_value_heads") or raw["num_attention_heads"],
        "head_dim": raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"],
        "rope": rope_fields(raw),
        "windows": [None] * raw["num_hidden_layers"],
    }


def rope_fields(raw: Json) -> Json:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if kind not in FIXED_ROPE_TYPES:
        raise SetupError(
            f"RoPE scaling {kind!r} is not supported: cached keys must not depend on a sequence's length.",
            f"Use a checkpoint with one of: {', '.join(FIXED_ROPE_TYPES)}.",
        )
    rope.setdefault("rope_theta", raw.get("rope_theta", 10000.0))
    return rope


def rotated_share(raw: Json) -> float:
    """Of each head's channels."""
    return float(rope_fields(raw).get("partial_rotary_factor") or raw.get("partial_rotary_factor") or 1)


def layer_windows(raw: Json, window: int | None, first_sliding: int) -> list[int | None]:
    if kinds := raw.get("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window if layer >= first_sliding else None for layer in range(raw["num_hidden_layers"])]
