"""From a Responses request to a chat."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from msgspec.structs import asdict, replace

from greenroom.gateway.errors import Json
from greenroom.gateway.objects import read_object
from greenroom.gateway.openai.chat_prompt import text_of
from greenroom.gateway.openai.requests import (
    MAX_MESSAGES,
    CalledFunction,
    ChatBody,
    ChatMessage,
    JsonSchema,
    ResponseFormat,
    ToolCall,
)
from greenroom.gateway.responses.mcp_history import result_message, round_mark, with_results_in_order
from greenroom.gateway.responses.requests import (
    LOGPROBS,
    CallItem,
    Content,
    CustomCall,
    FunctionCall,
    FunctionOutput,
    InputItem,
    McpApprovalRequest,
    McpApprovalResponse,
    McpCall,
    McpToolList,
    McpUse,
    MessageItem,
    ReasoningItem,
    ResponseBody,
    SharedWithChat,
    TextFormat,
)
from greenroom.gateway.responses.tools import ToolSet, custom_arguments, flat_name
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Outline

FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_BETWEEN_SYSTEM_TEXTS = "\n\n"


def chat_body(body: ResponseBody, conversation: list[ChatMessage], tools: ToolSet) -> ChatBody:
    if not conversation and not (body.prompt_cache_options.prewarm and body.instructions):
        raise RequestError("`input` is empty.", "input")
    if len(conversation) > MAX_MESSAGES:
        raise RequestError(f"`input` makes a conversation of more than {MAX_MESSAGES} messages.", "input")
    if body.reasoning.context == "current_turn":
        conversation = _without_earlier_reasoning(conversation)
    chat = ChatBody(
        **{name: getattr(body, name) for name in SharedWithChat.__struct_fields__},
        messages=_with_instructions(body.instructions, with_results_in_order(conversation)),
        max_tokens=body.max_output_tokens,
        tools=tools.functions,
        tool_choice=tools.choice(body.tool_choice),
        response_format=_response_format(body.text.format) if body.text.format else None,
        reasoning_effort=body.reasoning.effort,
        logprobs=LOGPROBS in body.include or body.top_logprobs > 0,
        prompt_cache_options=asdict(body.prompt_cache_options),
    )
    if body.text.verbosity:
        chat.chat_template_kwargs = {"verbosity": body.text.verbosity} | body.chat_template_kwargs
    return chat


def outline(instructions: str | None, conversation: list[ChatMessage]) -> Outline:
    """Where each text lies in the system message that `chat_body` makes."""
    spans, start = [] if instructions else [(0, 0)], 0
    if not (texts := _system_texts(instructions, conversation)):
        return Outline(is_response=True)
    for text in texts:
        spans.append((start, start + len(text)))
        start += len(text) + len(_BETWEEN_SYSTEM_TEXTS)
    return Outline(is_response=True, system_spans=tuple(spans))


def chat_messages(given: str | list[Json]) -> list[ChatMessage]:
    """Of a request's input, or of a response's output."""
    return [message for message, _ in placed_messages(input_items(given))]


def input_items(given: str | list[Json]) -> list[InputItem]:
    if isinstance(given, str):
        return [MessageItem(role="user", content=given)]
    return [
        read_object(raw | {"type": raw.get("type") or "message"}, InputItem, f"input[{index}]")
        for index, raw in enumerate(given)
    ]


def placed_messages(items: list[InputItem]) -> Iterator[tuple[ChatMessage, list[int]]]:
    """Each with the places of the items that it is made of."""
    for places in _turns(items):
        if not _is_by_model(items[places[0]]):
            yield _client_message(items[places[0]]), places
            continue
        yield _assistant_message(items[place] for place in places), places
        for place in places:
            if isinstance(item := items[place], McpCall):
                yield result_message(item), [place]


def _turns(items: list[InputItem]) -> list[list[int]]:
    """A run of the model's items is one turn, until one of them follows an MCP call's result."""
    turns: list[list[int]] = []
    is_open, called_in = False, None
    for place, item in enumerate(items):
        if isinstance(item, McpToolList) or (isinstance(item, McpApprovalResponse) and item.approve):
            continue
        if not (is_open and _is_by_model(item) and called_in in (None, round_mark(item.id))):
            turns.append([])
            is_open, called_in = _is_by_model(item), None
        turns[-1].append(place)
        if isinstance(item, McpCall):
            called_in = round_mark(item.id)
    return turns


def _is_by_model(item: InputItem) -> bool:
    """The model's part in an approved call is the approval request."""
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    if isinstance(item, McpCall):
        return item.approval_request_id is None
    return isinstance(item, ReasoningItem | CallItem | McpApprovalRequest)


def _text(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _client_message(item: InputItem) -> ChatMessage:
    if isinstance(item, MessageItem):
        return ChatMessage(role=item.role, content=_text(item.content))
    if isinstance(item, McpCall | McpApprovalResponse):
        return result_message(item)
    assert isinstance(item, FunctionOutput)
    name = flat_name(item.namespace, item.name) if item.name else None
    return ChatMessage(role="tool", content=_text(item.output), tool_call_id=item.call_id, name=name)


def _assistant_message(items: Iterable[InputItem]) -> ChatMessage:
    """Templates take a turn's reasoning, text and calls as one message."""
    reasoning: list[str] = []
    texts, calls = [], []
    for item in items:
        match item:
            case ReasoningItem():
                reasoning += (part.text for part in item.content or item.summary)
            case MessageItem():
                texts.append(_text(item.content))
            case FunctionCall():
                calls.append(_call(item, item.arguments))
            case CustomCall():
                calls.append(_call(item, custom_arguments(item.input)))
            case McpUse():
                function = CalledFunction(
                    name=flat_name(item.server_label, item.name), arguments=item.arguments
                )
                calls.append(ToolCall(id=item.id, function=function))
    return ChatMessage(
        role="assistant", content="\n".join(texts), reasoning="\n".join(reasoning) or None, tool_calls=calls
    )


def _call(item: CallItem, arguments: str | Json) -> ToolCall:
    function = CalledFunction(name=flat_name(item.namespace, item.name), arguments=arguments)
    return ToolCall(id=item.call_id, function=function)


def _with_instructions(instructions: str | None, conversation: list[ChatMessage]) -> list[ChatMessage]:
    """Many templates read only one system message, so those at the start are joined."""
    texts = _system_texts(instructions, conversation)
    system = [ChatMessage(role="system", content=_BETWEEN_SYSTEM_TEXTS.join(texts))] if texts else []
    return system + conversation[len(texts) - bool(instructions) :]


def _system_texts(instructions: str | None, conversation: list[ChatMessage]) -> list[str]:
    opening = takewhile(lambda message: message.role in ("system", "developer"), conversation)
    return ([instructions] if instructions else []) + list(map(text_of, opening))


def _without_earlier_reasoning(conversation: list[ChatMessage]) -> list[ChatMessage]:
    turn = max((index for index, message in enumerate(conversation) if message.role == "user"), default=0)
    return [replace(message, reasoning=None) for message in conversation[:turn]] + conversation[turn:]


def _response_format(form: TextFormat) -> ResponseFormat:
    if (form.type == "json_schema") != (form.schema is not None):
        raise RequestError(
            "`text.format` has a `schema` if, and only if, it is a json_schema.", "text.format"
        )
    schema = None if form.schema is None else JsonSchema(schema=form.schema)
    return ResponseFormat(type=form.type, json_schema=schema)
