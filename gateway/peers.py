"""Calls between gateways. All build the same objects, and what they share lives in those of one."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple, get_type_hints, overload

import msgspec

from greenroom.gateway.questions import Questions
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import AskGateway, GatewayAnswer

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


@dataclass(frozen=True)
class _Offer:
    function: Callable[..., Any]
    arguments: Any  # the types
    result: Any


class Peers:
    def __init__(self, first: str, questions: Questions, send: Callable[[str, object], None]) -> None:
        self.name = questions.gateway
        self.first = first
        self._questions = questions
        self._send = send
        self._offers: dict[str, _Offer] = {}
        self._answering: set[asyncio.Task[None]] = set()

    def offer(self, *functions: Callable[..., Any]) -> None:
        """Only these can be called from another gateway. Their annotations say how to read the JSON."""
        for function in functions:
            *arguments, result = get_type_hints(function).values()
            self._offers[function.__qualname__] = _Offer(
                function, tuple.__class_getitem__(tuple(arguments)), result
            )

    @overload
    async def call(
        self, gateway: str, function: Callable[[*Arguments], Awaitable[Result]], *arguments: *Arguments
    ) -> Result: ...
    @overload
    async def call(
        self, gateway: str, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result: ...
    async def call(self, gateway: str, function: Callable[[*Arguments], Any], *arguments: *Arguments) -> Any:
        """Raises the function's `RequestError`, or one with status 503 if that gateway is down."""
        if gateway == self.name:
            result = function(*arguments)
            return await result if inspect.isawaitable(result) else result
        answer: GatewayAnswer | None = await self._ask(gateway, function, arguments)
        if answer is None:
            raise RequestError(
                f"This needs the gateway {gateway!r}, which is not running. Try again.", status=503
            )
        if answer.error:
            raise RequestError(*answer.error)
        return msgspec.json.decode(answer.result, type=self._offers[function.__qualname__].result)

    def keep(
        self, function: Callable[[*Arguments], None], *arguments: *Arguments
    ) -> list[asyncio.Future[Any]]:
        """Changes the first gateway's state, unless that is down. Returns what to wait for, if anything."""
        if self.first != self.name:
            return [self._ask(self.first, function, arguments)]
        function(*arguments)
        return []

    def _ask(
        self, gateway: str, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> asyncio.Future[Any]:
        try:
            encoded = msgspec.json.encode(arguments)
        except UnicodeEncodeError:
            raise RequestError("The request holds text that is not valid Unicode.") from None
        name = function.__qualname__
        return self._questions.ask(gateway, lambda number: AskGateway(self.name, number, name, encoded))

    def answer(self, ask: AskGateway) -> None:
        task = asyncio.create_task(self._answer(ask))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def _answer(self, ask: AskGateway) -> None:
        try:
            offer = self._offers[ask.function]
            arguments = msgspec.json.decode(ask.arguments, type=offer.arguments)
            result = msgspec.json.encode(await self.call(self.name, offer.function, *arguments))
            self._send(ask.sender, GatewayAnswer(ask.number, result))
        except RequestError as error:
            self._send(ask.sender, GatewayAnswer(ask.number, b"", (error.message, error.param, error.status)))
        except Exception:
            log.exception("Could not answer the gateway %r", ask.sender)
            self._send(ask.sender, GatewayAnswer(ask.number, b"", ("Another gateway failed.", None, 500)))
