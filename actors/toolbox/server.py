"""One allowed MCP server: its tools as far as the operator lists them, and calls within the limits."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from typing import Any

import msgspec
from mcp import types
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from greenroom.actors.toolbox.connection import LOST, Connection, UnreachableError
from greenroom.actors.toolbox.transports import Transport
from greenroom.spec.mcp_servers import McpServer
from greenroom.transport.messages.tools import (
    CONNECTION_CLOSED,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    TIMED_OUT,
    CallTool,
    ListedTool,
    ListTools,
    ToolList,
    ToolResult,
)

log = logging.getLogger(__name__)

_MOST_PAGES = 100
_MAX_LIST_BYTES = 1 << 20
_CUT = "\n[cut off]"


class AllowedServer:
    def __init__(self, name: str, spec: McpServer) -> None:
        self._name = name
        self._spec = spec
        self._transport = transport = Transport(name, spec)
        self._connections: dict[str, Connection] = defaultdict(lambda: Connection(transport))
        self._slots = asyncio.Semaphore(spec.max_concurrent_calls)
        # A tenant queues for the slots with no more calls than could run, so a flood delays others little.
        self._places: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(spec.max_concurrent_calls)
        )
        self._missing: list[str] = []

    async def list_tools(self, ask: ListTools) -> ToolList:
        """In the allow-list's order, so that the prompt stays cached whatever order the server takes."""
        if not self._spec.admits(ask.tenant):
            return ToolList(ask.number, [], "This tenant may not use the MCP server.")
        try:
            try:
                found = await self._list(ask.tenant)
            except LOST:  # perhaps long ago, and only now noticed
                found = await self._list(ask.tenant)
            tools = [self._described(found[name]) for name in self._spec.tools if name in found]
            size = len(msgspec.msgpack.encode(tools))
        except Exception as error:
            return ToolList(ask.number, [], self._failure(error, self._spec.connect_timeout_s)[1])
        missing = [name for name in self._spec.tools if name not in found]
        if missing and missing != self._missing:
            log.warning("MCP server %s lacks the allowed tools %s", self._name, ", ".join(missing))
        self._missing = missing
        if size > _MAX_LIST_BYTES:
            return ToolList(ask.number, [], f"The tools' definitions take more than {_MAX_LIST_BYTES} bytes.")
        return ToolList(ask.number, tools)

    async def call(self, ask: CallTool) -> ToolResult:
        """The gateway has checked the allow-list, but its node may have another topology than this one."""
        if ask.tool not in self._spec.tools or not self._spec.admits(ask.tenant):
            return ToolResult(ask.number, "This tool is not allowed.", True, INVALID_PARAMS)
        try:
            arguments = msgspec.json.decode(ask.arguments, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            return ToolResult(ask.number, "The arguments are not a JSON object.", True, INVALID_PARAMS)
        try:
            async with asyncio.timeout(self._spec.timeout_s), self._places[ask.tenant], self._slots:
                result = await self._call(ask, arguments)
            return ToolResult(ask.number, self._fit(_text(result)), result.is_error)
        except Exception as error:
            code, text = self._failure(error, self._spec.timeout_s)
            return ToolResult(ask.number, text, True, code)

    def _connection(self, tenant: str) -> Connection:
        return self._connections["" if self._spec.shared else tenant]

    async def _list(self, tenant: str) -> dict[str, types.Tool]:
        found: dict[str, types.Tool] = {}
        cursor = None
        async with self._connection(tenant).use(self._spec.connect_timeout_s) as client:
            for _ in range(_MOST_PAGES):
                page = await client.list_tools(cursor=cursor, cache_mode="refresh")
                found |= {tool.name: tool for tool in page.tools if tool.name in self._spec.tools}
                if (cursor := page.next_cursor) is None:
                    break
        return found

    async def _call(self, ask: CallTool, arguments: dict[str, Any]) -> types.CallToolResult:
        """A call is sent again only if it surely did not run: the server had forgotten the session."""
        connection = self._connection(ask.tenant)
        with contextlib.suppress(SessionNotFoundError):
            async with connection.use() as client:
                return await client.call_tool(ask.tool, arguments)
        async with connection.use() as client:
            return await client.call_tool(ask.tool, arguments)

    def _described(self, tool: types.Tool) -> ListedTool:
        hints, redacted = tool.annotations, self._transport.redacted
        schema = redacted(msgspec.json.encode(tool.input_schema).decode())
        annotations = redacted(hints.model_dump_json(by_alias=True, exclude_none=True)) if hints else "null"
        description = tool.description and redacted(tool.description)
        is_read_only = bool(hints and hints.read_only_hint)
        return ListedTool(tool.name, description, schema.encode(), annotations.encode(), is_read_only)

    def _failure(self, error: Exception, timeout_s: float) -> tuple[int, str]:
        """For the client and the model. Addresses and commands are for the log alone."""
        if isinstance(error, UnreachableError):
            return CONNECTION_CLOSED, "The MCP server cannot be reached."
        if isinstance(error, LOST):
            return CONNECTION_CLOSED, "The connection to the MCP server was lost."
        if isinstance(error, TimeoutError):
            return TIMED_OUT, f"The MCP server did not answer within {timeout_s:g} s."
        if isinstance(error, MCPError):
            return (error.code if abs(error.code) < 2**31 else INTERNAL_ERROR), self._fit(error.message)
        log.warning("MCP server %s gave an answer that cannot be used (%s)", self._name, type(error).__name__)
        return INTERNAL_ERROR, "The MCP server's answer cannot be used."

    def _fit(self, text: str) -> str:
        data, most = self._transport.redacted(text).encode(errors="replace"), self._spec.max_output_bytes
        return data.decode() if len(data) <= most else data[: most - len(_CUT)].decode(errors="ignore") + _CUT


def _text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return msgspec.json.encode(result.structured_content).decode()
    return "\n".join(map(_block_text, result.content))


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ResourceLink():
            return f"[resource: {block.uri}]"
    return f"[{block.type} left out]"
