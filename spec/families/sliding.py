"""Gemma 3 and gpt-oss. Their sliding layers keep only a window, in cache groups of their own."""

from typing import Annotated

import msgspec

from greenroom.spec.cache_shape import attention_store
from greenroom.spec.families.shared import Json, layer_windows, rope_fields, shared_fields, text_config
from greenroom.spec.model_config import RopeConfig, Size

# A checkpoint that also reads images lists only the fields that differ from these.
_GEMMA_DEFAULTS: Json = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_GEMMA_REFUSED = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
_GPT_OSS_DEFAULTS = {
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150000.0,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GemmaDetails(msgspec.Struct, frozen=True):
    sliding_rope: RopeConfig  # the configuration's `rope` is that of the full layers


class GptOssDetails(msgspec.Struct, frozen=True):
    swiglu_alpha: float
    swiglu_limit: Annotated[float, msgspec.Meta(gt=0)]


def _with_windows(fields: Json, raw: Json, period: int) -> Json:
    """Unless `layer_types` says otherwise, the last of every `period` layers is a full one."""
    usual = [
        "sliding_attention" if (i + 1) % period else "full_attention" for i in range(len(fields["windows"]))
    ]
    kinds = raw.get("layer_types") or usual
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise ValueError(f"layer_types holds {min(unknown)!r}")
    window = None if raw["sliding_window"] is None else msgspec.convert(raw["sliding_window"], Size)
    windows = layer_windows({"layer_types": kinds}, window, first_sliding=0)
    heads, dim, bias = fields["num_key_value_heads"], fields["head_dim"], raw.get("attention_bias", False)
    stores = [attention_store(layer, heads, dim, window) for layer, window in enumerate(windows)]
    return fields | {"windows": windows, "stores": stores, "qkv_bias": bias, "output_bias": bias}


def gemma(checkpoint: Json) -> Json:
    raw = _GEMMA_DEFAULTS | text_config(checkpoint)
    if refused := next(filter(raw.get, _GEMMA_REFUSED), None):
        raise ValueError(f"it sets {refused}, which is not supported")
    # Older files have one `rope_scaling`, which is for the full layers alone.
    by_kind = raw.get("rope_parameters") or {}
    full = (by_kind.get("full_attention") or {}) | (raw.get("rope_scaling") or {})
    sliding = {"rope_scaling": by_kind.get("sliding_attention"), "rope_theta": raw["rope_local_base_freq"]}
    usual = raw | {"hidden_act": raw["hidden_activation"], "rope_parameters": None, "rope_scaling": full}
    fields = shared_fields(usual, activation="gelu_pytorch_tanh")
    return _with_windows(fields, raw, raw["sliding_window_pattern"]) | {
        "qk_norm": True,
        "norm_offset": 1.0,
        "attention_multiplier": raw["query_pre_attn_scalar"] ** -0.5,
        "embedding_multiplier": raw["hidden_size"] ** 0.5,
        "details": msgspec.convert({"sliding_rope": rope_fields(sliding)}, GemmaDetails),
    }


def gpt_oss(given: Json) -> Json:
    raw = _GPT_OSS_DEFAULTS | given | {"rope_parameters": given.get("rope_parameters") or _GPT_OSS_ROPE}
    return _with_windows(shared_fields(raw), raw, period=2) | {
        "num_local_experts": raw["num_local_experts"],
        "num_experts_per_tok": raw["num_experts_per_tok"],
        "details": msgspec.convert(raw, GptOssDetails),
    }
