"""Where each rank's part of a KV block lies in the whole one.

Outside its engine a block is always whole, and has the bytes that a single worker would give it. So tiers
and loans know nothing of ranks, and engines of different layouts can exchange blocks. Only a block that
holds more than keys and values is just its ranks' parts, one after another.
"""

from itertools import groupby

import numpy as np

from greenroom.kv.codecs.block_values import Array, LayerRun
from greenroom.spec.block_layout import PAGE_TOKENS, BlockLayout, LayerLayout, Order
from greenroom.spec.cache_shape import KEYS_AND_VALUES, CacheShape, Store
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.parallel import Layout, Share
from greenroom.spec.sharding import StoreShare, rank_cache_shape, store_shares


class _Bytes:
    def __init__(self, start: int, size: int) -> None:
        self._place = slice(start, start + size)

    def copy(self, part: Array, whole: Array, to_whole: bool) -> None:
        if to_whole:
            whole[self._place] = part
        else:
            part[:] = whole[self._place]


class _Layers:
    """Neighbouring layers, of which a rank has the same heads and positions."""

    def __init__(self, whole: LayerRun, own: LayerRun, share: StoreShare, block_size: int) -> None:
        self._whole, self._own = whole, own
        heads, store = share.kv_heads, share.store
        self._index: tuple[slice | Array, ...] = (slice(None), slice(heads[0], heads[-1] + 1))
        if store.every > 1:
            tokens = np.arange(store.every - 1 - store.shift, block_size, store.every).reshape(
                -1, PAGE_TOKENS
            )
            self._index = (slice(None), np.array(heads)[:, None, None], *np.divmod(tokens, PAGE_TOKENS))

    def copy(self, part: Array, whole: Array, to_whole: bool) -> None:
        for own_side, side in zip(self._own.views(part.data), self._whole.views(whole.data), strict=True):
            for own, everything in zip(own_side, side, strict=True):
                if own.size and to_whole:
                    everything[self._index] = own
                elif own.size:
                    own[...] = everything[self._index]


class Shards:
    def __init__(self, config: ModelConfig, shape: CacheShape, layout: Layout, order: Order) -> None:
        ranks = [Share(layout, rank) for rank in range(layout.num_ranks)]
        shares = [store_shares(config, rank) for rank in ranks]
        self.sizes = [rank_cache_shape(config, shape, rank).block_bytes for rank in ranks]
        # Where ranks hold the same, as all do of a latent, the first speaks for them.
        self.sources = [rank for rank, own in enumerate(shares) if shares.index(own) == rank]
        self._shape, self._order = shape, order
        self._pieces: list[list[_Bytes] | list[_Layers]]
        if len(shape.groups) == 1 and all(store.name == KEYS_AND_VALUES for store in shape.groups[0]):
            self.layout = BlockLayout(
                order, shape.kv_dtype, shape.block_size, tuple(map(self._layer, shape.groups[0]))
            )
            self._pieces = [self._by_layer(own) for own in shares]
            return
        starts, end = {}, 0
        for rank in sorted(self.sources, key=lambda rank: ranks[rank].stage):
            starts[rank], end = end, end + self.sizes[rank]
        self.layout = BlockLayout(order, shape.kv_dtype, shape.block_size, (LayerLayout(0, 0, end),))
        self._pieces = [
            [_Bytes(starts[shares.index(own)], size)] for own, size in zip(shares, self.sizes, strict=True)
        ]

    def copy(self, rank: int, part: Array, whole: Array, to_whole: bool) -> None:
        for piece in self._pieces[rank]:
            piece.copy(part, whole, to_whole)

    def _layer(self, store: Store) -> LayerLayout:
        shape = self._shape
        return LayerLayout(
            store.vectors // 2, store.width, store.block_bytes(shape.block_size, shape.kv_dtype)
        )

    def _by_layer(self, shares: dict[Store, StoreShare]) -> list[_Layers]:
        stores, size, pieces, own_start = self._shape.groups[0], self._shape.block_size, [], 0
        for _, run in groupby(
            shares,
            lambda whole: (self._layer(whole), self._layer(shares[whole].store), shares[whole].store.every),
        ):
            first, *others = run
            share, count = shares[first], 1 + len(others)
            start = sum(layer.size for layer in self.layout.layers[: stores.index(first)])
            own_layer = self._layer(share.store)
            own_layout = BlockLayout(self._order, self.layout.dtype, share.store.entries(size), ())
            whole = LayerRun(self.layout, self._layer(first), count, start)
            pieces.append(_Layers(whole, LayerRun(own_layout, own_layer, count, own_start), share, size))
            own_start += count * own_layer.size
        return pieces
