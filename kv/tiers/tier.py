"""A tier: a store of blocks by key, below the device's pool.

A chain is the keys of a sequence's blocks from its first on. A block is useless without its parent,
so a tier takes none whose parent it lacks, and gives up children first.

`read` is called on one thread and everything else on another, so a slow write holds up no read.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from greenroom.kv.keys import BlockKey


class TierError(Exception):
    """The tier is out of order: a full disk, a dead store. The message goes to the log, so holds no secret.

    An OSError counts as one too. The tier is left alone for a while, and then tried again.
    """


class Block(NamedTuple):
    key: BlockKey
    parent: BlockKey | None
    data: bytes
    cost: float = 1.0  # of computing it again, relative to a sequence's first block


class Tier(Protocol):
    capacity_bytes: int | None  # None where the store bounds itself
    used_bytes: int | None

    def read(self, keys: Sequence[BlockKey], targets: Sequence[memoryview]) -> int:
        """Fills the targets in order, as far as the first block that is missing, and returns how many.

        A block that is damaged, or not of its target's size, is missing: that is logged, and it is removed.
        """

    def use(self, chain: Sequence[BlockKey], first: int) -> int:
        """How many of the chain it holds. Those of them from index `first` on count as used once more."""

    def write(self, blocks: Sequence[Block]) -> list[BlockKey]:
        """Parents come before children. Returns the keys that it took and did not already hold."""

    def retain(self, kept: Sequence[BlockKey], released: Sequence[BlockKey]) -> None:
        """A kept key, held yet or not, is evicted only when nothing else can be. Its parent is kept too."""

    def take_removed(self) -> list[BlockKey]:
        """The keys that are known to have left it since the last call."""


@runtime_checkable
class RecordsModels(Protocol):
    """A tier that outlasts a server, and remembers whose blocks it was given."""

    def note_model(self, model_key: bytes, name: str) -> list[str]:
        """Returns the names that it has noted under other keys."""


@runtime_checkable
class ListsKeys(Protocol):
    """A tier that knows all that it holds, and reports all that it loses. A router can follow it."""

    def keys(self) -> list[BlockKey]: ...
