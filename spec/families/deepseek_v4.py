"""DeepSeek V4. A layer keeps a short window, and of older tokens one entry for each 4 or 128."""

from typing import Annotated, NamedTuple

import msgspec

from greenroom.spec.cache_shape import Store
from greenroom.spec.families.latent import ExpertsShape, IndexerShape, experts_shape
from greenroom.spec.families.shared import Json, rope_fields, shared_fields
from greenroom.spec.model_config import RopeConfig, Size

_WINDOWED, _INDEXED, _HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
_KINDS = {0: _WINDOWED, 4: _INDEXED, 128: _HEAVY}  # by their numbers in `compress_ratios`


class CompressorStores(NamedTuple):
    entries: Store
    values: Store  # and gates, of the tokens that a later entry will pool
    gates: Store


class DeepseekV4Details(msgspec.Struct, frozen=True, kw_only=True):
    head_dim: Size
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Size
    hc_mult: Size = 4  # residual streams
    hc_sinkhorn_iters: Size = 20
    hc_eps: Annotated[float, msgspec.Meta(gt=0)] = 1e-6
    group_sizes: tuple[Annotated[int, msgspec.Meta(ge=0, le=4096)], ...]  # of each layer, or 0 for none
    compress_rope: RopeConfig  # of the layers that have groups
    hashed_layers: tuple[int, ...]  # whose experts follow from the token alone
    indexer: IndexerShape
    experts: ExpertsShape

    def window(self, layer: int) -> Store:
        return Store(layer, "window", 1, self.head_dim, reach=self.sliding_window - 1)

    def compressors(self, layer: int) -> list[CompressorStores]:
        """Attention's, and then the indexer's."""
        every, overlaps = self.group_sizes[layer], layer in self.indexer.layers

        def stores(name: str, width: int) -> CompressorStores:
            # A block holds whole groups, so only an overlap reaches into the one before it.
            values, gates = (
                Store(layer, f"{name} {part}", 1, width * (1 + overlaps), 1, every * overlaps, "float32")
                for part in ("values", "gates")
            )
            return CompressorStores(Store(layer, name, 1, width, every), values, gates)

        own = [stores("compressed", self.head_dim)] if every else []
        return [*own, stores("index", self.indexer.index_head_dim)] if overlaps else own

    def stores(self, layer: int) -> list[Store]:
        return [self.window(layer), *(store for each in self.compressors(layer) for store in each)]


def deepseek_v4(raw: Json) -> Json:
    layers, kinds, (main, compress) = range(raw["num_hidden_layers"]), _layer_kinds(raw), _ropes(raw)
    count, top_k, dim = raw["n_routed_experts"], raw["num_experts_per_tok"], raw["head_dim"]
    if raw.get("n_shared_experts", 1) != 1 or raw.get("num_key_value_heads", 1) != 1 or raw.get("mlp_bias"):
        raise ValueError("only one shared expert, one key-value head and no mlp_bias are supported")
    rates = {_INDEXED: raw.get("compress_rate_csa", 4), _HEAVY: raw.get("compress_rate_hca", 128)}
    rates |= raw.get("compress_rates") or {}
    if min(rates.values()) < 1:
        raise ValueError("compress_rates must be positive")
    routers = raw.get("mlp_layer_types") or ["hash_moe"] * raw.get("num_hash_layers", 3)
    routing = {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "swiglu_limit": 10.0}
    own = {
        "group_sizes": [0 if kind == _WINDOWED else rates[kind] for kind in kinds],
        "compress_rope": compress,
        "hashed_layers": [layer for layer, kind in zip(layers, routers, strict=False) if kind == "hash_moe"],
        "indexer": raw | {"interleaved": True, "layers": [i for i in layers if kinds[i] == _INDEXED]},
        "experts": experts_shape(routing | raw | {"n_group": 1, "topk_group": 1}, count, top_k),
    }
    details = msgspec.convert(raw | own, DeepseekV4Details)
    rotary_dim = int(dim * main["partial_rotary_factor"])
    if rotary_dim != int(dim * compress["partial_rotary_factor"]) or rotary_dim % 2:
        raise ValueError("both kinds of RoPE must turn the same even number of channels")
    if (
        rotary_dim > min(dim, details.indexer.index_head_dim)
        or raw["num_attention_heads"] * dim % details.o_groups
    ):
        raise ValueError("RoPE must fit in every head, and o_groups must divide the heads' channels")
    return shared_fields(raw | {"rope_scaling": main}) | {
        "intermediate_size": raw["moe_intermediate_size"],
        "num_key_value_heads": 1,
        "rotary_dim": rotary_dim,
        "windows": [None if every else details.sliding_window for every in details.group_sizes],
        "num_local_experts": count,
        "num_experts_per_tok": top_k,
        "stores": [store for layer in layers for store in details.stores(layer)],
        "details": details,
    }


def _layer_kinds(raw: Json) -> list[str]:
    """The lists may go on to layers that draft further tokens."""
    count = raw["num_hidden_layers"]
    usual = [4 if layer > 1 and layer % 2 else 128 for layer in range(count)]
    kinds = raw.get("layer_types") or [_KINDS.get(ratio, "") for ratio in raw.get("compress_ratios") or usual]
    if len(kinds) < count or not set(kinds[:count]) <= set(_KINDS.values()):
        raise ValueError(f"each layer needs one of the compress_ratios or layer_types {_KINDS}")
    return list(kinds[:count])


def _ropes(raw: Json) -> tuple[Json, Json]:
    """Of the layers with only a window, and of the others. A single scaling is for the others alone."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if "main" in given and "compress" in given:
        main, compress = ({"partial_rotary_factor": 1.0} | given[kind] for kind in ("main", "compress"))
    else:
        share = (
            raw.get("partial_rotary_factor")
            or raw.get("qk_rope_head_dim", raw["head_dim"] / 8) / raw["head_dim"]
        )
        main = {"rope_theta": raw.get("rope_theta", 10000.0), "partial_rotary_factor": share}
        compress = (
            {"attention_factor": 1.0}
            | given
            | main
            | {"rope_theta": raw.get("compress_rope_theta", 160000.0)}
        )
    return rope_fields({"rope_parameters": main}), rope_fields({"rope_parameters": compress})
