"""A bounded store that tenants share.

Room is made at the cost of the tenant that holds the most, which gives up its oldest. So a busy tenant
cannot push another below an equal share.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


@dataclass
class _Share(Generic[Key, Item]):
    items: OrderedDict[Key, tuple[Item, int]] = field(default_factory=OrderedDict)  # with sizes, oldest first
    size: int = 0


class Shelf(Generic[Key, Item]):
    def __init__(
        self,
        *,
        most_bytes: float = math.inf,
        most_items: float = math.inf,
        on_drop: Callable[[Item], None] = lambda item: None,
    ) -> None:
        """`on_drop` hears of every item that leaves, whether evicted, replaced or dropped."""
        self._most_bytes = most_bytes
        self._most_items = most_items
        self._on_drop = on_drop
        self._shares: dict[str, _Share[Key, Item]] = {}  # by tenant. None is empty
        self._size = self._count = 0

    @property
    def tenants(self) -> list[str]:
        return list(self._shares)

    def items_of(self, tenant: str) -> Iterator[Item]:
        """The oldest first."""
        if share := self._shares.get(tenant):
            yield from (item for item, _ in share.items.values())

    def get(self, tenant: str, key: Key) -> Item | None:
        share = self._shares.get(tenant)
        return share.items[key][0] if share and key in share.items else None

    def renew(self, tenant: str, keys: Iterable[Key]) -> None:
        """Each that is here becomes the newest in turn."""
        if share := self._shares.get(tenant):
            for key in filter(share.items.__contains__, keys):
                share.items.move_to_end(key)

    def put(self, tenant: str, key: Key, item: Item, size: int = 0, needs: Iterable[Key] = ()) -> None:
        """What it `needs` is renewed after it, and so outlasts it."""
        self.drop(tenant, key)
        share = self._shares.setdefault(tenant, _Share())
        share.items[key] = item, size
        self._account(share, size, +1)
        self.renew(tenant, needs)
        while self._size > self._most_bytes:
            self._drop_first(max(self._shares, key=lambda name: self._shares[name].size))
        while self._count > self._most_items:
            self._drop_first(max(self._shares, key=lambda name: len(self._shares[name].items)))

    def drop(self, tenant: str, key: Key) -> None:
        """If it is here."""
        if (share := self._shares.get(tenant)) and key in share.items:
            item, size = share.items.pop(key)
            self._account(share, size, -1)
            if not share.items:
                del self._shares[tenant]
            self._on_drop(item)

    def drop_oldest(self, is_stale: Callable[[Item], bool]) -> None:
        """Of each tenant, up to the first that is not stale."""
        for tenant in self.tenants:
            while tenant in self._shares and is_stale(next(self.items_of(tenant))):
                self._drop_first(tenant)

    def _drop_first(self, tenant: str) -> None:
        self.drop(tenant, next(iter(self._shares[tenant].items)))

    def _account(self, share: _Share[Key, Item], size: int, sign: int) -> None:
        share.size += sign * size
        self._size += sign * size
        self._count += sign
