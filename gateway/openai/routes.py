"""The handlers of the /v1 routes."""

import contextlib
import time
from collections.abc import Callable

import msgspec
from aiohttp import web

from greenroom.gateway.errors import error_body, json_response
from greenroom.gateway.exchange import Exchange, Exchanges
from greenroom.gateway.openai.replies import ChatReply, CompletionReply, Json, Reply
from greenroom.gateway.openai.requests import (
    AnyBody,
    Body,
    ChatBody,
    CompletionBody,
    StreamOptions,
    parse_body,
)
from greenroom.gateway.openai.translate import chat_request, completion_request
from greenroom.spec.checkpoint import GenerationDefaults
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Generate

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_encode = msgspec.json.Encoder().encode


def _event(payload: Json) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


class OpenAiRoutes:
    def __init__(
        self, exchanges: Exchanges, model_names: tuple[str, ...], defaults: GenerationDefaults
    ) -> None:
        self.max_model_len: int | None = None
        self.num_answering = 0  # responses not yet wholly written, which a drain waits for
        self._exchanges = exchanges
        self._model_names = model_names
        self._defaults = defaults
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._complete),
            web.post("/v1/chat/completions", self._chat),
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{name:.+}", self._show_model),
        ]

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        body = parse_body(await http.read(), CompletionBody)
        return await self._answer(http, body, completion_request, CompletionReply)

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        body = parse_body(await http.read(), ChatBody)
        return await self._answer(http, body, chat_request, ChatReply)

    async def _list_models(self, http: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card(name) for name in self._model_names]})

    async def _show_model(self, http: web.Request) -> web.Response:
        return json_response(self._card(self._served_name(http.match_info["name"])))

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "greenroom"}
        return card | {"max_model_len": self.max_model_len}

    def _served_name(self, name: str | None) -> str:
        if name and name not in self._model_names:
            message = f"The `model` {name[:200]!r} does not exist. This server has {self._model_names[0]!r}."
            raise RequestError(message, "model", status=404)
        return name or self._model_names[0]

    async def _answer(
        self,
        http: web.Request,
        body: AnyBody,
        translate: Callable[[AnyBody, GenerationDefaults], Generate],
        shape: Callable[[AnyBody, Exchange, str], Reply],
    ) -> web.StreamResponse:
        model = self._served_name(body.model)
        self.num_answering += 1
        try:
            with self._exchanges.open(translate(body, self._defaults)) as exchange:
                await exchange.accepted()
                write = _write_stream if body.stream else _write_whole
                return await write(http, body, exchange, shape(body, exchange, model))
        except RequestError as error:
            raise _in_callers_words(error, body) from None
        finally:
            self.num_answering -= 1


def _in_callers_words(error: RequestError, body: Body) -> RequestError:
    """The limit on an answer's length has two names outside, and one inside."""
    if body.max_completion_tokens is None:
        return error
    param = "max_completion_tokens" if error.param == "max_tokens" else error.param
    return RequestError(error.message.replace("`max_tokens`", "`max_completion_tokens`"), param, error.status)


async def _finish(http: web.Request, response: web.StreamResponse, data: bytes = b"") -> None:
    """Returns once the system has every byte, so that a drain which waits for this loses none."""
    if http.transport:
        http.transport.set_write_buffer_limits(0)
    await response.write_eof(data)


async def _write_whole(http: web.Request, body: Body, exchange: Exchange, reply: Reply) -> web.StreamResponse:
    deltas = []
    while more := await exchange.read():
        deltas += more
    response = json_response(reply.whole(deltas))
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        await _finish(http, response)
    return response


async def _write_stream(
    http: web.Request, body: Body, exchange: Exchange, reply: Reply
) -> web.StreamResponse:
    options = body.stream_options or StreamOptions()
    render = reply.chunk_with_usage if options.continuous_usage_stats else reply.chunk
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        try:
            while deltas := await exchange.read():
                events = []
                for delta in deltas:
                    if chunk := render(delta):
                        events.append(_event(chunk))
                if events:
                    await response.write(b"".join(events))
            last = _event(reply.usage_chunk()) if options.include_usage else b""
        except RequestError as error:
            last = _event(error_body(error))
        await _finish(http, response, last + b"data: [DONE]\n\n")
    return response
