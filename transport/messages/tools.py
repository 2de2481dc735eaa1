"""Of tool loops. The toolbox's answer to a gateway repeats the number of the question."""

from greenroom.transport.messages.base import Message, Record
from greenroom.transport.messages.requests import Scope

# JSON-RPC's and MCP's codes, for the failures that are found on our side.
CONNECTION_CLOSED, TIMED_OUT, INVALID_PARAMS, INTERNAL_ERROR = -32000, -32001, -32602, -32603


class ListTools(Message, frozen=True):
    gateway: str
    number: int
    tenant: str
    server: str  # as the topology names it


class ListedTool(Record, frozen=True):
    name: str
    description: str | None
    input_schema: bytes  # as JSON
    annotations: bytes  # as JSON
    is_read_only: bool


class ToolList(Message, frozen=True):
    number: int
    tools: list[ListedTool]
    error: str | None = None


class CallTool(Message, frozen=True):
    gateway: str
    number: int
    tenant: str
    server: str
    tool: str
    arguments: str  # as the model wrote them


class ToolResult(Message, frozen=True):
    number: int
    text: str  # the output, or what went wrong
    is_error: bool = False
    code: int | None = None  # of an error, unless the tool itself reported it


class CancelTool(Message, frozen=True):
    gateway: str
    number: int


class EndSession(Message, frozen=True):
    """A tool loop's own session is over. It goes the way of a request, to every engine and its offloader."""

    scope: Scope
    key: str
