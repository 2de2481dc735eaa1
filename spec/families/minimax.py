"""MiniMax M3's text model. The published checkpoint spells some settings differently from transformers."""

from typing import Annotated

import msgspec

from greenroom.spec.cache_shape import attention_store
from greenroom.spec.families.shared import Json, rotated_share, shared_fields, text_config
from greenroom.spec.model_config import Size
from greenroom.spec.sparsity import index_store

_RUNS = (16, 32, 64, 128, 256)
_PUBLISHED_NAMES = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_local_block": "index_local_blocks",
}
# Other values of these ask for arithmetic that transformers, and so we, do not have.
_FIXED = {
    "use_sparse_attention": True,
    "sparse_init_block": 0,
    "sparse_score_type": "max",
    "sparse_enable_kv_share": False,
    "sparse_enable_vo_rope": False,
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "attention_output_gate": False,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "n_shared_experts": 1,
}
_DEFAULTS: Json = {"head_dim": 128, "num_key_value_heads": 4, "rope_theta": 5e6, "num_experts_per_tok": 4}


class MiniMaxDetails(msgspec.Struct, frozen=True, kw_only=True):
    indexed_layers: tuple[int, ...]
    index_n_heads: Size = 4
    index_head_dim: Size = 128
    index_block_size: Size = 128
    index_topk_blocks: Size = 16
    index_local_blocks: Annotated[int, msgspec.Meta(ge=0)] = 1
    shared_intermediate_size: Size = 3072
    routed_scaling_factor: float = 2.0
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0


def _layers(raw: Json, name: str, kinds: tuple[str, str], switches: str, default: bool) -> list[int]:
    """Those of the second kind, by the list of that name, or else by a list of switches."""
    count = raw["num_hidden_layers"]
    given = raw.get(name) or [kinds[bool(each)] for each in raw.get(switches) or [default] * count]
    if len(given) < count or not set(given) <= set(kinds):
        raise ValueError(f"{name} must give each layer one of {kinds}")
    return [layer for layer in range(count) if given[layer] == kinds[1]]


def minimax_m3(whole: Json) -> Json:
    raw = _DEFAULTS | text_config(whole)
    raw |= {
        _PUBLISHED_NAMES.get(name, name): value
        for name, value in (raw.get("sparse_attention_config") or {}).items()
    }
    for name, value in _FIXED.items():
        if raw.get(name, value) != value:
            raise ValueError(f"it sets {name} to {raw[name]!r}; only {value!r} is supported")
    fields = shared_fields(raw | {"hidden_act": "silu"})  # the swiglu settings define the activation
    layers, heads, dim = range(raw["num_hidden_layers"]), fields["num_key_value_heads"], fields["head_dim"]
    indexed = _layers(
        raw, "layer_types", ("full_attention", "indexed_attention"), "sparse_attention_freq", False
    )
    routed = _layers(raw, "mlp_layer_types", ("dense", "sparse"), "moe_layer_freq", True)
    details = msgspec.convert(raw | {"indexed_layers": indexed}, MiniMaxDetails)
    rotary_dim = int(dim * rotated_share(raw))
    if (valueless := raw.get("sparse_disable_index_value")) and not all(
        on for layer, on in enumerate(valueless) if layer in indexed
    ):
        raise ValueError("an indexer with values of its own (sparse_disable_index_value) is not supported")
    if indexed:
        _check_indexer(details, heads, rotary_dim)
    return fields | {
        "qk_norm": True,
        "norm_offset": 1.0,
        "rotary_dim": rotary_dim,
        "intermediate_size": raw.get("dense_intermediate_size", 12288),
        "moe_intermediate_size": raw["intermediate_size"],
        "num_local_experts": raw.get("num_local_experts") or raw["num_experts"],
        "num_experts_per_tok": raw["num_experts_per_tok"],
        "dense_layers": [layer for layer in layers if layer not in routed],
        "stores": [attention_store(layer, heads, dim) for layer in layers]
        + [index_store(layer, details.index_head_dim) for layer in indexed],
        "details": details,
    }


def _check_indexer(details: MiniMaxDetails, kv_heads: int, rotary_dim: int) -> None:
    if details.index_n_heads != kv_heads:
        raise ValueError("index_n_heads must equal num_key_value_heads")
    if details.index_head_dim % 2 or details.index_head_dim < rotary_dim:
        raise ValueError("index_head_dim must be even, and at least as wide as RoPE")
    if details.index_block_size not in _RUNS:
        raise ValueError(f"index_block_size must be one of {_RUNS}")
    if details.index_local_blocks > details.index_topk_blocks:
        raise ValueError("index_local_blocks must be at most index_topk_blocks")
