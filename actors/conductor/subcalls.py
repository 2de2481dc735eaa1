"""Calls to served models. They go through a gateway, so that its quotas, metrics and records see them."""

import asyncio
from collections.abc import Awaitable, Callable

from greenroom.spec.errors import RequestError
from greenroom.transport.messages import ControlRequest, Failed, Progress, Subcall

Listener = Callable[[Progress], Awaitable[None]]  # while it waits, the call is held back
_MOST_UNREAD = 32  # messages


class _Open:
    def __init__(self, gateway: str) -> None:
        self.gateway = gateway
        self.unread: asyncio.Queue[Progress | Failed] = asyncio.Queue()
        self.is_held = False


class Subcalls:
    def __init__(self, send: Callable[[str, object], None]) -> None:
        self._send = send
        self._open: dict[str, _Open] = {}

    async def run(self, gateway: str, call: Subcall, listener: Listener) -> None:
        """Returns at the call's end. Cancelling this aborts it."""
        id, has_ended = call.request.request_id, False
        state = self._open[id] = _Open(gateway)
        self._send(gateway, call)
        try:
            while not has_ended:
                if state.is_held and state.unread.empty():
                    state.is_held = False
                    self._send(gateway, ControlRequest(id, "resume"))
                message = await state.unread.get()
                has_ended = isinstance(message, Failed) or message.is_last
                if isinstance(message, Failed):
                    raise RequestError(message.message, message.param, message.status)
                await listener(message)
        finally:
            del self._open[id]
            if not has_ended:
                self._send(gateway, ControlRequest(id, "abort"))

    def deliver(self, message: Progress | Failed) -> None:
        if state := self._open.get(message.request_id):
            state.unread.put_nowait(message)
            if state.unread.qsize() > _MOST_UNREAD and not state.is_held:
                state.is_held = True
                self._send(state.gateway, ControlRequest(message.request_id, "hold"))

    def lose(self, gateway: str) -> None:
        for id, state in self._open.items():
            if state.gateway == gateway:
                state.unread.put_nowait(Failed(id, 503, "The gateway has gone."))
