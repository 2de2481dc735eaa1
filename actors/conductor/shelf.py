"""A bounded store that tenants share. Room is made at the cost of whichever has the most."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Shelf(Generic[Item]):
    def __init__(self, capacity: int, on_drop: Callable[[Item], None] = lambda item: None) -> None:
        self._capacity = capacity
        self._on_drop = on_drop
        self._items: dict[str, OrderedDict[bytes, tuple[Item, int]]] = {}  # by tenant, oldest first
        self._used: Counter[str] = Counter()

    def get(self, tenant: str, key: bytes) -> Item | None:
        items = self._items.get(tenant)
        return items[key][0] if items and key in items else None

    def put(self, tenant: str, key: bytes, item: Item, size: int = 1) -> None:
        items = self._items.setdefault(tenant, OrderedDict())
        if key in items:
            self._drop(tenant, key)
        items[key] = item, size
        self._used[tenant] += size
        while self._used.total() > self._capacity:
            [(largest, _)] = self._used.most_common(1)
            self._drop(largest, next(iter(self._items[largest])))

    def drop_oldest(self, is_stale: Callable[[Item], bool]) -> None:
        """Of each tenant, up to the first that is not stale."""
        for tenant, items in self._items.items():
            while items and is_stale(items[key := next(iter(items))][0]):
                self._drop(tenant, key)

    def _drop(self, tenant: str, key: bytes) -> None:
        item, size = self._items[tenant].pop(key)
        self._used[tenant] -= size
        self._on_drop(item)
