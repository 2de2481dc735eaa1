"""What every move of blocks needs: the way to the worker and to the other side, and staging slots."""

import itertools
import secrets
from collections.abc import Callable, Container
from dataclasses import dataclass


def numbers() -> Callable[[], int]:
    """Peers outlive a scheduler, so their late answers must match nothing of the next one's."""
    return itertools.count(secrets.randbits(62)).__next__


@dataclass
class TierLink:
    scheduler: str
    tell_worker: Callable[[object], None]
    tell_offloader: Callable[[object], None]
    post: Callable[[object, float], None]
    tally: dict[str, int]
    next_number: Callable[[], int]
    is_up: bool = False


@dataclass
class LoanLink:
    scheduler: str
    tell_worker: Callable[[object], None]
    send: Callable[[str, object], None]
    post: Callable[[object, float], None]
    tally: dict[str, int]
    next_number: Callable[[], int]
    peers: Container[str]  # those that are up


def halves(slots: range) -> tuple[range, range]:
    return slots[: len(slots) // 2], slots[len(slots) // 2 :]


class Slots:
    def __init__(self, slots: range) -> None:
        self._free = list(slots)
        self._total = len(slots)

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_taken(self) -> int:
        return self._total - len(self._free)

    def take(self, most: int) -> list[int]:
        """The latest given back, which may still be in the processor's cache."""
        return [self._free.pop() for _ in range(min(most, len(self._free)))]

    def give_back(self, slots: list[int]) -> None:
        self._free += slots
