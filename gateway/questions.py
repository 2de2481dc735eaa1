"""Questions from the gateway's handlers to other actors, each of which repeats the number in its answer."""

import asyncio
import itertools
import secrets
from collections.abc import Callable
from typing import Any, Protocol


class Answer(Protocol):
    @property
    def number(self) -> int: ...


class Questions:
    def __init__(self, gateway: str, send: Callable[[str, object], None]) -> None:
        self.gateway = gateway  # to which answers are to come
        self._send = send
        self._up: set[str] = set()
        # A late answer to the gateway before this one, perhaps for another tenant, must match no question.
        self._numbers = itertools.count(secrets.randbits(62))
        self._open: dict[int, tuple[str, asyncio.Future[Any]]] = {}  # with the actor asked

    def ask(self, actor: str, question: Callable[[int], object]) -> "asyncio.Future[Any]":
        """Sends `question(number)` at once. The answer is None if the actor is down, or goes down."""
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        if actor in self._up:
            self._send(actor, question(number := next(self._numbers)))
            self._open[number] = actor, answer
            answer.add_done_callback(lambda _: self._open.pop(number))
        else:
            answer.set_result(None)
        return answer

    def deliver(self, message: Answer) -> None:
        if (question := self._open.get(message.number)) and not question[1].done():
            question[1].set_result(message)

    def peer_up(self, name: str) -> None:
        self._up.add(name)

    def peer_down(self, name: str) -> None:
        self._up.discard(name)
        for actor, answer in self._open.values():
            if actor == name and not answer.done():
                answer.set_result(None)
