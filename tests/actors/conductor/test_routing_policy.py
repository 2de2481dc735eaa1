"""Signals, decisions and the session rule, with no server."""

import itertools
import tomllib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from greenroom.actors.conductor.conversation import read_conversation
from greenroom.actors.conductor.policy import Evidence, Standing, route
from greenroom.actors.conductor.sessions import Sessions
from greenroom.actors.conductor.signals import holds, measure_all
from greenroom.gateway.openai.requests import ChatBody
from greenroom.gateway.openai.translate import chat_request
from greenroom.gateway.wishes import NO_DEFAULTS, with_defaults
from greenroom.spec.auto import parse_auto
from greenroom.spec.checkpoint import GenerationDefaults
from greenroom.spec.conditions import evaluate, parse_condition
from greenroom.spec.languages import guess_language
from greenroom.transport.messages import Scope
from support.chat_models import tool

EXPRESSIONS = st.recursive(
    st.sampled_from("abc"),
    lambda inner: (
        inner.map("not {}".format)
        | inner.map("({})".format)
        | st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=8,
)
AUTO = parse_auto(
    tomllib.loads("""
    default = "small"
    encoder = "e"
    token_prices = { big = 4 }
    [signals]
    code = { type = "keywords", keywords = ["def"] }
    maths = { type = "similarity", examples = ["sum"], threshold = 0.3, beats = ["chat"] }
    chat = { type = "similarity", examples = ["hi"] }
    [decisions]
    maths = { when = "maths", model = "big", gain = 400 }
    code = { when = "code", model = "coder", priority = 1 }
    """)
)


def body(*texts, **fields):
    roles = itertools.cycle(["user", "assistant"])
    return msgspec.convert(
        {"messages": [{"role": next(roles), "content": t} for t in texts]} | fields, ChatBody
    )


def asking(*texts, **fields):
    request = chat_request(body(*texts, **fields), NO_DEFAULTS)
    return request, read_conversation(request)


@given(EXPRESSIONS, st.dictionaries(st.sampled_from("abc"), st.booleans()))
def test_a_condition_means_what_python_says_and_never_guesses(text, known):
    condition = parse_condition(text)
    early = evaluate(condition, known.get)
    for rest in itertools.product([False, True], repeat=3):
        values = dict(zip("abc", rest, strict=True)) | known
        assert evaluate(condition, values.get) == eval(text, {}, values)
        assert early in (None, eval(text, {}, values))


@pytest.mark.parametrize(
    ("signal", "text", "expected"),
    [
        ({"type": "keywords", "keywords": ["sum"]}, "A SUM.", True),
        ({"type": "keywords", "keywords": ["sum"]}, "In summer", False),
        ({"type": "keywords", "keywords": ["SQL"], "case_sensitive": True}, "sql", False),
        ({"type": "keywords", "keywords": ["c++", "how many"], "min_matches": 2}, "How\n many C++17", True),
        ({"type": "keywords", "keywords": ["a", "b"], "min_matches": 2}, "a a", False),
        ({"type": "keywords", "keywords": ["代码", "python"], "min_matches": 2}, "写python代码吧", True),
        ({"type": "keywords", "keywords": ["end"]}, "x " * 9000 + "end", True),
        ({"type": "length", "min_characters": 3, "max_characters": 4}, "four", True),
        ({"type": "length", "max_characters": 3}, "four", False),
        ({"type": "language", "languages": ["de"]}, "Wie spät ist es?", True),
        ({"type": "tools"}, "", True),
        ({"type": "tools", "names": ["shell"]}, "", False),
        ({"type": "tenant", "tenants": ["ann"]}, "", True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_signals(signal, text, expected):
    auto = parse_auto(
        {"default": "m", "signals": {"s": signal}, "decisions": {"d": {"when": "s", "model": "m"}}}
    )
    _, conversation = asking(text, tools=[tool("clock")])
    assert holds(auto, measure_all(auto, conversation, "ann"), "s") is expected


def test_languages():
    texts = {
        "en": "Tell me what the weather is like.",
        "fr": "Quelle est la capitale du Pérou ?",
        "es": "¿Cuál es el río más largo del mundo?",
        "it": "Perché il cielo è blu?",
        "pt": "Você pode escrever um poema?",
        "nl": "Hoe laat is het?",
        "ru": "Напиши код на Python",
        "zh": "用Python写一个函数",
        "ja": "東京の天気は？",
        "und": "12 + 7",
    }
    assert {code: guess_language(text) for code, text in texts.items()} == {code: code for code in texts}


def test_priority_decides_and_the_encoder_is_needed_only_if_it_could():
    assert route(AUTO, Evidence({"code": 1})).model == "coder"
    assert route(AUTO, Evidence({"code": 0})) is None
    for maths, chat, model in (
        (0.4, 0.2, "big"),
        (0.4, 0.5, "small"),
        (0.2, 0.1, "small"),
        (None, None, "small"),
    ):
        assert route(AUTO, Evidence({"code": 0, "maths": maths, "chat": chat})).model == model


@pytest.mark.parametrize(
    ("warm", "verdict"),
    [({"small": 99}, "switched"), ({"small": 100}, "stayed"), ({"small": 500, "big": 450}, "switched")],
)
def test_a_switch_must_gain_more_than_its_price(warm, verdict):
    evidence = Evidence({"code": 0, "maths": 0.9, "chat": 0.0}, Standing("small", False, warm))
    assert route(AUTO, msgspec.json.decode(msgspec.json.encode(evidence), type=Evidence)).verdict == verdict


def test_a_prefix_is_warm_only_for_its_own_session_history_and_while():
    sessions = Sessions(idle_s=10)
    sessions.note(*asking("a" * 400, prompt_cache_key="k"), "small", 0)
    request, conversation = asking("a" * 400, "b" * 400, "c" * 400, prompt_cache_key="k")
    assert 200 <= sessions.standing(request, conversation, 9).warm_tokens["small"] < 220
    assert sessions.standing(request, conversation, 11) is None
    for scope in (Scope("other"), Scope(salt="other")):
        assert sessions.standing(msgspec.structs.replace(request, scope=scope), conversation, 1) is None
    assert sessions.standing(*asking("edited", "b", "c", prompt_cache_key="k"), 1).warm_tokens == {"small": 0}


def test_tool_loops_that_share_a_session_key_keep_their_own_models_for_ever():
    sessions, fields = Sessions(idle_s=10), {"prompt_cache_key": "k", "tools": [tool("clock")]}
    for model in ("small", "big"):
        sessions.note(*asking(model, **fields), model, 0)
    for model in ("small", "big"):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]}
        messages = [{"role": "user", "content": model}, call, {"role": "tool", "content": "3"}]
        assert sessions.standing(*asking(messages=messages, **fields), 1e6) == Standing(model, True, {})


def test_a_loop_whose_prompt_was_edited_does_not_follow_a_side_request_of_its_session():
    sessions, fields = Sessions(idle_s=10), {"prompt_cache_key": "k", "tools": [tool("clock")]}
    sessions.note(*asking("It is 9:00. Wake me", **fields), "big", 0)
    sessions.note(*asking("Give this chat a title", prompt_cache_key="k"), "small", 1)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]}
    messages = [{"role": "user", "content": "It is 9:01. Wake me"}, call, {"role": "tool", "content": "3"}]
    assert sessions.standing(*asking(messages=messages, **fields), 2).model == "big"


@pytest.mark.parametrize(
    "fields", [{}, {"temperature": 0.3, "top_k": -1, "top_p": 1.0, "min_p": 0.0, "max_tokens": 3}]
)
def test_defaults_filled_in_late_are_those_filled_in_at_once(fields):
    defaults, asked = GenerationDefaults(1e-6, -1, 0.5, 0.1, 1.3, 77), body("Hi", seed=1, **fields)
    early, late = chat_request(asked, defaults), with_defaults(chat_request(asked, NO_DEFAULTS), defaults)
    assert msgspec.structs.replace(late, request_id=early.request_id) == early
