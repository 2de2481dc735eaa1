"""What a dialect can do: find a model, send it the internal request, and write the reply."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Protocol

import msgspec
from aiohttp import web
from msgspec.structs import replace

from greenroom.gateway.errors import Json
from greenroom.gateway.exchange import Exchange, Exchanges
from greenroom.gateway.models import Model, find_model
from greenroom.gateway.peers import Peers
from greenroom.gateway.responses.store import ResponseStore
from greenroom.gateway.responses.toolbox_link import ToolboxLink
from greenroom.gateway.route import Call, json_response
from greenroom.gateway.sessions.history import PromptHistory
from greenroom.gateway.sessions.watch import Inquiry, Watch
from greenroom.gateway.wishes import wishes_of
from greenroom.spec.checkpoint import Task
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Delta, Generate, Scope

STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_encode = msgspec.json.Encoder().encode


def event(payload: Json, name: str | None = None) -> bytes:
    """One server-sent event."""
    data = b"data: %b\n\n" % _encode(payload)
    return b"event: %b\n%b" % (name.encode(), data) if name else data


class Reply(Protocol):
    """A dialect's form of one answer: either `whole`, or `start`, `events` and then `end` or `failure`."""

    def whole(self, deltas: list[Delta]) -> Json: ...
    def start(self) -> bytes: ...
    def events(self, delta: Delta) -> bytes: ...
    def end(self) -> bytes: ...
    def failure(self, error: RequestError) -> bytes: ...


class Service:
    """`history` and `responses` are those of the first gateway, so they are used through `peers`."""

    def __init__(self, models: list[Model], exchanges: Exchanges, peers: Peers, toolbox: ToolboxLink) -> None:
        self.models = models
        self.peers = peers
        self.toolbox = toolbox
        self.history = history = PromptHistory()
        self.responses = store = ResponseStore()
        peers.offer(history.find, history.put, history.forget)
        peers.offer(store.put, store.get, store.delete, store.conversation)
        self._exchanges = exchanges

    def model(self, name: str | None, *tasks: Task) -> Model:
        return find_model(self.models, name, tasks)

    async def collect(
        self, call: Call, model: Model, request: Generate, inquiry: Inquiry | None = None
    ) -> tuple[Exchange, list[Delta]]:
        """Runs a request to its end. It stays in the quotas until written, which bounds unread answers."""
        watch = await self._watch(call, request, inquiry)
        exchange = call.held.enter_context(self._open(call, model, request, watch))
        await exchange.accepted()
        deltas = []
        while more := await exchange.read():
            deltas += more
        return exchange, deltas

    async def answer(
        self,
        call: Call,
        model: Model,
        request: Generate,
        shape: Callable[[Exchange], Reply],
        stream: bool,
        inquiry: Inquiry | None = None,
    ) -> web.StreamResponse:
        if not stream:
            exchange, deltas = await self.collect(call, model, request, inquiry)
            return await write_whole(call, shape(exchange).whole(deltas))
        async with self.open(call, model, request, inquiry) as exchange:
            return await _write_stream(call, exchange, shape(exchange))

    @contextlib.asynccontextmanager
    async def open(
        self, call: Call, model: Model, request: Generate, inquiry: Inquiry | None = None
    ) -> AsyncIterator[Exchange]:
        """An accepted request, whose deltas the caller reads."""
        with self._open(call, model, request, await self._watch(call, request, inquiry)) as exchange:
            await exchange.accepted()
            yield exchange

    def hold_place(self, call: Call, model: Model) -> contextlib.AbstractContextManager[None]:
        return self._exchanges.hold_place(model, call.tenant, call.is_under_way)

    async def _watch(self, call: Call, request: Generate, inquiry: Inquiry | None) -> Watch | None:
        if not (request.outline or inquiry):
            return None
        watch = Watch(self.history, self.peers, call, request, inquiry)
        await watch.find_earlier()
        return watch

    @contextlib.contextmanager
    def _open(self, call: Call, model: Model, request: Generate, watch: Watch | None) -> Iterator[Exchange]:
        """The tenant is set here and nowhere else, so no dialect can leave it out."""
        tenant = call.tenant
        if tenant.min_priority is not None and request.priority < tenant.min_priority:
            if request.priority:
                raise RequestError(
                    f"This key's `priority` must be at least {tenant.min_priority}.", "priority"
                )
            request = replace(request, priority=tenant.min_priority)
        scope = Scope(tenant.name, request.scope.salt, model.adapter)
        wishes = wishes_of(call, request) if model.is_virtual else None
        request = replace(request, scope=scope, trace=call.trace, wishes=wishes)
        call.facts |= {"model": model.names[0], "id": request.request_id}
        with self._exchanges.open(model, tenant, request, call.is_under_way) as exchange:
            exchange.on_prompt_computed = watch.prompt_computed if watch else None
            try:
                yield exchange
            finally:
                for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                    call.facts[name] = getattr(exchange, name)


async def write_whole(call: Call, body: Json) -> web.StreamResponse:
    response = json_response(body)
    with contextlib.suppress(ConnectionError):
        await response.prepare(call.http)
        await finish(call, response)
    return response


async def _write_stream(call: Call, exchange: Exchange, reply: Reply) -> web.StreamResponse:
    response = web.StreamResponse(headers=STREAM_HEADERS)
    with contextlib.suppress(ConnectionError):
        await response.prepare(call.http)
        try:
            if opening := reply.start():
                await response.write(opening)
            while deltas := await exchange.read():
                if data := b"".join(map(reply.events, deltas)):
                    await response.write(data)
            last = reply.end()
        except RequestError as error:
            call.facts["stream_status"] = error.status
            last = reply.failure(error)
        await finish(call, response, last)
    return response


async def finish(call: Call, response: web.StreamResponse, data: bytes = b"") -> None:
    """Returns once the system has every byte, so that a drain which waits for this loses none."""
    if call.unstored:
        await asyncio.wait(call.unstored)
    if call.http.transport:
        call.http.transport.set_write_buffer_limits(0)
    await response.write_eof(data)
