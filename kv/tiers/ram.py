"""The tier in host memory."""

import logging
from collections import deque
from collections.abc import Sequence

from greenroom.kv.index import PrefixIndex
from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.tier import Block

log = logging.getLogger(__name__)


class RamTier:
    """It needs no lock: the reading thread leaves the index alone, and bytes never change."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes: int | None = capacity_bytes
        self.used_bytes: int | None = 0
        self._capacity = capacity_bytes
        self._index = PrefixIndex()
        self._data: dict[BlockKey, bytes] = {}
        self._misfits: deque[BlockKey] = deque()  # found by the reading thread, for the other to remove
        self._removed: dict[BlockKey, None] = {}

    def read(self, keys: Sequence[BlockKey], targets: Sequence[memoryview]) -> int:
        for count, (key, target) in enumerate(zip(keys, targets, strict=True)):
            data = self._data.get(key)
            if data is None:
                return count
            if len(data) != target.nbytes:
                log.warning("KV block %s in RAM is not of the size asked for: dropped", key.hex()[:16])
                self._misfits.append(key)
                return count
            target.cast("B")[:] = data
        return len(keys)

    def use(self, chain: Sequence[BlockKey], first: int) -> int:
        self._settle()
        return self._index.use(chain, first)

    def write(self, blocks: Sequence[Block]) -> list[BlockKey]:
        self._settle()
        new: dict[BlockKey, bytes] = {}
        for key, parent, data, cost in blocks:
            stranded = parent is not None and parent not in self._index
            if key not in self._index and not stranded and len(data) <= self._capacity:
                self._index.add(key, parent, len(data), cost)
                new[key] = data
        # Newcomers compete with what is held, so they displace nothing that is kept or worth more.
        while self._index.used_bytes > self._capacity and (evicted := self._index.evict()) is not None:
            if new.pop(evicted, None) is None:
                self._forget(evicted)
        for key in new:
            self._removed.pop(key, None)
        self._data.update(new)
        self.used_bytes = self._index.used_bytes
        return list(new)

    def retain(self, kept: Sequence[BlockKey], released: Sequence[BlockKey]) -> None:
        self._index.retain(kept, released)

    def take_removed(self) -> list[BlockKey]:
        self._settle()
        removed, self._removed = self._removed, {}
        return list(removed)

    def keys(self) -> list[BlockKey]:
        self._settle()
        return list(self._index)

    def _settle(self) -> None:
        while self._misfits:
            for key in self._index.remove(self._misfits.popleft()):
                self._forget(key)
            self.used_bytes = self._index.used_bytes

    def _forget(self, key: BlockKey) -> None:
        del self._data[key]
        self._removed[key] = None
