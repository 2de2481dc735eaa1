"""Finished responses, kept in memory so that a client can read one again or go on from it.

A response holds only its own turn, and names the one before it by id. So a conversation takes memory
in proportion to its length, and whatever leaves the store is freed.
"""

from dataclasses import dataclass

import msgspec

from greenroom.gateway.bodies import MAX_BODY_BYTES
from greenroom.gateway.errors import Json
from greenroom.gateway.openai.requests import ChatMessage
from greenroom.spec.errors import RequestError
from greenroom.spec.shelf import Shelf

MAX_STORED_BYTES = 256 << 20
MAX_STORED_RESPONSES = 1 << 16
_PREVIOUS = "previous_response_id"


@dataclass(frozen=True, slots=True)
class _Stored:
    """Encoded, so that its size is known."""

    response: bytes
    turn: bytes  # the input and the output, as chat messages
    previous_id: str | None

    @property
    def size(self) -> int:
        return len(self.response) + len(self.turn)


class ResponseStore:
    """The least recently used go first, and a response before those that it follows."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES, max_responses: int = MAX_STORED_RESPONSES) -> None:
        self._shelf: Shelf[str, _Stored] = Shelf(most_bytes=max_bytes, most_items=max_responses)

    def put(self, tenant: str, response: Json, turn: list[ChatMessage]) -> None:
        stored = _Stored(msgspec.json.encode(response), msgspec.json.encode(turn), response[_PREVIOUS])
        earlier = self._lineage(tenant, stored.previous_id)
        self._shelf.put(tenant, response["id"], stored, stored.size, needs=earlier)

    def get(self, tenant: str, id: str) -> bytes:
        return self._find(tenant, id, "response_id").response

    def delete(self, tenant: str, id: str) -> None:
        self._find(tenant, id, "response_id")
        self._shelf.drop(tenant, id)

    def conversation(self, tenant: str, id: str) -> list[ChatMessage]:
        """Every turn up to the end of this response."""
        self._find(tenant, id, _PREVIOUS)
        self._shelf.renew(tenant, lineage := self._lineage(tenant, id))
        chain = list(reversed(lineage.values()))
        if lost := chain[0].previous_id:
            raise RequestError(f"`{_PREVIOUS}` follows {lost!r}, which is no longer stored.", _PREVIOUS, 404)
        if sum(len(stored.turn) for stored in chain) > MAX_BODY_BYTES:
            message = f"`{_PREVIOUS}` ends a conversation of more than {MAX_BODY_BYTES} bytes."
            raise RequestError(message, _PREVIOUS)
        turns = (msgspec.json.decode(stored.turn, type=list[ChatMessage]) for stored in chain)
        return [message for turn in turns for message in turn]

    def _find(self, tenant: str, id: str, param: str) -> _Stored:
        if stored := self._shelf.get(tenant, id):
            return stored
        raise RequestError(f"`{param}` names no stored response: {id!r:.200}.", param, 404)

    def _lineage(self, tenant: str, id: str | None) -> dict[str, _Stored]:
        """By id: a response, and then those before it, as far back as they are stored."""
        found = {}
        while id and (stored := self._shelf.get(tenant, id)):
            found[id] = stored
            id = stored.previous_id
        return found
