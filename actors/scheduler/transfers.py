"""What fetching and saving share: the way to the worker and the offloader, and staging slots to lend them."""

import itertools
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class TierLink:
    scheduler: str
    tell_worker: Callable[[object], None]
    tell_offloader: Callable[[object], None]
    post: Callable[[object, float], None]
    is_up: bool = False
    tally: Counter[str] = field(default_factory=Counter)  # fields of the next EngineStats
    # An offloader outlives a scheduler, so its late answers must match nothing of the next one's.
    next_number: Callable[[], int] = field(
        default_factory=lambda: itertools.count(secrets.randbits(62)).__next__
    )


class Slots:
    def __init__(self, slots: range) -> None:
        self._free = list(slots)

    @property
    def num_free(self) -> int:
        return len(self._free)

    def take(self, most: int) -> list[int]:
        """The latest given back, which may still be in the processor's cache."""
        return [self._free.pop() for _ in range(min(most, len(self._free)))]

    def give_back(self, slots: list[int]) -> None:
        self._free += slots
