"""The tokenizers that a router answers: one for each gateway."""

from collections.abc import Callable

from greenroom.transport.messages import Availability, Submit


class Fronts:
    """Only the first hears the engines' figures, so that metrics count those once."""

    def __init__(self, first: str, send: Callable[[str, object], None]) -> None:
        self.first = first
        self.availability = Availability(None)
        self._send = send
        self._others: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name == self.first or name in self._others

    def sender(self, submit: Submit) -> str:
        return submit.tokenizer or self.first

    def attach(self, name: str) -> None:
        if name != self.first:
            self._others.add(name)
        self._send(name, self.availability)

    def detach(self, name: str) -> None:
        self._others.discard(name)

    def announce(self, availability: Availability) -> None:
        if availability != self.availability:
            self.availability = availability
            for name in (self.first, *self._others):
                self._send(name, availability)
