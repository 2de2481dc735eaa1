"""A request's tools as the model sees them: one flat list of functions."""

import contextlib
import re
from typing import Literal

import msgspec

from greenroom.gateway.bodies import MAX_BODY_BYTES
from greenroom.gateway.errors import Json
from greenroom.gateway.objects import read_object
from greenroom.gateway.openai import requests as chat
from greenroom.gateway.responses.mcp_tools import McpSource
from greenroom.gateway.responses.requests import (
    ChosenMcpTool,
    ChosenTool,
    CustomTool,
    FunctionTool,
    Grammar,
    Namespace,
    ToolSubset,
)
from greenroom.spec.errors import RequestError

# Their definitions are OpenAI's, so there is nothing to show a model. Some come with a date or `_preview`.
_HOSTED = re.compile(
    r"(web_search|file_search|tool_search|computer|code_interpreter|image_generation|mcp"
    r"|shell|local_shell|apply_patch|clock|video|programmatic_tool_calling)(_\w+)?"
)
_CUSTOM_ARGUMENT = "input"
_LONGEST_NAME = 128  # of a ToolName

ChatChoice = Literal["auto", "none", "required"] | chat.NamedTool | chat.AllowedTools


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def custom_arguments(text: str) -> Json:
    return {_CUSTOM_ARGUMENT: text}


def custom_input(arguments: str) -> str:
    """The one string in a call's arguments, under any name. Other arguments are given as they are."""
    with contextlib.suppress(msgspec.DecodeError, ValueError):
        [text] = msgspec.json.decode(arguments, type=dict[str, str]).values()
        return text
    return arguments


class ToolSet:
    def __init__(self, given: list[Json], sources: dict[int, McpSource] | None = None) -> None:
        """`sources` are by their places in `given`, and have learnt their tools."""
        sources = sources or {}
        self.mcp_sources = list(sources.values())
        self.offered: list[Json] = []  # as the client wrote them
        self.functions: list[chat.Tool] = []
        self.places: list[tuple[int, int | None]] = []  # of each function: in `tools`, and in a namespace
        self._origins: dict[str, ChosenTool] = {}  # by flat name
        self._shared_characters = 0
        for index, raw in enumerate(given):
            if source := sources.get(index):
                self.offered.append(raw)
                self._add_source(source, index)
            if _is_hosted(raw):
                continue
            self.offered.append(raw)
            tool = read_object(raw, FunctionTool | CustomTool | Namespace, f"tools[{index}]")
            if isinstance(tool, Namespace):
                for place, member in enumerate(tool.tools):
                    self._add(member, tool)
                    self.places.append((index, place))
            else:
                self._add(tool, None)
                self.places.append((index, None))

    def origin(self, name: str) -> ChosenTool:
        """What the client calls a function. One that the model made up is reported as it was written."""
        return self._origins.get(name) or ChosenTool(type="function", name=name)

    def mcp_target(self, name: str) -> tuple[McpSource, str] | None:
        """The server that a call is meant for, and a tool's name, which the model may have made up."""
        label, dot, tool = name.partition(".")
        source = self._source(label) if dot and name not in self._origins else None
        return (source, tool) if source else None

    def choice(self, given: Literal["auto", "none", "required"] | Json) -> ChatChoice:
        if given == "required" and not self.functions:
            for source in self.mcp_sources:
                if source.error:
                    raise source.unavailable()
        if isinstance(given, str):
            return given
        if given.get("type") != "allowed_tools":
            chosen = self._chosen(given, "tool_choice")
            if not chosen:
                raise self._cannot_force(given)
            return chosen[0] if given.get("name") else _subset("required", chosen)
        subset: ToolSubset = read_object(given, ToolSubset, "tool_choice")
        allowed = [
            tool
            for index, raw in enumerate(subset.tools)
            for tool in self._chosen(raw, f"tool_choice.tools[{index}]")
        ]
        if not allowed and subset.mode == "required":
            raise self._cannot_force(subset.tools[0])
        return _subset(subset.mode, allowed)

    def narrowed(self, choice: ChatChoice, has_called: bool, may_call_mcp: bool) -> ChatChoice:
        """For a round of a tool loop. One call meets a demand for a call, or the loop would never end."""
        if has_called and (choice == "required" or isinstance(choice, chat.NamedTool)):
            choice = "auto"
        if choice == "none" or (may_call_mcp and not isinstance(choice, chat.AllowedTools)):
            return choice
        mode: Literal["auto", "required"] = "auto" if choice == "auto" else "required"
        if isinstance(choice, chat.AllowedTools):
            mode, tools = "auto" if has_called else choice.allowed_tools.mode, choice.allowed_tools.tools
        elif isinstance(choice, chat.NamedTool):
            return "none" if self.mcp_target(choice.function.name) else choice
        else:
            tools = [_by_name(tool.function.name) for tool in self.functions]
        return _subset(
            mode, [tool for tool in tools if may_call_mcp or not self.mcp_target(tool.function.name)]
        )

    def _chosen(self, given: Json, place: str) -> list[chat.NamedTool]:
        if given.get("type") != "mcp" or not self.mcp_sources:
            return [] if _is_hosted(given) else [self._named(given, place)]
        chosen: ChosenMcpTool = read_object(given, ChosenMcpTool, place)
        if (source := self._source(chosen.server_label)) is None:
            raise RequestError(f"`{place}.server_label` is not that of a server in `tools`.", "tool_choice")
        names = [chosen.name] if chosen.name and not source.error else source.tools
        return [_by_name(flat_name(source.label, name)) for name in names]

    def _cannot_force(self, given: Json) -> RequestError:
        if given["type"] == "mcp" and (source := self._source(given.get("server_label"))):
            message = f"`tool_choice` requires a tool of {source.label!r}, which offers none."
            return source.unavailable() if source.error else RequestError(message, "tool_choice")
        message = f"`tool_choice` requires {given['type']!r:.200}, a hosted tool that this request lacks."
        return RequestError(message, "tool_choice")

    def _source(self, label: object) -> McpSource | None:
        return next((source for source in self.mcp_sources if source.label == label), None)

    def _named(self, given: Json, place: str) -> chat.NamedTool:
        chosen: ChosenTool = read_object(given, ChosenTool, place)
        name = flat_name(chosen.namespace, chosen.name)
        if name not in self._origins:  # the SDK has no field for a namespace here
            members = [flat for flat, origin in self._origins.items() if origin.name == name]
            name = members[0] if len(members) == 1 else name
        return _by_name(name)

    def _add_source(self, source: McpSource, index: int) -> None:
        for name, tool in source.tools.items():
            description = _paragraphs(source.asked.server_description, tool["description"])
            flat, schema = flat_name(source.label, name), tool["input_schema"]
            self._append(chat.Function(name=flat, description=description, parameters=schema))
            self.places.append((index, None))

    def _append(self, function: chat.Function) -> None:
        if len(self.functions) == chat.MAX_TOOLS:
            raise RequestError(f"`tools` has more than {chat.MAX_TOOLS} tools in all.", "tools")
        self.functions.append(chat.Tool(function=function))

    def _add(self, tool: FunctionTool | CustomTool, namespace: Namespace | None) -> None:
        function = _custom_function(tool) if isinstance(tool, CustomTool) else _function(tool)
        if namespace:
            function.name = flat_name(namespace.name, tool.name)
            if len(function.name) > _LONGEST_NAME:
                message = f"`tools` has {function.name!r}, which is longer than {_LONGEST_NAME} characters."
                raise RequestError(message, "tools")
            function.description = _paragraphs(namespace.description, function.description)
            self._shared_characters += len(namespace.description or "")
        if self._shared_characters > MAX_BODY_BYTES:
            raise RequestError("`tools` is too long with a namespace's description in each tool.", "tools")
        self._append(function)
        self._origins[function.name] = ChosenTool(
            type="custom" if isinstance(tool, CustomTool) else "function",
            name=tool.name,
            namespace=namespace.name if namespace else None,
        )


def _is_hosted(tool: Json) -> bool:
    return isinstance(kind := tool.get("type"), str) and bool(_HOSTED.fullmatch(kind))


def _by_name(name: str) -> chat.NamedTool:
    return chat.NamedTool(function=chat.FunctionName(name=name))


def _subset(mode: Literal["auto", "required"], tools: list[chat.NamedTool]) -> ChatChoice:
    return chat.AllowedTools(allowed_tools=chat.ToolSubset(mode=mode, tools=tools)) if tools else "none"


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None


def _function(tool: FunctionTool) -> chat.Function:
    return chat.Function(
        name=tool.name, description=tool.description, parameters=tool.parameters, strict=tool.strict
    )


def _custom_function(tool: CustomTool) -> chat.Function:
    """The input is a JSON string, which a pattern can constrain and a Lark grammar can only describe."""
    text: Json = {"type": "string"}
    if isinstance(grammar := tool.format, Grammar):
        if grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        else:
            text["description"] = f"Must follow this Lark grammar:\n{grammar.definition}"
    parameters = {
        "type": "object",
        "properties": {_CUSTOM_ARGUMENT: text},
        "required": [_CUSTOM_ARGUMENT],
        "additionalProperties": False,
    }
    strict = "pattern" in text or None
    return chat.Function(name=tool.name, description=tool.description, parameters=parameters, strict=strict)
