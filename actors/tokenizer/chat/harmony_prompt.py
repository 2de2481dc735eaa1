"""Brings a chat into the shape that gpt-oss's template expects, where it would fail or drop something."""

import json
from typing import Any

Json = dict[str, Any]


def adapt_tools(tools: list[Json]) -> list[Json]:
    return [tool | {"function": _printable(tool["function"])} for tool in tools]


def _printable(function: Json) -> Json:
    """The template joins these to strings: the description, and the default of a choice."""
    function, parameters = {"description": ""} | function, function.get("parameters", {})
    if not isinstance(properties := parameters.get("properties"), dict):
        return function
    printable = {key: _with_text_default(own) for key, own in properties.items()}
    return function | {"parameters": parameters | {"properties": printable}}


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def adapt_messages(messages: list[Json]) -> list[Json]:
    """The template reads only a system message that comes first."""
    rules = [message["content"] for message in messages if message["role"] == "system"]
    adapted = [{"role": "system", "content": "\n\n".join(rules)}] if rules else []
    turns: list[list[Json]] = []  # a message, and the results that follow it
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        elif message["role"] != "system":
            turns.append([message])
    for message, *results in turns:
        adapted += _call_by_call(message, results) if message.get("tool_calls") else [message, *results]
    return adapted


def _call_by_call(message: Json, results: list[Json]) -> list[Json]:
    """The template shows one call of a message, and credits a result to the call just before it."""
    calls, steps = message["tool_calls"], []
    places = {call.get("id"): place for place, call in enumerate(calls)}
    answers: list[list[Json]] = [[] for _ in calls]
    for place, result in enumerate(results):
        own = places.get(result.get("tool_call_id")) if len(places) == len(calls) else None
        answers[min(place, len(calls) - 1) if own is None else own].append(result)
    for call, answer in zip(calls, answers, strict=True):
        steps += [{"role": "assistant", "content": "", "tool_calls": [call]}, *answer]
    # It refuses a call that has both, and shows either as analysis.
    if thinking := "\n\n".join(filter(None, (message.get("reasoning"), message["content"]))):
        steps[0]["thinking"] = thinking
    return steps
