"""Llama, and the families that differ from it only in switches or in having experts.

They keep every token's keys and values, also outside a window: their stored blocks have that layout.
"""

from greenroom.spec.errors import SetupError
from greenroom.spec.families.shared import Json, layer_windows, rotated_share, shared_fields


def _plain(raw: Json) -> Json:
    if rotated_share(raw) != 1:
        raise SetupError("RoPE on part of a head (partial_rotary_factor) is not supported for this family.")
    return shared_fields(raw)


def llama(raw: Json) -> Json:
    bias = raw.get("attention_bias", False)
    return _plain(raw) | {"qkv_bias": bias, "output_bias": bias, "mlp_bias": raw.get("mlp_bias", False)}


def mistral(raw: Json) -> Json:
    return _plain(raw) | {"windows": layer_windows(raw, raw.get("sliding_window", 4096), first_sliding=0)}


def _qwen_window(raw: Json) -> int | None:
    return raw.get("sliding_window", 4096) if raw.get("use_sliding_window") else None


def _qwen_windows(raw: Json) -> list[int | None]:
    return layer_windows(raw, _qwen_window(raw), first_sliding=raw.get("max_window_layers", 28))


def qwen2(raw: Json) -> Json:
    return _plain(raw) | {"qkv_bias": True, "windows": _qwen_windows(raw)}


def qwen3(raw: Json) -> Json:
    return llama(raw) | {"qk_norm": True, "head_dim": raw.get("head_dim", 128), "windows": _qwen_windows(raw)}


def _experts(raw: Json) -> Json:
    count = raw["num_experts"] if "num_experts" in raw else raw["num_local_experts"]
    return {"num_local_experts": count, "num_experts_per_tok": raw["num_experts_per_tok"]}


def mixtral(raw: Json) -> Json:
    return mistral({"sliding_window": None} | raw) | _experts(raw)


def qwen_dense_layers(raw: Json) -> list[int]:
    step, dense = raw.get("decoder_sparse_step", 1), raw.get("mlp_only_layers") or []
    return [i for i in range(raw["num_hidden_layers"]) if i in dense or (i + 1) % step]


def qwen3_moe(raw: Json) -> Json:
    own = {
        "qk_norm": True,
        "windows": [_qwen_window(raw)] * raw["num_hidden_layers"],
        "moe_intermediate_size": raw["moe_intermediate_size"],
        "norm_topk_prob": raw.get("norm_topk_prob", False),
        "dense_layers": qwen_dense_layers(raw),
    }
    return llama(raw) | _experts(raw) | own


def granite_moe(raw: Json) -> Json:
    scales = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    return llama(raw) | _experts(raw) | {name: raw.get(name, 1.0) for name in scales}
