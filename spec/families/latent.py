"""The shapes of latent attention, its indexer and shared experts, which several families have."""

from typing import Annotated, Literal

import msgspec

from greenroom.spec.cache_shape import Store
from greenroom.spec.families.shared import Json
from greenroom.spec.model_config import Size


class LatentShape(msgspec.Struct, frozen=True, kw_only=True):
    """The names are those of config.json."""

    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool = True

    @property
    def key_size(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    def store(self, layer: int) -> Store:
        """For each token: the latent, then the part of the key that all heads share."""
        return Store(layer, "latent", 1, self.kv_lora_rank + self.qk_rope_head_dim)


class IndexerShape(msgspec.Struct, frozen=True, kw_only=True):
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    interleaved: bool
    layers: tuple[int, ...]  # that have one

    def store(self, layer: int) -> Store:
        return Store(layer, "index", 1, self.index_head_dim)


class ExpertsShape(msgspec.Struct, frozen=True, kw_only=True):
    """What ModelConfig does not say of shared and routed experts. The names are those of config.json."""

    n_shared_experts: Annotated[int, msgspec.Meta(ge=0)] = 1
    routed_scaling_factor: float = 2.5
    scoring_func: Literal["sigmoid", "sqrtsoftplus"] = "sigmoid"
    n_group: Size = 1
    topk_group: Size = 1
    swiglu_limit: Annotated[float, msgspec.Meta(gt=0)] | None = None


def latent_shape(raw: Json) -> LatentShape:
    return msgspec.convert(raw | {"rope_interleave": bool(raw.get("rope_interleave", True))}, LatentShape)


def experts_shape(raw: Json, count: int, top_k: int) -> ExpertsShape:
    if raw.get("scoring_func", "sigmoid") not in ("sigmoid", "sqrtsoftplus"):
        raise ValueError(f"its router's scoring_func {raw['scoring_func']!r} is not supported")
    shape = msgspec.convert({name: value for name, value in raw.items() if value is not None}, ExpertsShape)
    if shape.topk_group < shape.n_group:
        size, left = divmod(count, shape.n_group)
        if left or size < 2 or size * shape.topk_group < top_k:
            raise ValueError(
                "the experts must form equal groups of two or more, and those chosen must hold enough of them"
            )
    return shape
