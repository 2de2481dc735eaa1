"""From a Messages request to the internal request, by way of a chat."""

import re
import secrets
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

import msgspec
from msgspec.structs import replace

from greenroom.gateway.anthropic.requests import (
    ContentBlock,
    CountBody,
    Message,
    MessagesBody,
    RedactedThinking,
    Text,
    Thinking,
    Tool,
    ToolResult,
    ToolUse,
)
from greenroom.gateway.anthropic.signatures import omitted_thinking
from greenroom.gateway.errors import Json
from greenroom.gateway.objects import read_object
from greenroom.gateway.openai import requests as chat
from greenroom.gateway.openai.translate import chat_request
from greenroom.spec.checkpoint import GenerationDefaults
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Generate

# It differs in every request, so with it no prompt would share a prefix with the last.
_BILLING_HEADER = "x-anthropic-billing-header"
# Their definitions are Anthropic's, so there is nothing to show a model.
_ANTHROPIC_TOOL = re.compile(r"\w+_\d{8}|tool_search_tool_\w+|mcp_toolset")
_BLOCKS_OF_ROLE = {
    "system": (Text,),
    "user": (Text, ToolResult),
    "assistant": (Text, Thinking, RedactedThinking, ToolUse),
}


def field_names(body: CountBody) -> dict[str, str]:
    form = "output_format" if body.output_format else "output_config.format"
    return {"response_format": form, "stop": "stop_sequences", "continue_final_message": "messages"}


def count_request(body: CountBody, defaults: GenerationDefaults) -> Generate:
    return replace(chat_request(chat_body(body), defaults), request_id=f"count_{secrets.token_hex(16)}", n=0)


def message_request(body: MessagesBody, defaults: GenerationDefaults) -> Generate:
    sampled = replace(
        chat_body(body),
        stop=body.stop_sequences,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        priority=body.priority,
        cache_salt=body.cache_salt,
        prompt_cache_key=body.prompt_cache_key,
        prompt_cache_retention=body.prompt_cache_retention,
        prompt_cache_options=body.prompt_cache_options,
    )
    # Here `max_tokens` may exceed the room in the context, as agents' does. 0 only fills the cache.
    return replace(
        chat_request(sampled, defaults),
        request_id=f"msg_{secrets.token_hex(16)}",
        max_tokens=None if body.max_tokens else 0,
        default_max_tokens=body.max_tokens,
    )


def chat_body(body: CountBody) -> chat.ChatBody:
    messages = [*_system(body.system), *_conversation(body.messages)]
    if messages[-1].tool_calls:
        raise RequestError("`messages` ends with a tool_use block that has no tool_result.", "messages")
    tools = list(_tools(body.tools))
    budget = body.thinking.budget_tokens if body.thinking else None
    return chat.ChatBody(
        messages=messages,
        continue_final_message=messages[-1].role == "assistant",
        tools=tools,
        tool_choice=_tool_choice(body),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        response_format=_response_format(body),
        reasoning_effort=_effort(body),
        chat_template_kwargs=({"thinking_budget": budget} if budget else {}) | body.chat_template_kwargs,
    )


def _system(system: str | list[Text]) -> list[chat.ChatMessage]:
    if isinstance(system, str):  # a proxy may have joined the blocks
        text = system.partition("\n")[2] if system.startswith(_BILLING_HEADER) else system
    else:
        text = "\n".join(block.text for block in system if not block.text.startswith(_BILLING_HEADER))
    return [chat.ChatMessage(role="system", content=text)] if text else []


def _conversation(messages: list[Message]) -> Iterator[chat.ChatMessage]:
    """Neighbours with one role are one turn."""
    for role, turn in groupby(enumerate(messages), lambda numbered: numbered[1].role):
        blocks = [block for index, message in turn for block in _blocks(message, index)]
        if role == "assistant":
            yield _assistant_message(blocks)
            continue
        results = [block for block in blocks if isinstance(block, ToolResult)]
        yield from map(_tool_message, results)  # templates want them right after the calls
        if len(results) < len(blocks) or not results:
            yield chat.ChatMessage(role=role, content=_text(blocks))


def _blocks(message: Message, index: int) -> list[ContentBlock]:
    if isinstance(message.content, str):
        return [Text(text=message.content)]
    for block in message.content:
        if not isinstance(block, _BLOCKS_OF_ROLE[message.role]):
            kind = block.__struct_config__.tag
            problem = f"`messages[{index}]` has a {kind} block, which the {message.role} cannot send."
            raise RequestError(problem, "messages")
    return message.content


def _text(blocks: list[ContentBlock]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, Text))


def _assistant_message(blocks: list[ContentBlock]) -> chat.ChatMessage:
    reasoning = "\n".join(
        block.thinking or omitted_thinking(block.signature or "")
        for block in blocks
        if isinstance(block, Thinking)
    )
    calls = [
        chat.ToolCall(id=block.id, function=chat.CalledFunction(name=block.name, arguments=block.input))
        for block in blocks
        if isinstance(block, ToolUse)
    ]
    return chat.ChatMessage(
        role="assistant", content=_text(blocks), reasoning=reasoning or None, tool_calls=calls
    )


def _tool_message(result: ToolResult) -> chat.ChatMessage:
    content = result.content or ""
    text = content if isinstance(content, str) else "\n".join(block.text for block in content)
    text = f"Error: {text}" if result.is_error else text  # templates have no field for it
    return chat.ChatMessage(role="tool", content=text, tool_call_id=result.tool_use_id)


def _is_anthropic_tool(tool: Json) -> bool:
    return isinstance(kind := tool.get("type"), str) and bool(_ANTHROPIC_TOOL.fullmatch(kind))


def _tools(given: list[Json]) -> Iterator[chat.Tool]:
    for index, raw in enumerate(given):
        if _is_anthropic_tool(raw):
            continue
        tool: Tool = read_object(raw, Tool, f"tools[{index}]")
        examples = (
            f"Example input: {msgspec.json.encode(one).decode()}" for one in tool.input_examples or ()
        )
        description = "\n".join(filter(None, [tool.description, *examples])) or None
        yield chat.Tool(
            function=chat.Function(
                name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
            )
        )


def _tool_choice(body: CountBody) -> Literal["auto", "none", "required"] | chat.NamedTool:
    kind, name = body.tool_choice.type, body.tool_choice.name
    if kind != "tool" and name is None:
        return "required" if kind == "any" else kind
    if kind != "tool" or name is None:
        raise RequestError("`tool_choice` has a `name` if, and only if, its `type` is tool.", "tool_choice")
    if any(tool.get("name") == name for tool in filter(_is_anthropic_tool, body.tools)):
        message = f"`tool_choice` requires {name!r:.200}, but this server has none of Anthropic's own tools."
        raise RequestError(message, "tool_choice")
    return chat.NamedTool(function=chat.FunctionName(name=name))


def _response_format(body: CountBody) -> chat.ResponseFormat | None:
    if body.output_format and body.output_config.format:
        raise RequestError("Give only one of `output_format` and `output_config.format`.", "output_format")
    if not (form := body.output_format or body.output_config.format):
        return None
    return chat.ResponseFormat(type="json_schema", json_schema=chat.JsonSchema(schema=form.schema))


def _effort(body: CountBody) -> chat.Effort:
    """As at Anthropic, there is no thinking unless it is asked for, and then the effort is high."""
    if body.thinking is None:
        return body.output_config.effort or "none"
    return "none" if body.thinking.type == "disabled" else body.output_config.effort or "high"
