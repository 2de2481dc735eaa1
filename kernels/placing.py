"""Where in a block each store lies. Every back end follows this, so a block has one size for all."""

from collections import Counter
from typing import NamedTuple

from greenroom.kernels.backend import Capacity
from greenroom.spec.block_layout import BlockLayout, LayerLayout, Order
from greenroom.spec.cache_shape import KEYS_AND_VALUES, Store


class Place(NamedTuple):
    group: int
    offset: int  # bytes from a block's start
    dtype: str


class Places:
    """A group's stores follow each other in the order in which the model first uses them."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._places: dict[Store, Place] = {}
        self._filled: Counter[int] = Counter()

    @property
    def block_bytes(self) -> int:
        return max(self._filled.values(), default=0)

    def of(self, store: Store) -> Place:
        if store not in self._places:
            group = self._capacity.group(store)
            self._places[store] = Place(group, self._filled[group], store.dtype or self._capacity.kv_dtype)
            self._filled[group] += self._bytes(store)
        return self._places[store]

    def layout(self, order: Order) -> BlockLayout:
        layers = [LayerLayout(each.vectors // 2, each.width, self._bytes(each)) for each in self._places]
        if len(self._filled) > 1 or any(store.name != KEYS_AND_VALUES for store in self._places):
            layers = [LayerLayout(0, 0, self.block_bytes)]
        return BlockLayout(order, self._capacity.kv_dtype, self._capacity.block_size, tuple(layers))

    def _bytes(self, store: Store) -> int:
        return store.block_bytes(self._capacity.block_size, self._capacity.kv_dtype)
