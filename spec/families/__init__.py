"""Reads a Hugging Face `config.json`. Each family's function turns it into the fields of a ModelConfig."""

from collections.abc import Callable

import msgspec

from greenroom.spec.errors import SetupError
from greenroom.spec.families import bert, deepseek, deepseek_v4, foreign, hybrid, llama, minimax, sliding
from greenroom.spec.families.shared import Json
from greenroom.spec.model_config import ModelConfig

ENCODER_FAMILIES = ("bert", "roberta", "xlm-roberta")
FAMILIES: dict[str, Callable[[Json], Json]] = {  # by `model_type`
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "granitemoe": llama.granite_moe,
    "mixtral": llama.mixtral,
    "qwen3_moe": llama.qwen3_moe,
    "gemma3": sliding.gemma,
    "gemma3_text": sliding.gemma,
    "gpt_oss": sliding.gpt_oss,
    "deepseek_v3": deepseek.deepseek_v3,
    "deepseek_v32": deepseek.deepseek_v32,
    "deepseek_v4": deepseek_v4.deepseek_v4,
    "glm_moe_dsa": deepseek.glm_moe_dsa,
    "qwen3_5": hybrid.qwen3_5,
    "qwen3_5_text": hybrid.qwen3_5,
    "qwen3_5_moe": hybrid.qwen3_5_moe,
    "qwen3_5_moe_text": hybrid.qwen3_5_moe,
    "qwen3_next": hybrid.qwen3_next,
    "granitemoehybrid": hybrid.granite_hybrid,
    "kimi_linear": hybrid.kimi_linear,
    "minimax_m3_vl": minimax.minimax_m3,
    "minimax_m3_vl_text": minimax.minimax_m3,
    **dict.fromkeys(ENCODER_FAMILIES, bert.bert),
}


def parse_model_config(raw: Json, source: str, backend: str | None = None) -> ModelConfig:
    family = raw.get("model_type")
    if not isinstance(family, str):
        raise _unsupported(source, family, "model_type must be a name")
    is_foreign = family not in FAMILIES or backend == foreign.TRANSFORMERS
    try:
        if is_foreign:
            if obstacle := foreign.obstacle(raw):
                raise _unsupported(source, family, obstacle)
            foreign.require_transformers(f"The architecture {family!r} of {source}")
        fields: Json = {"family": family} | (foreign.foreign if is_foreign else FAMILIES[family])(raw)
        fields.setdefault("attention_multiplier", fields["head_dim"] ** -0.5)
        config = msgspec.convert(msgspec.to_builtins(fields), ModelConfig)
        if not is_foreign:
            _check(config)
    except KeyError as error:
        raise SetupError(f"{source} lacks the field {error}.", "Add it, or download it again.") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise SetupError(f"{source} is not a usable model configuration: {error}.") from None
    return config


def _unsupported(source: str, family: object, reason: str) -> SetupError:
    return SetupError(
        f"{source} has the architecture {family!r}, which Greenroom cannot serve: {reason}.",
        f"Use a decoder with attention that transformers knows, or one of: {', '.join(FAMILIES)}.",
    )


def _check(config: ModelConfig) -> None:
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    if config.head_dim % 2:
        raise ValueError("head_dim must be even")
    if len(config.windows) != config.num_hidden_layers:
        raise ValueError("layer_types must have one entry for each layer")
    if config.num_local_experts and not 0 < config.num_experts_per_tok <= config.num_local_experts:
        raise ValueError("num_experts_per_tok must be between 1 and num_local_experts")
