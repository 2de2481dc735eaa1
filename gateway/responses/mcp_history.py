"""MCP calls in a conversation: which were made together, their results, and which await approval."""

import secrets

from greenroom.gateway.openai.requests import ChatMessage, ToolCall
from greenroom.gateway.responses.requests import InputItem, McpApprovalResponse, McpCall
from greenroom.spec.errors import RequestError

CALL_PREFIX, APPROVAL_PREFIX = "mcp", "mcpr"
_MARK_BYTES = 8


def new_round_mark() -> str:
    """The ids of a round's items begin alike.

    Nothing else tells parallel calls from successive ones when a client sends them back, and the
    prompt would differ from the one that is cached.
    """
    return secrets.token_hex(_MARK_BYTES)


def round_mark(item_id: str | None) -> str:
    return (item_id or "").partition("_")[2][: 2 * _MARK_BYTES]


def result_message(item: McpCall | McpApprovalResponse) -> ChatMessage:
    """Of a call, or of a refusal to approve one."""
    if isinstance(item, McpApprovalResponse):
        text = " ".join(filter(None, ["Error: The user did not approve this call.", item.reason]))
    elif item.error is not None:
        text = f"Error: {_error_text(item.error)}"
    else:
        text = "Error: The call was not finished." if item.output is None else item.output
    return ChatMessage(role="tool", content=text, tool_call_id=item.approval_request_id or item.id)


def _error_text(error: object) -> str:
    match error:
        case {"message": inner} | {"content": inner} | {"text": inner}:
            return _error_text(inner)
        case list():
            return "\n".join(map(_error_text, error))
    return str(error)


def _is_mcp(call: ToolCall) -> bool:
    return (call.id or "").startswith((f"{CALL_PREFIX}_", f"{APPROVAL_PREFIX}_"))


def with_results_in_order(conversation: list[ChatMessage]) -> list[ChatMessage]:
    """Puts the results of a turn with MCP calls right after it, in the calls' order.

    They come at different times, from us and from the client, and many templates pair them by position.
    """
    results = {each.tool_call_id: place for place, each in enumerate(conversation) if each.role == "tool"}
    order: dict[int, None] = {}
    for place, message in enumerate(conversation):
        order.setdefault(place)
        if any(map(_is_mcp, calls := message.tool_calls or [])):
            order |= dict.fromkeys(results[call.id] for call in calls if call.id in results)
    return [conversation[place] for place in order]


def approved_calls(items: list[InputItem], conversation: list[ChatMessage]) -> list[ToolCall]:
    """Those that this input approves and that have not run. Their names and arguments are untrusted."""
    calls = {call.id: call for message in conversation for call in message.tool_calls or ()}
    settled = {message.tool_call_id for message in conversation}
    verdicts: dict[str | None, bool] = {}
    for place, item in enumerate(items):
        if isinstance(item, McpApprovalResponse):
            if item.approval_request_id not in calls:
                raise RequestError(f"`input[{place}]` answers no `mcp_approval_request` before it.", "input")
            if verdicts.setdefault(item.approval_request_id, item.approve) != item.approve:
                raise RequestError(f"`input[{place}]` contradicts an earlier approval response.", "input")
    open_ids = [id for id in calls if id not in settled]
    for id in open_ids:
        if id and id.startswith(f"{APPROVAL_PREFIX}_") and id not in verdicts:
            raise RequestError(f"`input` needs an `mcp_approval_response` for {id!r:.100}.", "input")
    return [calls[id] for id in open_ids if id in verdicts]
