"""DeepSeek V3, and V3.2 and GLM's DSA models, which add an indexer to it."""

import math

import msgspec

from greenroom.spec.families.latent import (
    ExpertsShape,
    IndexerShape,
    LatentShape,
    experts_shape,
    latent_shape,
)
from greenroom.spec.families.shared import Json, shared_fields


class DeepseekDetails(msgspec.Struct, frozen=True):
    latent: LatentShape
    experts: ExpertsShape
    indexer: IndexerShape | None = None


def deepseek_v3(raw: Json, indexer: IndexerShape | None = None) -> Json:
    fields, latent, layers = shared_fields(raw), latent_shape(raw), range(raw["num_hidden_layers"])
    if raw.get("topk_method", "noaux_tc") != "noaux_tc" or raw.get("moe_layer_freq", 1) != 1:
        raise ValueError("only the topk_method 'noaux_tc' and a moe_layer_freq of 1 are supported")
    kinds = raw.get("mlp_layer_types") or ["dense"] * raw.get("first_k_dense_replace", 3)
    count, top_k = raw["n_routed_experts"], raw["num_experts_per_tok"]
    experts = experts_shape({"n_group": 8, "topk_group": 4} | raw, count, top_k)
    index_stores = [indexer.store(layer) for layer in indexer.layers] if indexer else []
    return fields | {
        "head_dim": latent.qk_rope_head_dim,
        "num_key_value_heads": 1,
        "attention_multiplier": latent.key_size**-0.5 * _yarn_sharpening(fields["rope"]) ** 2,
        "qkv_bias": raw.get("attention_bias", False),
        "output_bias": raw.get("attention_bias", False),
        "num_local_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": raw["moe_intermediate_size"],
        "norm_topk_prob": bool(raw.get("norm_topk_prob", True)),
        "dense_layers": [layer for layer, kind in zip(layers, kinds, strict=False) if kind == "dense"],
        "stores": [*map(latent.store, layers), *index_stores],
        "details": DeepseekDetails(latent, experts, indexer),
    }


def _yarn_sharpening(rope: Json) -> float:
    """It lengthens whole queries and keys, and not just the channels that turn."""
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1)))


def _indexed(raw: Json, interleaved: bool, layers: list[int]) -> Json:
    indexer = msgspec.convert(raw | {"interleaved": interleaved, "layers": layers}, IndexerShape)
    if indexer.index_head_dim < raw["qk_rope_head_dim"] or raw["q_lora_rank"] is None:
        raise ValueError("an indexer needs a q_lora_rank, and heads of at least qk_rope_head_dim")
    if 0 not in layers:
        raise ValueError("the first layer has no indexer, and no selection to share")
    return deepseek_v3(raw | {"rope_interleave": True}, indexer)


def deepseek_v32(raw: Json) -> Json:
    return _indexed(raw, interleaved=False, layers=list(range(raw["num_hidden_layers"])))


def glm_moe_dsa(raw: Json) -> Json:
    layers = range(raw["num_hidden_layers"])
    if kinds := raw.get("indexer_types") or raw.get("index_topk_pattern"):
        if len(kinds) < len(layers) or not set(kinds) <= {"full", "shared", "F", "S"}:
            raise ValueError("indexer_types must say 'full' or 'shared' for each layer")
        own = [layer for layer in layers if kinds[layer] in ("full", "F")]
    else:
        step, offset = max(raw.get("index_topk_freq", 1), 1), raw.get("index_skip_topk_offset", 2)
        own = [layer for layer in layers if layer < offset or (layer + 1 - offset) % step == 0]
    defaults = {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
    return _indexed(defaults | raw, interleaved=True, layers=own)
