"""An answer as a sequence of blocks, each opened, grown and closed in turn.

A dialect says which events tell of each step. A whole answer takes the same steps, and drops the events.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from greenroom.gateway.errors import Json
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.service import event
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Delta, Part

Events = Iterator[Json]  # each is encoded before the next is made, so it may share objects that change later


def encode_events(events: Iterable[Json]) -> bytes:
    return b"".join(event(each, each["type"]) for each in events)


def run_events(events: Iterable[Json]) -> None:
    """Takes the steps, and drops what tells of them."""
    for _ in events:
        pass


@dataclass(slots=True)
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str  # of the tool, in a call
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """The `Reply` of a dialect that has one choice, and names each event by its `type`."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._block: Block | None = None  # the open one
        self._num_blocks = 0
        self._last: Delta | None = None
        self._has_begun = False

    def whole(self, deltas: list[Delta]) -> Json:
        for events in (*map(self.advance, deltas), self._on_end()):
            run_events(events)
        return self._answer()

    def start(self) -> bytes:
        """Nothing, since only the first delta says how much of the prompt was cached."""
        return b""

    def events(self, delta: Delta) -> bytes:
        return encode_events(self.advance(delta))

    def end(self) -> bytes:
        return encode_events(self._on_end())

    def failure(self, error: RequestError) -> bytes:
        return encode_events(self.fail(error))

    def fail(self, error: RequestError) -> Events:
        yield from self._begin()
        yield from self._on_failure(error)

    def _begin(self) -> Events:
        if not self._has_begun:
            self._has_begun = True
            yield from self._on_start()

    def advance(self, delta: Delta) -> Events:
        yield from self._begin()
        self._last = delta
        for part in delta.meaning():
            yield from self._add(part)
        if delta.finish_reason:
            if not self._num_blocks and self._exchange.completion_tokens:
                yield from self._open("text")  # clients read the first block without looking for one
            yield from self._close(cut_off=delta.finish_reason != "stop")

    def _add(self, part: Part) -> Events:
        if part.kind == "call":
            yield from self._open("call", part.text)
            return
        if part.kind != "arguments" and not (self._block and self._block.kind == part.kind):
            yield from self._open(part.kind)
        yield from self._grow(part.text)

    def _open(self, kind: Literal["reasoning", "text", "call"], name: str = "") -> Events:
        yield from self._close(cut_off=False)
        self._block = Block(self._num_blocks, kind, name)
        self._num_blocks += 1
        yield from self._on_open(self._block)

    def _grow(self, piece: str) -> Events:
        assert self._block is not None, "arguments follow their call"
        self._block.pieces.append(piece)
        yield from self._on_piece(self._block, piece)

    def _close(self, cut_off: bool) -> Events:
        if block := self._block:
            if block.kind == "call" and not block.pieces and not cut_off:
                yield from self._grow("{}")
            block.cut_off, self._block = cut_off, None
            yield from self._on_close(block)

    @abstractmethod
    def _on_start(self) -> Events: ...

    @abstractmethod
    def _on_open(self, block: Block) -> Events: ...

    @abstractmethod
    def _on_piece(self, block: Block, piece: str) -> Events: ...

    @abstractmethod
    def _on_close(self, block: Block) -> Events: ...

    @abstractmethod
    def _on_end(self) -> Events: ...

    @abstractmethod
    def _on_failure(self, error: RequestError) -> Events: ...

    @abstractmethod
    def _answer(self) -> Json:
        """The whole answer, as far as the steps so far have built it."""
