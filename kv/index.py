"""The index of a bounded tier: which blocks it holds, and which to give up next.

A block's worth is `time of last use + patience * ln(uses * cost)`. If the odds that a block is wanted again
grow with its uses and fade exponentially with its age, that is the order of the work it is expected to save.
Time is counted in blocks added. Patience, the fading's time constant, is the mean age of a block at a hit,
so it follows the traffic and the tier's size with nothing to tune.
"""

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from greenroom.kv.keys import BlockKey

_GHOSTS_PER_BLOCK = 8  # evicted keys whose uses are remembered, for each block held
_HITS_PER_BLOCK = 4  # patience is a moving mean over this many hits for each block held

_Rank = tuple[bool, float, int, BlockKey]  # kept, worth, serial, key


@dataclass(slots=True)
class _Node:
    parent: BlockKey | None
    size: int
    cost: float
    uses: int
    used_at: int = 0
    worth: float = 0.0
    serial: int = 0  # of its last use, to break ties
    children: dict[BlockKey, None] = field(default_factory=dict)  # a set's order varies with the hash seed
    rank: _Rank | None = None  # its one live entry in the heap, while it is childless


class PrefixIndex:
    """It holds no block without its parent. It has no clock or chance: the same calls give the same state."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self._nodes: dict[BlockKey, _Node] = {}
        self._heap: list[_Rank] = []
        self._kept: set[BlockKey] = set()
        self._ghosts: OrderedDict[BlockKey, int] = OrderedDict()
        self._now = 0
        self._serial = 0
        self._hits = 0
        self._patience = 0.0

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, key: object) -> bool:
        return key in self._nodes

    def __iter__(self) -> Iterator[BlockKey]:
        return iter(self._nodes)

    def entries(self) -> Iterator[tuple[BlockKey, BlockKey | None, int, float, int]]:
        """Each block's key, parent, size, cost and uses, parents first. Adding them makes a like index."""
        # The least worth first, since a new index knows only the order in which blocks were added.
        unlisted = dict(self._nodes)
        for tip, _ in sorted(unlisted.items(), key=lambda item: (item[1].worth, item[1].serial)):
            line = []
            key: BlockKey | None = tip
            while key is not None and (node := unlisted.pop(key, None)):
                line.append((key, node.parent, node.size, node.cost, node.uses))
                key = node.parent
            yield from reversed(line)

    def use(self, chain: Sequence[BlockKey], first: int = 0) -> int:
        """How many of the chain it holds. Those of them from index `first` on count as used once more."""
        for position, key in enumerate(chain):
            node = self._nodes.get(key)
            if node is None:
                return position
            if position >= first:
                self._hits += 1
                window = min(self._hits, _HITS_PER_BLOCK * len(self._nodes))
                self._patience += (self._now - node.used_at - self._patience) / window
                node.uses += 1
                self._touch(key, node)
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
        node = self._nodes[key] = _Node(parent, size, cost, uses + self._ghosts.pop(key, 0))
        self.used_bytes += size
        self._now += 1
        self._touch(key, node)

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
        key = rank[-1]
        self._ghosts[key] = self._nodes[key].uses
        self._drop(key)
        while len(self._ghosts) > _GHOSTS_PER_BLOCK * max(len(self._nodes), 1):
            self._ghosts.popitem(last=False)
        return key

    def retain(self, kept: Sequence[BlockKey], released: Sequence[BlockKey]) -> None:
        """As a tier's."""
        self._kept.difference_update(released)
        self._kept.update(kept)
        for key in (*released, *kept):
            if node := self._nodes.get(key):
                self._rank(key, node)

    def _touch(self, key: BlockKey, node: _Node) -> None:
        # A tip shields its whole chain, so what counts is the chain's mean cost, which began at 1.
        weight = max(1.0, node.uses * (1 + node.cost) / 2)
        self._serial += 1
        node.used_at, node.serial = self._now, self._serial
        # Patience may have shrunk since the last use, and a use must never hasten an eviction.
        node.worth = max(node.worth, self._now + self._patience * math.log(weight))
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
        node.rank = (key in self._kept, node.worth, node.serial, key)
        heapq.heappush(self._heap, node.rank)
        # Dead entries are left in place until they are the majority.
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
