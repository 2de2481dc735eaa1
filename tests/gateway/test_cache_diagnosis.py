"""From two requests to a diagnosis, with invented tokens, so that each case names where they diverge."""

import json

import pytest
from msgspec.structs import replace
from openai.types.responses.response import PromptCacheDiagnostics
from pydantic import TypeAdapter

from greenroom.actors.tokenizer.fingerprint import Fingerprinter
from greenroom.gateway.bodies import parse_body
from greenroom.gateway.openai.requests import ChatBody, CompletionBody
from greenroom.gateway.openai.translate import chat_request, completion_request
from greenroom.gateway.responses.names import ResponseNames
from greenroom.gateway.responses.requests import ResponseBody
from greenroom.gateway.responses.tools import ToolSet
from greenroom.gateway.responses.translate import chat_body, chat_messages, outline
from greenroom.gateway.sessions.changes import Names
from greenroom.gateway.sessions.diagnosis import diagnose
from greenroom.gateway.sessions.history import Remembered
from greenroom.spec.checkpoint import GenerationDefaults

FINGERPRINTER = Fingerprinter("{{ m.reasoning_content }} {{ enable_thinking }} {{ verbosity }} {{ persona }}")
SDK = TypeAdapter(PromptCacheDiagnostics)
TOKENS = list(range(100))
HIT = {"type": "cache_hit"}


def diverging(at, length=120):
    return TOKENS[:at] + [-1] * (length - at)


def remember(fields, tokens, model="m", salt=b""):
    data, defaults = json.dumps(fields).encode(), GenerationDefaults()
    if "input" in fields:
        body = parse_body(data, ResponseBody)
        messages, tools = chat_messages(body.input), ToolSet(body.tools)
        request = chat_request(chat_body(body, messages, tools), defaults)
        request = replace(request, outline=outline(body.instructions, messages))
        names = ResponseNames(body, 0, tools)
    elif "messages" in fields:
        body = parse_body(data, ChatBody)
        request, names = chat_request(body, defaults), Names(body.chat_template_kwargs)
    else:
        request, names = completion_request(parse_body(data, CompletionBody), defaults), Names()
    return Remembered("id", model, salt, FINGERPRINTER.fingerprint(request, tokens, 16), 0.0), names


def compare(old, new, tokens=None, cached=32, **scope):
    current, names = remember(new, tokens or diverging(40), **scope)
    told = diagnose(remember(old, TOKENS)[0], current, cached, names)
    SDK.validate_python(told)
    return told


def say(role, text):
    return {"role": role, "content": text}


def call(arguments):
    return {"type": "function_call", "call_id": "1", "name": "f", "arguments": arguments}


def thought(text):
    return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}


def function(name, description=""):
    return {"type": "function", "name": name, "description": description}


def tools(description=""):
    members = [function("f"), function("g", description)]
    return [{"type": "web_search"}, function("a"), {"type": "namespace", "name": "n", "tools": members}]


ITEMS = [
    say("system", "é\n\nrule"),
    say("developer", "rule"),
    say("user", "question"),
    thought("hm"),
    say("assistant", "look"),
    call("{}"),
    call("{}"),
    {"type": "function_call_output", "call_id": "1", "output": "found"},
]
RESPONSE = {"instructions": "secret words", "input": ITEMS, "tools": tools()}
CHAT = {"messages": [say("system", "rule"), say("user", "question")]}


@pytest.mark.parametrize("instructions", [None, "Be brief."])
def test_each_input_item_is_named_though_a_message_joins_several(instructions):
    edits = [say("system", "x"), say("developer", "x"), say("user", "x"), thought("x"), say("assistant", "x")]
    old = RESPONSE | {"instructions": instructions}
    for index, item in enumerate([*edits, call("x"), call("x"), ITEMS[-1] | {"output": "x"}]):
        told = compare(old, old | {"input": [*ITEMS[:index], item, *ITEMS[index + 1 :]]})
        assert (told["param"], told["also_changed"]) == (f"input[{index}]", [])


@pytest.mark.parametrize(
    ("old", "change", "reason", "param"),
    [
        (RESPONSE, {"instructions": "other"}, "input", "instructions"),
        (RESPONSE, {"instructions": None}, "input", "instructions"),
        (RESPONSE, {"input": "text"}, "input", "input"),
        (RESPONSE, {"input": ITEMS[:3]}, "input", "input"),
        (RESPONSE, {"tools": tools("new")}, "tools", "tools[2].tools[1]"),
        (RESPONSE, {"reasoning": {"effort": "low"}}, "reasoning_effort", "reasoning.effort"),
        (RESPONSE, {"text": {"verbosity": "low"}}, "verbosity", "text.verbosity"),
        (CHAT, {"messages": [say("system", "rule"), say("user", "x")]}, "input", "messages[1]"),
        (CHAT, {"messages": CHAT["messages"][:1]}, "input", "messages[1]"),
        (CHAT, {"reasoning_effort": "none"}, "reasoning_effort", "reasoning_effort"),
        (CHAT, {"chat_template_kwargs": {"persona": 1}}, "input", "chat_template_kwargs.persona"),
        (
            CHAT | {"chat_template_kwargs": {"enable_thinking": True}},
            {"chat_template_kwargs": {}},
            "reasoning_effort",
            "chat_template_kwargs.enable_thinking",
        ),
        (CHAT, {"chat_template_kwargs": {"unread": 1}}, "input", "chat_template"),
        (CHAT, {"add_special_tokens": True}, "input", "add_special_tokens"),
        (CHAT | {"truncate_prompt_tokens": 100}, {}, "input", "truncate_prompt_tokens"),
        ({"prompt": "a"}, {"prompt": "b"}, "input", "prompt"),
        ({"prompt": "a"}, {"add_special_tokens": False}, "input", "add_special_tokens"),
    ],
)
def test_a_change_is_named_as_the_client_wrote_it(old, change, reason, param):
    told = compare(old, old | change)
    assert (told["reason"], told["param"], told["also_changed"]) == (f"{reason}_changed", param, [])
    counts = ("diverged_at_token", "cache_missed_tokens", "comparison_reusable_tokens", "evicted_tokens")
    assert [told[name] for name in counts] == [32, 64, 96, 0]


def test_a_removed_tool_keeps_its_name_and_other_changes_are_listed():
    told = compare(RESPONSE, RESPONSE | {"tools": tools()[:2], "instructions": "other"})
    assert (told["param"], told["name"], told["previous_name"]) == ("tools", None, "n.f")
    assert told["also_changed"] == ["instructions"]


def test_requests_of_different_routes_can_be_compared():
    kinds = {"input[0]": RESPONSE | {"tools": [], "instructions": None}, "prompt": {"prompt": "a"}}
    for param, new in kinds.items():
        assert compare(CHAT, new)["param"] == param
    assert compare({"prompt": "a"}, CHAT)["param"] == "messages[0]"


def test_another_salt_or_model_is_all_that_is_told():
    changed = RESPONSE | {"tools": []}
    for scope, param in (({"salt": b"other"}, "cache_salt"), ({"model": "other"}, "model")):
        told = compare(RESPONSE, changed, cached=0, **scope)
        assert told == compare(RESPONSE, RESPONSE, diverging(100), cached=0, **scope)
        assert (told["param"], told["diverged_at_token"]) == (param, 0)


def test_a_next_turn_may_rewrite_the_end_of_the_prompt_but_an_edit_may_not():
    longer = {"messages": [*CHAT["messages"], say("assistant", "x")]}
    assert compare(CHAT, longer, diverging(100), cached=96) == HIT
    assert compare(CHAT, longer, diverging(94), cached=80) == HIT
    assert compare(CHAT, longer, diverging(94), cached=16)["cause"] == "evicted"
    assert compare(CHAT, longer, diverging(70), cached=64)["param"] == "chat_template"
    edited = {"messages": [say("system", "rule"), say("user", "x")]}
    assert compare(CHAT, edited, diverging(94), cached=80)["param"] == "messages[1]"


def test_eviction_is_counted_apart_from_divergence():
    assert compare(CHAT, CHAT, TOKENS[:64], cached=48) == HIT
    same = compare(CHAT, CHAT, TOKENS, cached=16)
    assert (same["type"], same["cause"], same["evicted_tokens"]) == ("unavailable", "evicted", 80)
    both = compare(CHAT, CHAT, cached=16)
    assert (both["cause"], both["evicted_tokens"], both["cache_missed_tokens"]) == ("diverged", 16, 80)


def test_a_fingerprint_holds_no_text_but_names():
    kept = remember(RESPONSE | {"tools": tools("described")}, TOKENS)[0].fingerprint
    assert not any(word in kept for word in (b"secret", b"question", b"found", b"described"))
