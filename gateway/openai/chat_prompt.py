"""From a chat's messages and tools to the variables that chat templates expect."""

import contextlib
from typing import Any, Literal

import msgspec

from greenroom.gateway.bodies import check_depth
from greenroom.gateway.errors import Json
from greenroom.gateway.openai.requests import AllowedTools, ChatBody, ChatMessage, NamedTool, ToolCall
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import ChatPrompt, ToolUse


def chat_prompt(body: ChatBody) -> ChatPrompt:
    if body.continue_final_message and body.add_generation_prompt:
        raise RequestError(
            "`continue_final_message` and `add_generation_prompt` cannot both be true.",
            "continue_final_message",
        )
    opens_turn = not body.continue_final_message and body.add_generation_prompt is not False
    variables = {"messages": list(map(_message, body.messages)), "add_generation_prompt": opens_turn}
    if clash := next(iter(body.chat_template_kwargs.keys() & {*variables, "tools"}), None):
        raise RequestError(f"`chat_template_kwargs` cannot set `{clash}`.", "chat_template_kwargs")
    effort: Json = {}
    if body.reasoning_effort:  # templates differ on the name of the switch
        thinks = body.reasoning_effort != "none"
        effort = {"reasoning_effort": body.reasoning_effort, "enable_thinking": thinks, "thinking": thinks}
    encoded = msgspec.json.encode(effort | body.chat_template_kwargs | variables)
    return ChatPrompt(encoded, body.continue_final_message, _tool_use(body))


def text_of(message: ChatMessage) -> str:
    content = message.content
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content
    return text or message.refusal or ""


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _message(message: ChatMessage) -> Json:
    if message.content is None and message.role != "assistant":
        raise RequestError(f"A {message.role} message in `messages` has no `content`.", "messages")
    reasoning = message.reasoning or message.reasoning_content
    return _given(
        role="system" if message.role == "developer" else message.role,
        content=text_of(message),
        name=message.name,
        tool_call_id=message.tool_call_id,
        tool_calls=list(map(_call, message.tool_calls)) if message.tool_calls else None,
        reasoning=reasoning,
        reasoning_content=reasoning,
    )


def _call(call: ToolCall) -> Json:
    """Templates take arguments as an object. Text that is not one, as from a cut-off call, stays text."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.decode(arguments, type=Json)
        check_depth(arguments, "messages")
    return _given(id=call.id, type="function", function={"name": call.function.name, "arguments": arguments})


def _tool_use(body: ChatBody) -> ToolUse | None:
    names = [tool.function.name for tool in body.tools]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise RequestError(f"`tools` has two named {twice!r}.", "tools")
    choice: Literal["auto", "none", "required"]
    parallel = body.parallel_tool_calls
    match body.tool_choice:
        case NamedTool() as named:
            choice, chosen, parallel = "required", [named], False
        case AllowedTools(allowed_tools=subset):
            choice, chosen = subset.mode, subset.tools
        case word:
            choice, chosen = word, []
    only = tuple(tool.function.name for tool in chosen)
    if (unknown := next((name for name in only if name not in names), None)) is not None:
        raise RequestError(f"`tool_choice` names {unknown!r:.200}, which is not in `tools`.", "tool_choice")
    if not names:
        if choice == "required":
            raise RequestError("`tool_choice` requires a call, but there are no `tools`.", "tool_choice")
        return None
    functions = (_given(**msgspec.structs.asdict(tool.function)) for tool in body.tools)
    definitions = msgspec.json.encode([{"type": "function", "function": each} for each in functions])
    return ToolUse(definitions, choice, only, parallel)
