"""What each rank has of one model: its layers, its heads and its part of the cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from greenroom.spec.cache_shape import KEYS_AND_VALUES, CacheShape, Store, Stripe, Tails
from greenroom.spec.errors import SetupError
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.parallel import MOST_RANKS, Layout, Share

_LATENT, _INDEX = "latent", "index"


def stage_layers(config: ModelConfig, share: Share) -> range:
    """As even as they can be. The last stage gets no more than the others, since it has the head too."""
    starts, stages, count = _possible_starts(config), share.layout.pipeline, config.num_hidden_layers
    chosen = [0]
    for stage in range(1, stages):
        left = [start for start in starts if start > chosen[-1]][: stage + 1 - stages or None]
        ideal = math.ceil(stage * count / stages)
        chosen.append(min(left, key=lambda start: abs(start - ideal)))
    return range(chosen[share.stage], [*chosen, count][share.stage + 1])


def _possible_starts(config: ModelConfig) -> list[int]:
    """A layer that reads an earlier one's selection of entries stays with that one."""
    selecting = [store.layer for store in config.cache_stores if store.name == _INDEX]
    has_latents = any(store.name == _LATENT for store in config.cache_stores)
    return selecting if selecting and has_latents else list(range(config.num_hidden_layers))


def dividing_layers(config: ModelConfig) -> set[int]:
    """Those whose attention keeps one plain thing of each token, which can go by head or by position."""
    stores = config.cache_stores
    others = {store.layer for store in stores if store.name not in (KEYS_AND_VALUES, _LATENT)}
    return {store.layer for store in stores} - others


def striped_layers(config: ModelConfig) -> set[int]:
    """Those that context parallelism divides. A window is short, and a selection needs all positions."""
    if any(store.name == _INDEX for store in config.cache_stores):
        return set()
    return {layer for layer in dividing_layers(config) if config.windows[layer] is None}


def kv_sources(config: ModelConfig, share: Share) -> range:
    """The ranks of its context group that between them compute the keys that a stripe holds."""
    layout = share.layout
    alike = max(1, layout.tensor // config.num_key_value_heads)
    return share.neighbours(layout.context)[:: math.gcd(alike, layout.context)]


@dataclass(frozen=True)
class StoreShare:
    store: Store  # as the rank has it
    kv_heads: list[int]  # of the whole one's, if it has keys and values


def store_shares(config: ModelConfig, share: Share) -> dict[Store, StoreShare]:
    """By the whole stores, for those of the rank's layers."""
    layers, context, dividing = stage_layers(config, share), share.layout.context, dividing_layers(config)
    striped = striped_layers(config) if context > 1 else set()
    shares = {}
    for whole in (store for store in config.cache_stores if store.layer in layers):
        own, heads = whole, list(range(whole.vectors // 2))
        if whole.layer in dividing and whole.name == KEYS_AND_VALUES:
            ranks = kv_sources(config, share) if whole.layer in striped else [share.rank]
            heads = [head for rank in ranks for head in replace(share, rank=rank).part(len(heads))]
            own = replace(whole, vectors=2 * len(heads))
        if whole.layer in striped:
            own = Stripe.of(own, share.rank % context, context)
        shares[whole] = StoreShare(own, heads)
    return shares


@dataclass(frozen=True)
class RankCacheShape(CacheShape):
    """One scheduler's tables serve all ranks, so each has the whole model's groups, even an empty one."""

    whole_tails: Tails

    @property
    def tails(self) -> Tails:
        return self.whole_tails


def rank_cache_shape(config: ModelConfig, whole: CacheShape, share: Share) -> CacheShape:
    if share.layout.num_ranks == 1:
        return whole
    own = store_shares(config, share)
    groups = tuple(tuple(own[store].store for store in group if store in own) for group in whole.groups)
    return RankCacheShape(whole.block_size, whole.kv_dtype, groups, whole.tails)


def layout_numerics(layout: Layout, whole: CacheShape) -> str:
    """The end of the numerics id. Stages change no bit, but they do rearrange blocks of several groups."""
    parts = {"tp": layout.tensor, "dcp": layout.context, "pp": layout.pipeline if whole.groups[1:] else 1}
    return "".join(f"/{name}{size}" for name, size in parts.items() if size > 1)


def check_layout(config: ModelConfig, layout: Layout, name: Callable[[str], str]) -> None:
    """`name` turns one of LAYOUT_KEYS into what the user wrote."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    sizes = [
        size
        for size in range(1, min(heads, MOST_RANKS) + 1)
        if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)
    ]
    if layout.tensor not in sizes:
        key = "decode_context_parallel_size" if layout.tensor == layout.context else "tensor_parallel_size"
        raise SetupError(
            f"{name(key)} is {layout.tensor}, which does not divide the model's "
            f"{heads} attention heads and {kv_heads} KV heads.",
            f"Choose from {_listed(sizes)}.",
        )
    if layout.tensor % layout.context:
        divisors = [size for size in range(1, layout.tensor + 1) if layout.tensor % size == 0]
        raise SetupError(
            f"{name('decode_context_parallel_size')} is {layout.context}, which does not divide the "
            f"{layout.tensor} tensor-parallel ranks that it would use.",
            f"Choose from {_listed(divisors)}.",
        )
    if layout.context > 1 and not striped_layers(config):
        raise SetupError(
            f"{name('decode_context_parallel_size')} would change nothing: "
            "no layer of this model attends densely to every token.",
            "Leave it out.",
        )
    if layout.pipeline > (most := len(_possible_starts(config))):
        raise SetupError(
            f"{name('pipeline_parallel_size')} is {layout.pipeline}, but the model's "
            f"{config.num_hidden_layers} layers make at most {most} stages.",
            "Lower it.",
        )


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
