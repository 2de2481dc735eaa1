"""Which blocks each scheduler and offloader holds, from their numbered events. It only ever advises."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from greenroom.kv.feed import HINT_BYTES
from greenroom.transport.messages import BlockEvents, EngineStatus, ListBlocks

log = logging.getLogger(__name__)


@dataclass
class Holdings:
    next_number: int = 0  # at 0, a list has been asked for
    places: dict[str, set[bytes]] = field(default_factory=lambda: defaultdict(set))


class BlockIndex:
    def __init__(self, send: Callable[[str, object], None]) -> None:
        self._send = send
        self._holders: dict[str, Holdings] = {}

    def follow(self, holder: str) -> None:
        if holder not in self._holders:
            self._holders[holder] = Holdings()
            self._send(holder, ListBlocks())

    def follows(self, engine: EngineStatus) -> bool:
        return engine.scheduler in self._holders and (
            not engine.offloader or engine.offloader in self._holders
        )

    def holds(self, holder: str | None, hint: bytes) -> bool:
        if holdings := self._holders.get(holder or ""):
            for hints in holdings.places.values():
                if hint in hints:
                    return True
        return False

    def forget(self, holder: str) -> None:
        self._holders.pop(holder, None)

    def places(self, *holders: str | None) -> dict[str, set[bytes]]:
        known = (self._holders[holder] for holder in holders if holder in self._holders)
        return {place: hints for holdings in known for place, hints in holdings.places.items()}

    def apply(self, events: BlockEvents) -> None:
        if (holdings := self._holders.get(events.holder)) is None:
            return
        if events.number == 0:
            holdings = self._holders[events.holder] = Holdings()
        if events.number == holdings.next_number:
            holdings.next_number += 1
            for change in events.changes:
                keys, place = change.keys, holdings.places[change.place]
                hints = (keys[start : start + HINT_BYTES] for start in range(0, len(keys), HINT_BYTES))
                (place.update if change.is_stored else place.difference_update)(hints)
        elif holdings.next_number:
            log.warning("Some of the cache events of %s were lost. Asking for its whole list.", events.holder)
            self.forget(events.holder)
            self.follow(events.holder)
