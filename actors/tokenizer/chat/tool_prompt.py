"""Shows a model its tools, its earlier calls and their results, doing whatever its template cannot."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from greenroom.actors.tokenizer.chat.formats import GENERIC, ToolFormat
from greenroom.actors.tokenizer.chat.template import ChatTemplate
from greenroom.spec.errors import RequestError

Json = dict[str, Any]

_QUESTION = {"role": "user", "content": "Hello"}
_RULE = {"role": "system", "content": "probe_rule"}
_PROBE_ID = "probe0000"
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}


class ToolPrompter:
    """Learns what the template can do by rendering small chats, since its source does not say."""

    def __init__(self, template: ChatTemplate, format: ToolFormat, mentions_tools: bool) -> None:
        self._template = template
        self._format = format
        # Many templates print any role, though their models have never seen a tool's.
        native = mentions_tools and format is not GENERIC
        self._takes_system = self._shows("probe_rule", [_RULE, _QUESTION])
        self._refuses_more_system = self._takes_system and not self._shows("", [_RULE, _RULE, _QUESTION])
        self._takes_tools = native and self._shows("probe_tool", [_QUESTION])
        self._wants_text_arguments = not self._shows_calls(1, as_text=False)
        self._takes_one_call = native and self._shows_calls(1, self._wants_text_arguments)
        self._takes_many_calls = native and self._shows_calls(2, self._wants_text_arguments)
        self._takes_results = native and self._shows(
            "probe_result", _probe_chat(1, self._wants_text_arguments)
        )

    def _shows(self, pattern: str, messages: list[Json]) -> bool:
        variables = {"messages": messages, "tools": [_PROBE_TOOL], "add_generation_prompt": True}
        try:
            return bool(re.search(pattern, self._template.render(variables)))
        except RequestError:
            return False

    def _shows_calls(self, count: int, as_text: bool) -> bool:
        key = "probe_key>" if self._format.is_tagged else '"probe_key":'
        return self._shows(rf"{key}\s*{count}", _probe_chat(count, as_text))

    def variables(self, messages: list[Json], tools: list[Json]) -> Json:
        """The template's `messages`, and its `tools` if it takes them."""
        if self._refuses_more_system and (rules := [each for each in messages if each["role"] == "system"]):
            joined = rules[0] | {"content": "\n\n".join(each["content"] for each in rules)}
            messages = [joined, *(each for each in messages if each["role"] != "system")]
        runs: list[list[Json]] = []  # each becomes one message, since roles must alternate
        follows_result = False
        for message in _with_numbered_ids(messages) if self._format.is_numbered else messages:
            is_result = message["role"] == "tool"
            if is_result:
                message = self._result(message)
            elif message.get("tool_calls"):
                message = self._calls(message)
            if not (follows_result and runs[-1][-1]["role"] == message["role"] == "user"):
                runs.append([])
            runs[-1].append(message)
            follows_result = is_result
        adapted = [run[-1] | {"content": "\n".join(each["content"] for each in run)} for run in runs]
        if not tools:
            return {"messages": adapted}
        if self._takes_tools:
            return {"messages": adapted, "tools": tools}
        return {"messages": self._with_instructions(adapted, self._describe(tools))}

    def _calls(self, message: Json) -> Json:
        calls = message["tool_calls"]
        if not (self._takes_one_call if len(calls) == 1 else self._takes_many_calls):
            functions = (call["function"] for call in calls)
            written = self._format.write((each["name"], _as_text(each["arguments"])) for each in functions)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": "\n".join(filter(None, (message.get("content"), written)))}
        if self._wants_text_arguments:
            calls = [_with_text_arguments(call) for call in calls]
        return message | {"tool_calls": [self._with_usable_id(call, "id") for call in calls]}

    def _result(self, message: Json) -> Json:
        if self._takes_results:
            return self._with_usable_id(message, "tool_call_id")
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}

    def _with_usable_id(self, holder: Json, key: str) -> Json:
        """A digest, so that a call and its result still agree."""
        length, given = self._format.id_length, holder.get(key, "")
        if length is None or (len(given) == length and given.isalnum()):
            return holder
        return holder | {key: hashlib.sha256(given.encode()).hexdigest()[:length]}

    def _describe(self, tools: list[Json]) -> str:
        functions = ({k: v for k, v in tool["function"].items() if k != "strict"} for tool in tools)
        listed = "\n".join(map(_as_text, functions))
        example = self._format.write([("TOOL_NAME", '{"PARAMETER": "VALUE"}')])
        return (
            f"You can call these tools:\n{listed}\n\n"
            f"To call a tool, write this, with its arguments as JSON:\n{example}\n"
            "You will then be given the result. If you need no tool, answer directly."
        )

    def _with_instructions(self, messages: list[Json], instructions: str) -> list[Json]:
        if messages and messages[0]["role"] == "system":
            messages, instructions = messages[1:], f"{messages[0]['content']}\n\n{instructions}"
        if self._takes_system:
            return [{"role": "system", "content": instructions}, *messages]
        if messages and messages[0]["role"] == "user":
            return [messages[0] | {"content": f"{instructions}\n\n{messages[0]['content']}"}, *messages[1:]]
        return [{"role": "user", "content": instructions}, *messages]


def _with_numbered_ids(messages: list[Json]) -> Iterator[Json]:
    """The template shows a call's id in place of its name, and the model would copy the caller's style."""
    ids, numbers = dict[str | None, str](), itertools.count()
    for message in messages:
        if calls := message.get("tool_calls"):
            own = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in calls]
            ids |= {call.get("id"): new["id"] for call, new in zip(calls, own, strict=True)}
            yield message | {"tool_calls": own}
        elif message["role"] == "tool" and (given := message.get("tool_call_id")) in ids:
            yield message | {"tool_call_id": ids[given]}
        else:
            yield message


def _as_text(value: Json | str) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _with_text_arguments(call: Json) -> Json:
    return call | {"function": call["function"] | {"arguments": _as_text(call["function"]["arguments"])}}


def _probe_chat(num_calls: int, as_text: bool) -> list[Json]:
    calls = [
        {
            "id": _PROBE_ID,
            "type": "function",
            "function": {"name": "probe_tool", "arguments": {"probe_key": n}},
        }
        for n in range(1, num_calls + 1)
    ]
    if as_text:
        calls = list(map(_with_text_arguments, calls))
    result = {"role": "tool", "tool_call_id": _PROBE_ID, "content": "probe_result"}
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *[result] * num_calls]
