"""Families in which most layers keep a state, and a few attend: Qwen3.5, Granite 4 and Kimi Linear."""

import math
from typing import Annotated

import msgspec

from greenroom.spec.cache_shape import Store, attention_store
from greenroom.spec.families import llama
from greenroom.spec.families.latent import ExpertsShape, LatentShape, experts_shape, latent_shape
from greenroom.spec.families.shared import Json, rotated_share, shared_fields, text_config
from greenroom.spec.recurrent import TILE, Convolution, Recurrence

_IS_RECURRENT = {"linear_attention": True, "mamba": True, "full_attention": False, "attention": False}
_UNUSED = Recurrence(1, 1, TILE, TILE)
_KIMI_NAMES = {  # as published, and as transformers writes them
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "moe_router_activation_func": "scoring_func",
    "num_expert_group": "n_group",
    "num_experts": "num_local_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}


class Hybrid(msgspec.Struct, frozen=True):
    recurrent_layers: tuple[int, ...]
    convolutions: tuple[Convolution, ...]
    recurrence: Recurrence
    shared_size: Annotated[int, msgspec.Meta(ge=0)] = 0  # of the MLP that every token takes, beside experts
    has_rope: bool = True


class KimiDetails(Hybrid, frozen=True, kw_only=True):
    latent: LatentShape
    experts: ExpertsShape


def _recurrent_layers(raw: Json, kinds: list[str]) -> tuple[int, ...]:
    if len(kinds) != raw["num_hidden_layers"] or not set(kinds) <= set(_IS_RECURRENT):
        raise ValueError(f"layer_types must give each layer one of: {', '.join(_IS_RECURRENT)}")
    if all(_IS_RECURRENT[kind] for kind in kinds):
        raise ValueError("it has no attention layer, by whose keys cached prefixes are found")
    return tuple(layer for layer, kind in enumerate(kinds) if _IS_RECURRENT[kind])


def _with_states(fields: Json, hybrid: Hybrid) -> Json:
    stores: list[Store] = []
    for layer in range(fields["num_hidden_layers"]):
        if layer in hybrid.recurrent_layers:
            stores += [*(each.store(layer) for each in hybrid.convolutions), hybrid.recurrence.store(layer)]
        elif isinstance(hybrid, KimiDetails):
            stores.append(hybrid.latent.store(layer))
        else:
            stores.append(attention_store(layer, fields["num_key_value_heads"], fields["head_dim"]))
    details = msgspec.to_builtins(hybrid)
    msgspec.convert(details, Hybrid)  # which checks the sizes
    return fields | {"stores": stores, "details": details}


def qwen3_5(raw: Json, shared_size: int = 0) -> Json:
    raw = {"head_dim": 256, "partial_rotary_factor": 0.25} | text_config(raw)
    if raw.get("attention_bias"):
        raise ValueError("attention_bias is not supported for this family")
    every = raw.get("full_attention_interval", 4)
    usual = ["linear_attention" if (i + 1) % every else "attention" for i in range(raw["num_hidden_layers"])]
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    shape = Recurrence(*(raw[f"linear_{name}"] for name in sizes))
    widths = (shape.key_width, shape.key_width, shape.value_width)
    convolution = Convolution("conv1d", raw["linear_conv_kernel_dim"], widths)
    layers = _recurrent_layers(raw, raw.get("layer_types") or usual)
    own = {"rotary_dim": int(raw["head_dim"] * rotated_share(raw)), "norm_offset": 1.0}
    return _with_states(shared_fields(raw) | own, Hybrid(layers, (convolution,), shape, shared_size))


def qwen3_5_moe(raw: Json) -> Json:
    text = text_config(raw)
    experts = {
        "num_local_experts": text["num_experts"],
        "num_experts_per_tok": text["num_experts_per_tok"],
        "moe_intermediate_size": text["moe_intermediate_size"],
    }
    fields = qwen3_5(raw, text["shared_expert_intermediate_size"])
    return {"intermediate_size": text["moe_intermediate_size"]} | fields | experts


def qwen3_next(raw: Json) -> Json:
    return qwen3_5_moe(raw) | {
        "norm_topk_prob": raw.get("norm_topk_prob", True),
        "dense_layers": llama.qwen_dense_layers(raw),
    }


def granite_hybrid(raw: Json) -> Json:
    if raw.get("mamba_n_groups", 1) != 1 or raw.get("mamba_proj_bias"):
        raise ValueError("mamba_n_groups above 1 and mamba_proj_bias are not supported")
    least, most = raw.get("time_step_limit") or (0, math.inf)
    if least or most not in (math.inf, {"__float__": "Infinity"}):  # as transformers writes it
        raise ValueError("time_step_limit is not supported")
    layers = _recurrent_layers(raw, raw["layer_types"])
    heads, inner = raw["mamba_n_heads"], int(raw["mamba_expand"] * raw["hidden_size"])
    # Some models have attention alone, and Mamba's sizes only as defaults that no kernel would take.
    shape = Recurrence(1, heads, raw["mamba_d_state"], inner // heads) if layers else _UNUSED
    widths = (inner, shape.key_dim, shape.key_dim)
    convolution = Convolution("conv1d", raw["mamba_d_conv"], widths, raw.get("mamba_conv_bias", True))
    has_rope = raw.get("position_embedding_type") == "rope"
    hybrid = Hybrid(layers, (convolution,), shape, raw["shared_intermediate_size"], has_rope)
    return _with_states(llama.granite_moe(raw), hybrid)


def kimi_linear(raw: Json) -> Json:
    raw = {"rms_norm_eps": 1e-5} | raw | {new: raw[old] for old, new in _KIMI_NAMES.items() if old in raw}
    if not raw.get("mla_use_nope", True) or raw.get("moe_layer_freq", 1) != 1:
        raise ValueError("only attention without RoPE (mla_use_nope) and a moe_layer_freq of 1 are supported")
    layers, given = range(raw["num_hidden_layers"]), raw.get("linear_attn_config") or {}
    names = {"num_heads": "num_heads", "head_dim": "head_dim", "short_conv_kernel_size": "conv_kernel_dim"}
    heads, dim, taps = (given.get(old) or raw[f"linear_{new}"] for old, new in names.items())
    kinds = raw.get("layer_types") or [
        "linear_attention" if layer + 1 in given["kda_layers"] else "attention" for layer in layers
    ]
    mlps = raw.get("mlp_layer_types") or ["dense"] * raw.get("first_k_dense_replace", 1)
    count, top_k, latent = raw["num_local_experts"], raw["num_experts_per_tok"], latent_shape(raw)
    details = KimiDetails(
        _recurrent_layers(raw, kinds),
        tuple(Convolution(f"{part}_conv1d", taps, (heads * dim,)) for part in "qkv"),
        Recurrence(heads, heads, dim, dim, decays_by_channel=True),
        has_rope=False,
        latent=latent,
        experts=experts_shape({"routed_scaling_factor": 2.446} | raw, count, top_k),
    )
    own = {
        "attention_multiplier": latent.key_size**-0.5,
        "qkv_bias": raw.get("attention_bias", False),
        "output_bias": raw.get("attention_bias", False),
        "num_local_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": raw["moe_intermediate_size"],
        "norm_topk_prob": raw.get("norm_topk_prob", True),
        "dense_layers": [layer for layer, kind in zip(layers, mlps, strict=False) if kind == "dense"],
    }
    return _with_states(shared_fields(raw) | own, details)
