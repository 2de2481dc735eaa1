"""The LoRA adapters that every rank of an engine holds."""

import logging
from collections.abc import Callable

from greenroom.transport.messages import AdaptersHeld, HoldAdapters

log = logging.getLogger(__name__)


class HeldAdapters:
    def __init__(self, name: str, ranks: list[str], router: str, send: Callable[[str, object], None]) -> None:
        self.ids = {""}  # which stands for no adapter
        self._name = name
        self._ranks = ranks
        self._router = router
        self._send = send
        self._number = 0
        self._answers: dict[str, AdaptersHeld] = {}

    def order(self, order: HoldAdapters) -> None:
        """It follows the steps so far. No later one may use an adapter that is not in `ids`."""
        self.ids &= {"", *order.folders}
        self._number, self._answers = order.number, {}
        self._send(self._ranks[0], order)

    def hear(self, held: AdaptersHeld) -> None:
        if held.number != self._number:
            return
        self._answers[held.sender] = held
        if len(answers := self._answers.values()) == len(self._ranks):
            ids = set(held.ids).intersection(*(answer.ids for answer in answers))
            errors = {id: error for answer in answers for id, error in answer.errors.items()}
            for error in errors.values():
                log.warning("Could not load an adapter. %s", error)
            self.ids = {"", *ids}
            self._send(self._router, AdaptersHeld(self._name, self._number, sorted(ids), errors))
