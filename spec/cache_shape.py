"""What a model keeps of a sequence, and how that is packed into blocks of one size.

Every block covers the same number of tokens. Group 0 holds all that is kept of every token, and sets a
block's bytes. What is needed of the latest tokens alone, a window or a recurrent state, is packed into
further groups. Those take their blocks from the same pool, and give them back as the sequence moves on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from greenroom.spec.block_layout import PAGE_TOKENS, head_bytes
from greenroom.spec.sizes import ceil_div, round_up

StoreId = tuple[int, str]
# A state cannot be wound back, so it is kept beside the inputs of this many guessed tokens.
MOST_STATE_GUESSES = 8
# About as many groups as states may take. Each costs every step a table for each sequence, and a prompt
# leaves a snapshot of all states for each block. But a prefix is reused in whole blocks only.
_STATE_GROUPS = 12
_CACHE_LINE = 64


class Store(msgspec.Struct, frozen=True):
    """One thing that one layer keeps: entries of `vectors` times `width` numbers."""

    layer: int
    name: str
    vectors: int
    width: int
    every: int = 1  # tokens to an entry. With 0 a block has one: a state, as of its latest token
    reach: int | None = None  # a token needs the entries of this many before it, or else of all
    dtype: str | None = None  # where it is not the KV cache's

    @property
    def id(self) -> StoreId:
        return self.layer, self.name

    def entries(self, block_size: int) -> int:
        return block_size // self.every if self.every else 1

    @property
    def shift(self) -> int:
        """By how many tokens an entry is made before the last of its `every`."""
        return 0

    def entries_before(self, position: int) -> int:
        return (position + self.shift) // self.every

    def block_bytes(self, block_size: int, kv_dtype: str) -> int:
        entry = self.vectors * head_bytes(self.width, self.dtype or kv_dtype)
        return round_up(self.entries(block_size) * entry, _CACHE_LINE)


class Stripe(Store, frozen=True):
    """A rank's part of a store of every token: the positions that leave `index` when divided by `every`."""

    index: int = 0

    @classmethod
    def of(cls, store: Store, index: int, count: int) -> "Stripe":
        return cls(store.layer, store.name, store.vectors, store.width, count, None, store.dtype, index)

    @property
    def shift(self) -> int:
        return self.every - 1 - self.index


KEYS_AND_VALUES = "kv"


def attention_store(layer: int, kv_heads: int, head_dim: int, window: int | None = None) -> Store:
    return Store(layer, KEYS_AND_VALUES, 2 * kv_heads, head_dim, reach=window and window - 1)


def state_store(layer: int, name: str, vectors: int, width: int) -> Store:
    return Store(layer, name, vectors, width, every=0, reach=1, dtype="float32")


class Tails(msgspec.Struct, frozen=True, array_like=True):
    """The groups after the first. A sequence's tail is the blocks of theirs that it needs to go on."""

    lengths: tuple[int, ...] = ()  # for each: how many whole blocks before the one that is being filled
    has_state: bool = False

    def places(self, end: int) -> list[tuple[int, int]]:
        """The tail after `end` whole blocks, as (group, index), the newest first."""
        return [
            (group, end - back)
            for back in range(1, min(end, max(self.lengths, default=0)) + 1)
            for group, length in enumerate(self.lengths, 1)
            if back <= length
        ]

    def least_blocks(self, blocks: int) -> int:
        """Enough for a sequence that fills `blocks`. Its newest token may still be in flight."""
        return sum(min(blocks, length + 2) for length in self.lengths)


@dataclass(frozen=True)
class CacheShape:
    block_size: int
    kv_dtype: str
    groups: tuple[tuple[Store, ...], ...]

    @cached_property
    def block_bytes(self) -> int:
        return max(_bytes(group, self.block_size, self.kv_dtype) for group in self.groups)

    @cached_property
    def tails(self) -> Tails:
        lengths = (_tail_length(group[0], self.block_size) for group in self.groups[1:])
        return Tails(tuple(lengths), any(not store.every for group in self.groups for store in group))

    @property
    def group_of(self) -> dict[StoreId, int]:
        return {store.id: index for index, group in enumerate(self.groups) for store in group}

    def blocks_for(self, tokens: int) -> int:
        blocks = ceil_div(tokens, self.block_size)
        return blocks + self.tails.least_blocks(blocks)

    def longest(self, num_blocks: int) -> int:
        """The most tokens that one sequence can have in a pool of this size."""
        low, high = 0, num_blocks
        while low < high:
            middle = (low + high + 1) // 2
            fits = middle + self.tails.least_blocks(middle) <= num_blocks
            low, high = (middle, high) if fits else (low, middle - 1)
        return low * self.block_size


def shape_cache(
    stores: Sequence[Store], least_block_size: int, kv_dtype: str, stripes: int = 1
) -> CacheShape:
    lasting = tuple(store for store in stores if store.reach is None)
    if not lasting:  # prefixes are found by group 0, so it must exist
        lasting = tuple(store for store in stores if store.every)
    passing = [store for store in stores if store not in lasting]

    unit = math.lcm(stripes * PAGE_TOKENS, *(store.every or 1 for store in stores))
    states = [store.block_bytes(unit, kv_dtype) for store in passing if not store.every]
    # A block is made long enough for any one state to fit in it, and all of them in a few.
    needed = max([*states, ceil_div(sum(states), _STATE_GROUPS)])
    units, least = ceil_div(needed, _bytes(lasting, unit, kv_dtype)), ceil_div(least_block_size, unit)
    # States do not grow with the block, so a somewhat longer one may hold them with less to spare.
    choices = range(units, units * 3 // 2 + 1) if units > least else [least]
    shapes = (_pack(lasting, passing, count * unit, kv_dtype) for count in choices)
    return min(shapes, key=lambda shape: shape.block_bytes * len(shape.groups))


def _pack(lasting: tuple[Store, ...], passing: list[Store], size: int, kv_dtype: str) -> CacheShape:
    room = max(_bytes(own, size, kv_dtype) for own in (lasting, *((store,) for store in passing)))
    groups: list[list[Store]] = []
    for store in passing:
        for group in groups:
            is_alike = _tail_length(group[0], size) == _tail_length(store, size)
            if is_alike and _bytes([*group, store], size, kv_dtype) <= room:
                group.append(store)
                break
        else:
            groups.append([store])
    return CacheShape(size, kv_dtype, (lasting, *map(tuple, groups)))


def _bytes(stores: Sequence[Store], block_size: int, kv_dtype: str) -> int:
    return sum(store.block_bytes(block_size, kv_dtype) for store in stores)


def _tail_length(store: Store, block_size: int) -> int:
    return ceil_div(store.reach or 0, block_size)
