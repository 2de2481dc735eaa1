import json

import pytest

from greenroom.gateway.anthropic.requests import MessagesBody
from greenroom.gateway.anthropic.translate import message_request
from greenroom.gateway.bodies import parse_body
from greenroom.gateway.openai.requests import ChatBody, CompletionBody
from greenroom.gateway.openai.translate import chat_request, completion_request
from greenroom.gateway.responses.requests import ResponseBody
from greenroom.gateway.responses.tools import ToolSet
from greenroom.gateway.responses.translate import chat_body, chat_messages
from greenroom.spec.checkpoint import GenerationDefaults
from greenroom.transport.messages import Session

HELLO = [{"role": "user", "content": "Hello"}]
UNREADABLE = [7, 1.5, True, "", [], ["30m"], {}, {"a": 1}]


def response_request(body, defaults):
    return chat_request(chat_body(body, chat_messages(body.input), ToolSet([])), defaults)


ROUTES = {
    "chat": (ChatBody, chat_request, {"messages": HELLO}),
    "completions": (CompletionBody, completion_request, {"prompt": "Hello"}),
    "messages": (MessagesBody, message_request, {"messages": HELLO, "max_tokens": 1}),
    "responses": (ResponseBody, response_request, {"input": "Hello"}),
}


def request(route, **fields):
    kind, translate, least = ROUTES[route]
    given = least | {f"prompt_cache_{name}": value for name, value in fields.items()}
    return translate(parse_body(json.dumps(given).encode(), kind), GenerationDefaults())


@pytest.mark.parametrize("route", ROUTES)
def test_the_time_to_live_is_the_ttl_or_else_the_retention(route):
    for ttl, retention, seconds in [
        ("90s", None, 90),
        ("30m", "24h", 1800),
        ("1.5h", None, 5400),
        ("0s", "24h", 0),
        ("7d", None, 86400),
        (None, "24h", 86400),
        ("soon", "12h", 43200),
        ("-5m", "in_memory", None),
        ("9" * 5000 + "s", 300, None),
        (None, None, None),
    ]:
        made = request(route, key="k", options={"ttl": ttl, "mode": "any"}, retention=retention)
        assert made.session == Session("k", seconds)


@pytest.mark.parametrize("route", ROUTES)
def test_an_unreadable_key_opens_no_session_and_costs_no_fingerprint(route):
    for value in UNREADABLE:
        made = request(route, key=value, retention=value)
        assert (made.session, made.outline) == (None, None)


@pytest.mark.parametrize("route", ["chat", "completions", "messages"])
def test_unreadable_options_are_absent(route):
    for value in UNREADABLE:
        for options in (value, {"ttl": value, "prewarm": [value], "other": value}):
            made = request(route, key="k", options=options)
            assert (made.session, made.prewarm) == (Session("k"), False)


def test_long_keys_are_bounded_and_stay_apart():
    first, second = (request("chat", key="é" * 9000 + end).session.key for end in "ab")
    assert first != second and len(first) < 80
    assert request("chat", key=first).session.key != first
