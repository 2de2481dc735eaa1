"""A request's `mcp` tools. They only ever select from what the operator allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from greenroom.gateway.bodies import check_depth
from greenroom.gateway.errors import Json
from greenroom.gateway.objects import read_object
from greenroom.gateway.responses.requests import ApprovalFilter, McpTool, ToolFilter
from greenroom.spec.errors import RequestError
from greenroom.spec.mcp_servers import McpServer
from greenroom.transport.messages import ListedTool, ToolList

_NOT_FOR_CLIENTS = ("authorization", "headers", "connector_id", "tunnel_id")


@dataclass
class McpSource:
    """One server, as one request uses it."""

    asked: McpTool
    name: str  # the operator's, which need not be the client's label
    server: McpServer
    tools: dict[str, Json] = field(default_factory=dict)  # as `mcp_list_tools` shows them
    error: str | None = None  # why there are none
    unasked: set[str] = field(default_factory=set)  # the tools that run without approval

    @property
    def label(self) -> str:
        return self.asked.server_label

    def unavailable(self) -> RequestError:
        """For a request that cannot do without it."""
        return RequestError(f"The tools of {self.label!r} could not be listed. {self.error}", "tools", 424)

    def learn(self, listing: ToolList) -> None:
        allowed = self.asked.allowed_tools
        wanted = ToolFilter(tool_names=allowed) if isinstance(allowed, list) else allowed or ToolFilter()
        chosen = [tool for tool in listing.tools if _matches(wanted, tool)]
        try:
            self.tools, self.error = {tool.name: _shown(tool) for tool in chosen}, listing.error
        except (RequestError, RecursionError, msgspec.DecodeError):
            self.error = "A tool's schema cannot be read, or is nested too deeply."
        self.unasked = {tool.name for tool in chosen if self._runs_unasked(tool)}

    def _runs_unasked(self, tool: ListedTool) -> bool:
        """Only if the client has said so, and has not also said the opposite."""
        rule = self.asked.require_approval
        if not isinstance(rule, ApprovalFilter):
            return rule == "never"
        never, always = (_singles_out(each, tool) for each in (rule.never, rule.always))
        return never and not always


def _matches(wanted: ToolFilter, tool: ListedTool) -> bool:
    is_named = wanted.tool_names is None or tool.name in wanted.tool_names
    return is_named and wanted.read_only in (None, tool.is_read_only)


def _singles_out(wanted: ToolFilter | None, tool: ListedTool) -> bool:
    """A filter that says nothing must not waive every approval."""
    return wanted is not None and wanted != ToolFilter() and _matches(wanted, tool)


def _shown(tool: ListedTool) -> Json:
    check_depth(schema := msgspec.json.decode(tool.input_schema), "tools")
    return {
        "name": tool.name,
        "description": tool.description,
        "input_schema": schema,
        "annotations": msgspec.json.decode(tool.annotations),
    }


def select_sources(given: list[Json], servers: Mapping[str, McpServer], tenant: str) -> dict[int, McpSource]:
    """By place in `tools`. Where the operator has no servers, `mcp` is a hosted tool like any other."""
    sources: dict[int, McpSource] = {}
    for index, raw in enumerate(given if servers else ()):
        if raw.get("type") != "mcp":
            continue
        place = f"tools[{index}]"
        if refused := next((key for key in _NOT_FOR_CLIENTS if raw.get(key)), None):
            message = f"`{place}.{refused}` is not supported: the operator sets MCP servers and credentials."
            raise RequestError(message, "tools")
        asked: McpTool = read_object(raw, McpTool, place)
        name = _find(asked, {name: each for name, each in servers.items() if each.admits(tenant)}, place)
        if any(name == other.name or asked.server_label == other.label for other in sources.values()):
            raise RequestError(f"`{place}` repeats an MCP server or its label.", "tools")
        sources[index] = McpSource(asked, name, servers[name])
    return sources


def _find(asked: McpTool, usable: Mapping[str, McpServer], place: str) -> str:
    """A client's URL is only compared, never contacted. Other tenants' servers seem not to exist."""
    label, url = asked.server_label, asked.server_url
    matching = [name for name, server in usable.items() if url in (None, server.url)]
    if label in matching:
        return label
    if url is not None and matching:
        return matching[0]
    cure = f"Give only a `server_label`, one of: {', '.join(usable)}." if usable else "This key may use none."
    field = "server_label" if url is None else "server_url"
    raise RequestError(f"`{place}.{field}` is not that of an allowed MCP server. {cure}", "tools")
