"""The time by which the actors decide. The simulator puts its own in the machine's place."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_simulated: Callable[[], float] | None = None


def now() -> float:
    return _simulated() if _simulated else time.monotonic()


@contextmanager
def simulated(source: Callable[[], float]) -> Iterator[None]:
    global _simulated
    before, _simulated = _simulated, source
    try:
        yield
    finally:
        _simulated = before
