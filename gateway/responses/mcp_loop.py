"""A response that runs MCP tools: generate, call, and generate again until the model or a limit ends it."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable

from aiohttp import web
from msgspec.structs import replace

from greenroom.gateway.blocks import Events, encode_events, run_events
from greenroom.gateway.errors import Json
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.models import Model
from greenroom.gateway.openai.requests import ChatMessage, ToolCall
from greenroom.gateway.openai.translate import chat_request
from greenroom.gateway.responses.mcp_replies import McpReply, OpenCall
from greenroom.gateway.responses.mcp_tools import McpSource
from greenroom.gateway.responses.replies import OUT_OF_TOKENS
from greenroom.gateway.responses.requests import ResponseBody
from greenroom.gateway.responses.tools import ToolSet
from greenroom.gateway.responses.translate import chat_body, chat_messages
from greenroom.gateway.route import Call
from greenroom.gateway.service import STREAM_HEADERS, Service, finish, write_whole
from greenroom.gateway.sessions.history import Label
from greenroom.gateway.sessions.watch import Inquiry
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import INVALID_PARAMS, EndSession, Generate, Scope, Session, ToolResult

_KEEP_ALIVE_S = 15.0  # proxies end a stream that is silent
_SESSION_MARGIN_S = 60.0  # beyond the tools' timeout, for the next round to be admitted


class McpLoop:
    def __init__(
        self,
        service: Service,
        call: Call,
        model: Model,
        tools: ToolSet,
        conversation: list[ChatMessage],
        request: Generate,
    ) -> None:
        """`request` is what the response would be without the loop. It gives the id and the seed."""
        self._service = service
        self._call = call
        self._body: ResponseBody = call.body
        self._model = model
        self._tools = tools
        self._conversation = conversation
        self._first = request
        self._session = _session(request.session, tools.mcp_sources)
        self._models_used: set[Model] = set()
        self._num_rounds = 0
        self._stream = web.StreamResponse(headers=STREAM_HEADERS)

    async def answer(
        self,
        keep: Callable[[Json], None],
        listed: set[str],
        approved: list[ToolCall],
        inquiry: Inquiry | None,
    ) -> web.StreamResponse:
        """The conversation has an `mcp_list_tools` for each of the `listed` labels already."""
        call, body, sources = self._call, self._body, self._tools.mcp_sources
        most = min(source.server.max_calls_per_response for source in sources)
        most = most if body.max_tool_calls is None else min(most, body.max_tool_calls)
        to_list = [source for source in sources if source.error or source.label not in listed]
        unsent = Exchange(self._model, call.tenant, self._first)
        reply = McpReply(body, self._tools, keep, unsent, to_list, most)
        with contextlib.suppress(ConnectionError):
            try:
                await self._run_approved(reply, approved)
                last = reply.conclude(await self._run_rounds(reply, inquiry))
            except RequestError as error:
                # SDKs repeat a request after some HTTP errors, which would repeat its tools' effects.
                if not (call.is_under_way or self._stream.prepared):
                    raise
                call.facts["stream_status"] = error.status
                last = reply.fail(error)
            finally:
                call.facts.update(reply.token_counts(), id=self._first.request_id, rounds=self._num_rounds)
                self._end_session()
            call.is_under_way = True
            with self._service.hold_place(call, self._model):  # which bounds the answers that nobody reads
                if not body.stream:
                    run_events(last)
                    return await write_whole(call, reply.response)
                await finish(call, self._stream, encode_events(last))
        return self._stream

    async def _run_approved(self, reply: McpReply, approved: list[ToolCall]) -> None:
        """A client may have written the approval request too, so it gets no more than the model could."""
        targets = []
        for each in approved:
            target = self._tools.mcp_target(name := each.function.name)
            if target and target[0].error:
                raise target[0].unavailable()
            if target is None or target[1] not in target[0].tools or self._first.prewarm:
                raise RequestError(
                    f"`input` approves {name!r:.200}, which this request cannot call.", "input"
                )
            targets.append((*target, str(each.function.arguments), each.id))
        if len(approved) > reply.calls_left:
            message = (
                f"`input` approves {len(approved)} calls, and this response may make {reply.calls_left}."
            )
            raise RequestError(message, "input")
        if approved:
            with self._service.hold_place(self._call, self._model):
                for each_target in targets:
                    await self._tell(reply.add_approved(*each_target))
                await self._run_calls(reply)

    async def _run_rounds(self, reply: McpReply, inquiry: Inquiry | None) -> str | None:
        """Returns any shortfall. Every round but the last makes a call, which bounds them."""
        while True:
            try:
                await self._generate(reply, inquiry, may_call=True)
            except RequestError as error:
                if error.param != "tool_choice" or not self._call.is_under_way:
                    raise
                await self._generate(reply, inquiry, may_call=False)  # --no-enable-auto-tool-choice
            if reply.shortfall or not reply.open_calls:
                return reply.shortfall
            self._call.is_under_way, inquiry = True, None
            with self._service.hold_place(self._call, self._model):
                await self._run_calls(reply)
            if reply.needs_client or self._tokens_left(reply) == 0:
                return None if reply.needs_client else OUT_OF_TOKENS

    async def _generate(self, reply: McpReply, inquiry: Inquiry | None, may_call: bool) -> None:
        self._service.toolbox.check_open()
        request = self._next_request(reply, may_call)
        async with self._service.open(self._call, self._model, request, inquiry) as exchange:
            self._num_rounds += 1
            self._models_used.add(exchange.model)
            reply.begin_round(exchange)
            while deltas := await exchange.read():
                await self._tell(each for delta in deltas for each in reply.advance(delta))

    def _next_request(self, reply: McpReply, may_call: bool) -> Generate:
        body, first = self._body, self._first
        chat = chat_body(body, self._conversation + chat_messages(reply.output), self._tools)
        choice = self._tools.narrowed(chat.tool_choice, self._call.is_under_way, reply.calls_left > 0)
        chat.tool_choice, chat.seed = choice if may_call else "none", first.sampling.seed
        chat.min_tokens = max(0, body.min_tokens - reply.num_generated)
        request = replace(chat_request(chat, self._model.defaults), session=self._session)
        if self._num_rounds:
            request = replace(request, request_id=f"{first.request_id}.{self._num_rounds + 1}", outline=None)
        else:
            request = replace(request, request_id=first.request_id, outline=first.outline)
        if self._call.is_under_way and body.max_output_tokens:
            # Results have taken some of the room that the client counted on, which must not be an error.
            request = replace(request, max_tokens=None, default_max_tokens=self._tokens_left(reply))
        return request

    def _tokens_left(self, reply: McpReply) -> int | None:
        most = self._body.max_output_tokens
        return None if most is None else max(0, most - reply.num_generated)

    async def _run_calls(self, reply: McpReply) -> None:
        self._call.is_under_way = True
        running = {asyncio.create_task(self._run_call(call)): call for call in reply.open_calls}
        try:
            while running:
                done, _ = await asyncio.wait(
                    running, timeout=_KEEP_ALIVE_S, return_when=asyncio.FIRST_COMPLETED
                )
                for task in [task for task in running if task in done]:
                    await self._tell(reply.settle(running.pop(task), task.result()))
                if not done and self._body.stream:
                    await self._stream.write(b": waiting for tools\n\n")
        finally:
            for task in running:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would log it

    async def _run_call(self, call: OpenCall) -> ToolResult:
        source, name = call.source, call.item["name"]
        if name not in source.tools:
            return ToolResult(0, "There is no such tool.", True, INVALID_PARAMS)
        return await self._service.toolbox.call(
            self._call.tenant.name, source.name, name, call.item["arguments"]
        )

    async def _tell(self, events: Events) -> None:
        if not self._body.stream:
            run_events(events)
        elif data := encode_events(events):
            if not self._stream.prepared:
                await self._stream.prepare(self._call.http)
            await self._stream.write(data)

    def _end_session(self) -> None:
        """One that we made up would otherwise take the quota of the tenant's real ones."""
        if self._first.session is None:
            tenant, key = self._call.tenant.name, self._session.key
            for model in self._models_used:
                model.send(EndSession(Scope(tenant, self._first.scope.salt), key))
            label: Label = ("key", key)
            self._service.peers.keep(self._service.history.forget, tenant, label)


def _session(given: Session | None, sources: list[McpSource]) -> Session:
    """It keeps each round's blocks from eviction for as long as a tool may run."""
    least_s = max(source.server.timeout_s for source in sources) + _SESSION_MARGIN_S
    if given is None:
        return Session(f"mcp:{secrets.token_hex(16)}", least_s)
    return given if given.ttl_s is None else Session(given.key, max(given.ttl_s, least_s))
