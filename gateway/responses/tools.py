"""A request's tools as the model sees them: one flat list of functions."""

import contextlib
import re
from typing import Literal

import msgspec

from greenroom.gateway.bodies import MAX_BODY_BYTES
from greenroom.gateway.errors import Json
from greenroom.gateway.objects import read_object
from greenroom.gateway.openai import requests as chat
from greenroom.gateway.responses.requests import (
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


class Toolbox:
    def __init__(self, given: list[Json]) -> None:
        self.offered: list[Json] = []  # as the client wrote them
        self.functions: list[chat.Tool] = []
        self.places: list[tuple[int, int | None]] = []  # of each function: in `tools`, and in a namespace
        self._origins: dict[str, ChosenTool] = {}  # by flat name
        self._shared_characters = 0
        for index, raw in enumerate(given):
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

    def choice(self, given: Literal["auto", "none", "required"] | Json) -> ChatChoice:
        if isinstance(given, str):
            return given
        if _is_hosted(given):
            raise _cannot_force(given)
        if given.get("type") != "allowed_tools":
            return self._named(given, "tool_choice")
        subset: ToolSubset = read_object(given, ToolSubset, "tool_choice")
        allowed = [
            self._named(raw, f"tool_choice.tools[{index}]")
            for index, raw in enumerate(subset.tools)
            if not _is_hosted(raw)
        ]
        if allowed:
            return chat.AllowedTools(allowed_tools=chat.ToolSubset(mode=subset.mode, tools=allowed))
        if subset.mode == "required":
            raise _cannot_force(subset.tools[0])
        return "none"

    def _named(self, given: Json, place: str) -> chat.NamedTool:
        chosen: ChosenTool = read_object(given, ChosenTool, place)
        name = flat_name(chosen.namespace, chosen.name)
        if name not in self._origins:  # the SDK has no field for a namespace here
            members = [flat for flat, origin in self._origins.items() if origin.name == name]
            name = members[0] if len(members) == 1 else name
        return chat.NamedTool(function=chat.FunctionName(name=name))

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
        if len(self.functions) == chat.MAX_TOOLS:
            raise RequestError(f"`tools` has more than {chat.MAX_TOOLS} tools in all.", "tools")
        self.functions.append(chat.Tool(function=function))
        self._origins[function.name] = ChosenTool(
            type="custom" if isinstance(tool, CustomTool) else "function",
            name=tool.name,
            namespace=namespace.name if namespace else None,
        )


def _is_hosted(tool: Json) -> bool:
    return isinstance(kind := tool.get("type"), str) and bool(_HOSTED.fullmatch(kind))


def _cannot_force(hosted: Json) -> RequestError:
    message = f"`tool_choice` requires {hosted['type']!r:.200}, but this server has no hosted tools."
    return RequestError(message, "tool_choice")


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
