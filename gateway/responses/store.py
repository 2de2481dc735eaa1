"""Finished responses, kept in memory so that a client can read one again or go on from it.

A response holds only its own turn, and names the one before it by id. So a conversation takes memory
in proportion to its length, and whatever leaves the store is freed.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import msgspec

from greenroom.gateway.bodies import MAX_BODY_BYTES
from greenroom.gateway.errors import Json
from greenroom.gateway.openai.requests import ChatMessage
from greenroom.spec.errors import RequestError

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


@dataclass
class _Shelf:
    """One tenant's responses, least recently used first."""

    responses: OrderedDict[str, _Stored] = field(default_factory=OrderedDict)
    size: int = 0

    def find(self, id: str, param: str) -> _Stored:
        if stored := self.responses.get(id):
            return stored
        raise RequestError(f"`{param}` names no stored response: {id!r:.200}.", param, 404)

    def use(self, id: str | None) -> list[_Stored]:
        """A response and those before it. They then count as newer than it, so it is evicted first."""
        chain = []
        while id and (stored := self.responses.get(id)):
            self.responses.move_to_end(id)
            chain.append(stored)
            id = stored.previous_id
        return chain[::-1]


class ResponseStore:
    def __init__(self, max_bytes: int = MAX_STORED_BYTES, max_responses: int = MAX_STORED_RESPONSES) -> None:
        self._max_bytes = max_bytes
        self._max_responses = max_responses
        self._shelves: dict[str, _Shelf] = {}  # by tenant
        self._size = 0
        self._count = 0

    def put(self, tenant: str, response: Json, turn: list[ChatMessage]) -> None:
        stored = _Stored(msgspec.json.encode(response), msgspec.json.encode(turn), response[_PREVIOUS])
        shelf = self._shelf(tenant)
        shelf.responses[response["id"]] = stored
        shelf.use(response["id"])
        self._account(shelf, stored, +1)
        # The tenant that holds the most gives way, so none can be pushed below an equal share.
        while self._size > self._max_bytes:
            self._evict(max(self._shelves.values(), key=lambda each: each.size))
        while self._count > self._max_responses:
            self._evict(max(self._shelves.values(), key=lambda each: len(each.responses)))

    def get(self, tenant: str, id: str) -> bytes:
        return self._shelf(tenant).find(id, "response_id").response

    def delete(self, tenant: str, id: str) -> None:
        shelf = self._shelf(tenant)
        self._account(shelf, shelf.find(id, "response_id"), -1)
        del shelf.responses[id]

    def conversation(self, tenant: str, id: str) -> list[ChatMessage]:
        """Every turn up to the end of this response."""
        shelf = self._shelf(tenant)
        shelf.find(id, _PREVIOUS)
        chain = shelf.use(id)
        if lost := chain[0].previous_id:
            raise RequestError(f"`{_PREVIOUS}` follows {lost!r}, which is no longer stored.", _PREVIOUS, 404)
        if sum(len(stored.turn) for stored in chain) > MAX_BODY_BYTES:
            message = f"`{_PREVIOUS}` ends a conversation of more than {MAX_BODY_BYTES} bytes."
            raise RequestError(message, _PREVIOUS)
        turns = (msgspec.json.decode(stored.turn, type=list[ChatMessage]) for stored in chain)
        return [message for turn in turns for message in turn]

    def _shelf(self, tenant: str) -> _Shelf:
        return self._shelves.setdefault(tenant, _Shelf())

    def _evict(self, shelf: _Shelf) -> None:
        self._account(shelf, shelf.responses.popitem(last=False)[1], -1)

    def _account(self, shelf: _Shelf, stored: _Stored, sign: int) -> None:
        shelf.size += sign * stored.size
        self._size += sign * stored.size
        self._count += sign
