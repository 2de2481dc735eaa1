"""Tells the supervisor that a worker which waits for another process is not the one that hangs."""

from collections.abc import Iterator
from contextlib import contextmanager


class Patience:
    """The other process has a watchdog of its own, and every wait in here has a deadline."""

    def __init__(self) -> None:
        self._waits = 0
        self._count = 0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            self._count += 1

    def progress(self) -> int:
        self._count += self._waits
        return self._count
