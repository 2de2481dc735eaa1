"""Tells the router which blocks a scheduler or an offloader holds: all of them once, then each change."""

from collections.abc import Callable, Iterable, Mapping

from greenroom.kv.keys import BlockKey
from greenroom.transport.messages import BlockChange, BlockEvents

# A collision costs only a worse placement, since an engine finds its blocks by their whole keys.
HINT_BYTES = 8
_MOST_BYTES = HINT_BYTES << 16  # of one change, and about that of one message


def hints(keys: Iterable[BlockKey]) -> bytes:
    return b"".join(key[:HINT_BYTES] for key in keys)


class BlockFeed:
    """Silent until the router asks, which it does only when it has engines to choose between."""

    def __init__(self, holder: str, tell_router: Callable[[object], None]) -> None:
        self.is_on = False
        self._holder = holder
        self._tell_router = tell_router
        self._number = 0
        self._changes: list[tuple[str, bool, bytearray]] = []

    def start(self, held: Mapping[str, Iterable[BlockKey]]) -> None:
        """Answers `ListBlocks`, with the keys in each place."""
        self.stop()
        self.is_on = True
        self._send([])
        for place, keys in held.items():
            self.stored(place, keys)
        self.flush()

    def stop(self) -> None:
        self.is_on, self._number, self._changes = False, 0, []

    def stored(self, place: str, keys: Iterable[BlockKey]) -> None:
        self._note(place, True, keys)

    def removed(self, place: str, keys: Iterable[BlockKey]) -> None:
        self._note(place, False, keys)

    def flush(self) -> None:
        changes, self._changes = self._changes, []
        batch: list[BlockChange] = []
        size = 0
        for place, is_stored, keys in changes:
            for first in range(0, len(keys), _MOST_BYTES):
                batch.append(BlockChange(place, is_stored, bytes(keys[first : first + _MOST_BYTES])))
                if (size := size + len(batch[-1].keys)) >= _MOST_BYTES:
                    self._send(batch)
                    batch, size = [], 0
        if batch:
            self._send(batch)

    def _note(self, place: str, is_stored: bool, keys: Iterable[BlockKey]) -> None:
        if self.is_on:
            if not self._changes or self._changes[-1][:2] != (place, is_stored):
                self._changes.append((place, is_stored, bytearray()))
            self._changes[-1][2].extend(hints(keys))

    def _send(self, changes: list[BlockChange]) -> None:
        self._tell_router(BlockEvents(self._holder, self._number, changes))
        self._number += 1
