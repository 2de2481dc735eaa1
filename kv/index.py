"""The index of a bounded tier: which blocks it holds, and which to give up next."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from greenroom.kv.keys import BlockKey

_Rank = tuple[bool, float, int, BlockKey]  # kept, worth, a serial number that breaks ties, key


@dataclass(slots=True)
class _Node:
    parent: BlockKey | None
    size: int
    cost: float
    uses: int
    worth: float
    children: dict[BlockKey, None] = field(default_factory=dict)  # a set's order varies with the hash seed
    rank: _Rank | None = None  # its one live entry in the heap, while it is childless


class PrefixIndex:
    """It holds no block without its parent. It has no clock and no chance: the same calls give the same state."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self._nodes: dict[BlockKey, _Node] = {}
        self._heap: list[_Rank] = []
        self._kept: set[BlockKey] = set()
        self._serial = 0
        self._floor = 0.0

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, key: object) -> bool:
        return key in self._nodes

    def entries(self) -> Iterator[tuple[BlockKey, BlockKey | None, int, float, int]]:
        """Each block's key, parent, size, cost and uses, parents first. `add` in this order makes a like index."""
        for key, node in self._nodes.items():
            yield key, node.parent, node.size, node.cost, node.uses

    def use(self, chain: Sequence[BlockKey], first: int = 0) -> int:
        """How many of the chain it holds. Those of them from index `first` on count as used once more."""
        for position, key in enumerate(chain):
            node = self._nodes.get(key)
            if node is None:
                return position
            if position >= first:
                node.uses += 1
                node.worth = self._floor + node.cost * node.uses
                self._rank(key, node)
        return len(chain)

    def add(
        self, key: BlockKey, parent: BlockKey | None, size: int, cost: float = 1.0, uses: int = 1
    ) -> None:
        """The key must be new and the parent held."""
        if key in self._nodes:
            raise ValueError("the block is already held")
        if parent is not None:
            above = self._nodes[parent]
            above.children[key] = None
            above.rank = None
        node = self._nodes[key] = _Node(parent, size, cost, uses, self._floor + cost * uses)
        self.used_bytes += size
        self._rank(key, node)

    def remove(self, key: BlockKey) -> list[BlockKey]:
        """It and all that descend from it, children first. Nothing if it is not held."""
        family = [key] if key in self._nodes else []
        for member in family:
            family.extend(self._nodes[member].children)
        family.reverse()
        for member in family:
            self._drop(member)
        return family

    def evict(self, spared: BlockKey | None = None) -> BlockKey | None:
        """Removes the childless block that is worth least, but never `spared`. None if there is no other."""
        rank = self._pop()
        if rank is not None and rank[-1] == spared:
            passed, rank = rank, self._pop()
            heapq.heappush(self._heap, passed)
        if rank is None:
            return None
        self._floor = max(self._floor, rank[1])
        self._drop(rank[-1])
        return rank[-1]

    def retain(self, kept: Sequence[BlockKey], released: Sequence[BlockKey]) -> None:
        """As a tier's."""
        self._kept.difference_update(released)
        self._kept.update(kept)
        for key in (*released, *kept):
            if node := self._nodes.get(key):
                self._rank(key, node)

    def _is_live(self, rank: _Rank) -> bool:
        node = self._nodes.get(rank[-1])
        return node is not None and node.rank is rank

    def _pop(self) -> _Rank | None:
        while self._heap:
            if self._is_live(rank := heapq.heappop(self._heap)):
                return rank
        return None

    def _rank(self, key: BlockKey, node: _Node) -> None:
        if node.children:
            return
        self._serial += 1
        node.rank = (key in self._kept, node.worth, self._serial, key)
        heapq.heappush(self._heap, node.rank)
        if len(self._heap) > 2 * len(self._nodes) + 16:
            self._heap = [rank for rank in self._heap if self._is_live(rank)]
            heapq.heapify(self._heap)

    def _drop(self, key: BlockKey) -> None:
        node = self._nodes.pop(key)
        self.used_bytes -= node.size
        if node.parent is not None:
            above = self._nodes[node.parent]
            del above.children[key]
            self._rank(node.parent, above)
