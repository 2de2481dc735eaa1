"""One Response made of several rounds, with the items and events of MCP calls between them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from greenroom.gateway.blocks import Block, Events
from greenroom.gateway.errors import Json
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.responses.mcp_history import APPROVAL_PREFIX, CALL_PREFIX, new_round_mark
from greenroom.gateway.responses.mcp_tools import McpSource
from greenroom.gateway.responses.replies import ResponseReply
from greenroom.gateway.responses.requests import ResponseBody
from greenroom.gateway.responses.tools import ToolSet
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import ToolResult


@dataclass
class OpenCall:
    source: McpSource
    item: Json
    index: int  # in the output


class McpReply(ResponseReply):
    """An `mcp_call` stays open until its result comes, so the events of parallel ones interleave."""

    def __init__(
        self,
        body: ResponseBody,
        tools: ToolSet,
        keep: Callable[[Json], None],
        unsent: Exchange,
        to_list: Iterable[McpSource],
        max_calls: int,
    ) -> None:
        """`unsent` stands for the first round until there is one, since approved calls come before it."""
        super().__init__(body, tools, keep, unsent)
        self.open_calls: list[OpenCall] = []
        self.calls_left = max_calls
        self.needs_client = False  # for an approval, or for a call to one of its own tools
        self._to_list = to_list
        self._target: tuple[McpSource, str] | None = None  # of the open block, if that is an MCP call
        self._is_shown = False  # whether that has an `mcp_call`

    @property
    def output(self) -> list[Json]:
        return self._items

    @property
    def num_generated(self) -> int:
        return sum(exchange.completion_tokens for exchange in self._rounds)

    def begin_round(self, exchange: Exchange) -> None:
        self._exchange, self._mark, self._num_blocks = exchange, new_round_mark(), 0
        self._rounds.append(exchange)
        self._untold_scores.clear()

    def add_approved(self, source: McpSource, name: str, arguments: str, approval_id: str | None) -> Events:
        yield from self._begin()
        self.calls_left -= 1
        yield from self._add_call(source, name, approval_id)
        yield self._last_item_event("mcp_call_arguments.delta", delta=arguments)
        yield from self._end_arguments(arguments)

    def settle(self, call: OpenCall, result: ToolResult) -> Events:
        item = call.item
        if not result.is_error:
            item |= {"status": "completed", "output": result.text}
        elif result.code is None:
            content = [{"type": "text", "text": result.text}]
            item |= {"status": "failed", "error": {"type": "mcp_tool_execution_error", "content": content}}
        else:
            error = {"type": "mcp_protocol_error", "code": result.code, "message": result.text}
            item |= {"status": "failed", "error": error}
        self.open_calls.remove(call)
        yield self._event(f"mcp_call.{item['status']}", item_id=item["id"], output_index=call.index)
        yield self._event("output_item.done", output_index=call.index, item=item)

    def conclude(self, shortfall: str | None) -> Events:
        yield from self._abandon_calls()
        yield from self._conclude(shortfall)

    def _on_failure(self, error: RequestError) -> Events:
        yield from self._close(cut_off=True)
        yield from self._abandon_calls()
        yield from super()._on_failure(error)

    def _abandon_calls(self) -> Events:
        calls, self.open_calls = self.open_calls, []
        for call in calls:
            call.item["status"] = "incomplete"
            yield self._event("output_item.done", output_index=call.index, item=call.item)

    def _on_start(self) -> Events:
        yield from super()._on_start()
        for source in self._to_list:
            item: Json = {"type": "mcp_list_tools", "id": self._new_id("mcpl"), "server_label": source.label}
            item |= {"tools": [], "error": None}
            yield self._add_item(item)
            yield self._last_item_event("mcp_list_tools.in_progress")
            item |= {"tools": list(source.tools.values()), "error": source.error}
            yield self._last_item_event(f"mcp_list_tools.{'failed' if source.error else 'completed'}")
            yield self._item_done()

    def _on_open(self, block: Block) -> Events:
        self._target = self._tools.mcp_target(block.name) if block.kind == "call" else None
        if self._target is None:
            self.needs_client |= block.kind == "call"
            yield from super()._on_open(block)
            return
        source, name = self._target
        # A name that the model made up needs no approval, since it will only fail.
        self._is_shown = self.calls_left > 0 and (name in source.unasked or name not in source.tools)
        if self._is_shown:
            yield from self._add_call(source, name, None)

    def _on_piece(self, block: Block, piece: str) -> Events:
        if self._target is None:
            yield from super()._on_piece(block, piece)
        elif self._is_shown:
            yield self._last_item_event("mcp_call_arguments.delta", delta=piece)

    def _on_close(self, block: Block) -> Events:
        """A call beyond the limit is ignored. So is half of one that nobody could approve."""
        if self._target is None:
            yield from super()._on_close(block)
            return
        if self._is_shown:
            yield from self._end_arguments(block.text)
        elif self.calls_left > 0 and not block.cut_off:
            source, name = self._target
            self.needs_client = True
            item = {"type": "mcp_approval_request", "id": self._new_id(APPROVAL_PREFIX)}
            yield self._add_item(item | {"server_label": source.label, "name": name, "arguments": block.text})
            yield self._item_done()
        self.calls_left -= 1

    def _add_call(self, source: McpSource, name: str, approval_id: str | None) -> Events:
        item: Json = {
            "type": "mcp_call",
            "id": self._new_id(CALL_PREFIX),
            "status": "in_progress",
            "server_label": source.label,
            "name": name,
            "arguments": "",
            "approval_request_id": approval_id,
            "output": None,
            "error": None,
        }
        self.open_calls.append(OpenCall(source, item, len(self._items)))
        yield self._add_item(item)
        yield self._last_item_event("mcp_call.in_progress")

    def _end_arguments(self, arguments: str) -> Events:
        self._items[-1]["arguments"] = arguments
        yield self._last_item_event("mcp_call_arguments.done", arguments=arguments)
