"""The pool of KV blocks, and the index from keys to the blocks that hold them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from greenroom.kv.keys import BlockKey

# Tails that sequences have moved past may yet serve one that branches off there, but they are many.
_SPARE_SHARE = 0.25


class BlockPool:
    """A block is in use, cached (unused but findable by its key), empty, or never yet touched."""

    def __init__(self, num_blocks: int, on_evict: Callable[[BlockKey], None] | None = None) -> None:
        self.num_blocks = num_blocks
        self._on_evict = on_evict
        self._users: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._retained: OrderedDict[int, None] = OrderedDict()  # the same, for those with a kept key
        self._spare: OrderedDict[int, None] = OrderedDict()  # the same, for those unlikely to be wanted
        self._kept: set[BlockKey] = set()
        self._empty: list[int] = []
        self._num_touched = 0
        self._block_of: dict[BlockKey, int] = {}
        self._key_of: dict[int, BlockKey] = {}

    @property
    def num_used(self) -> int:
        return len(self._users)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._users)

    @property
    def keys(self) -> Iterable[BlockKey]:
        return self._block_of.keys()

    def __contains__(self, key: object) -> bool:
        return key in self._block_of

    def find(self, keys: Iterable[BlockKey]) -> list[int]:
        """The blocks of the longest run of known keys."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def count_free(self, blocks: Iterable[int]) -> int:
        return sum(block not in self._users for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._retained.pop(block, None)
            self._spare.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def allocate(self) -> int:
        """Prefers memory that is already resident, and evicts only when there is nothing else."""
        if self._empty:
            block = self._empty.pop()
        elif self._num_touched < self.num_blocks:
            block = self._num_touched
            self._num_touched += 1
        else:
            has_excess = len(self._spare) > _SPARE_SHARE * self.num_blocks
            unused = self._spare if has_excess else self._cached or self._spare or self._retained
            block, _ = unused.popitem(last=False)
            self._evict(block)
        self._users[block] = 1
        return block

    def forget_unused(self) -> None:
        for unused in (self._cached, self._spare, self._retained):
            for block in unused:
                self._evict(block)
            self._empty += unused
            unused.clear()

    def _evict(self, block: int) -> None:
        del self._block_of[key := self._key_of.pop(block)]
        if self._on_evict:
            self._on_evict(key)

    def publish(self, block: int, key: BlockKey) -> None:
        """Makes a full block findable, unless another already holds the same content."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def release(self, blocks: Sequence[int], is_spare: bool = False) -> None:
        # Last first, so that a child, useless without its parent, is evicted before it.
        unused = self._spare if is_spare else self._cached
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._key_of:
                    (self._retained if self._key_of[block] in self._kept else unused)[block] = None
                else:
                    self._empty.append(block)

    def retain(self, kept: Sequence[BlockKey], released: Sequence[BlockKey]) -> None:
        """A kept key's block is evicted last. Parents come first in `kept`, and last in `released`."""
        self._kept.update(kept)
        self._kept.difference_update(released)
        moves = [(kept[::-1], unused, self._retained) for unused in (self._cached, self._spare)]
        for keys, source, target in (*moves, (released, self._retained, self._cached)):
            for key in keys:
                if (block := self._block_of.get(key, -1)) in source:
                    target[block] = source.pop(block)
