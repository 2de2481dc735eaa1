"""A caller's mistake is a 4xx that names the field, and nobody else notices it."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.gateway.bodies import MAX_BODY_BYTES
from greenroom.gateway.openai.requests import ChatBody, CompletionBody
from support.checkpoints import VOCAB_SIZE

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of /v1/completions

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {TEXT: {"prompt": "the work"}, CHAT: {"messages": [{"role": "user", "content": "the work"}]}}
DEEP = json.loads("[" * 100 + "]" * 100)
TOOL = {"type": "function", "function": {"name": "f"}}

# In each, the first field is the one at fault.
BAD_ANYWHERE = [
    {"model": 5},
    {"temperature": -1},
    {"temperature": "hot"},
    {"temperature": 10**400},
    {"top_p": 0},
    {"top_p": 1.5},
    {"top_k": -2},
    {"top_k": 2**40},
    {"min_p": 2},
    {"repetition_penalty": 0},
    {"presence_penalty": 3},
    {"frequency_penalty": -3},
    {"seed": 1.5},
    {"n": 0},
    {"n": 129},
    {"best_of": 2},
    {"max_tokens": 0},
    {"max_tokens": -1},
    {"max_tokens": True},
    {"max_tokens": 4096},
    {"max_completion_tokens": 0},
    {"max_completion_tokens": 4096, "max_tokens": 5},
    {"min_tokens": 6, "max_tokens": 5},
    {"min_tokens": 4096},
    {"stop": [1]},
    {"stop": "x" * 1025},
    {"stop": ["x"] * 257},
    {"stop_token_ids": [VOCAB_SIZE]},
    {"stop_token_ids": list(range(VOCAB_SIZE)), "min_tokens": 1},
    {"logit_bias": {"word": 1}},
    {"logit_bias": {"-1": 1}},
    {"logit_bias": {str(VOCAB_SIZE): 1}},
    {"logit_bias": {"5": 101}},
    {"prompt_logprobs": 21},
    {"truncate_prompt_tokens": 0},
    {"priority": 2**64},
    {"cache_salt": 5},
    {"stream": "yes"},
    {"stream_options": {"include_usage": "yes"}},
    {"temprature": 1},
    {"stream_options": {"include_usgae": True}},
    {"tool_choice": "required"},
    {"guided_json": {"type": "object"}},
    {"functions": [{"name": "f"}]},
    {"length_penalty": 2},
    {"response_format": {"type": "json_schema"}},
    {"response_format": {"type": "structural_tag"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"items": DEEP}}}},
    {"structured_outputs": {"regex": "("}},
    {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    {"structured_outputs": {"regex": "a" * (2**20 + 1)}},
    {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}},
    {"structured_outputs": {"json": "{"}},
    {"structured_outputs": {"json": json.dumps({"items": DEEP})}},
    {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
]
BAD_PROMPTS = [None, "", [], [[]], 5, [1.5], [-1], [VOCAB_SIZE], [2**70], [5, "x"], ["x", ""], ["x"] * 1025]
BAD_PROMPTS += [[5] * 4096, "世" * 2000, "x" * 1_000_000]
BAD_MESSAGES = [
    None,
    [],
    "Hi",
    [{"role": "user", "content": ""}] * 16385,
    [{"content": "Hi"}],
    [{"role": "user"}],
    [{"role": "wizard", "content": "Hi"}],
    [{"role": "user", "content": 5}],
    [{"role": "user", "content": "世" * 2000}],
    [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
    [{"role": "user", "content": "Hi", "images": ["x"]}],
    [{"role": "assistant", "function_call": {"name": "f"}}],
    [{"role": "assistant", "tool_calls": [{"function": DEEP}]}],
    [
        {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "f", "arguments": json.dumps({"a": DEEP})}}],
        }
    ],
]
TOO_MANY = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "f"}}] * 1025}
BAD = [(path, fields) for path in GOOD for fields in BAD_ANYWHERE]
BAD += [(TEXT, {"prompt": prompt}) for prompt in BAD_PROMPTS]
BAD += [(CHAT, {"messages": messages}) for messages in BAD_MESSAGES]
BAD += [
    (TEXT, {"logprobs": 21}),
    (TEXT, {"suffix": "x"}),
    (TEXT, {"prompt_logprobs": 20, "n": 128, "prompt": [[5] * 250] * 8}),
    (TEXT, {"logit_bias": dict.fromkeys(range(400), 1), "prompt": ["x"] * 1000}),
    (TEXT, {"tools": [TOOL]}),
    (CHAT, {"tools": [TOOL, TOOL]}),
    (CHAT, {"tools": [{"function": {"name": "two words"}}]}),
    (CHAT, {"tools": [{"function": {"name": "f\n"}}]}),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [TOOL]}),
    (CHAT, {"tool_choice": {"type": "allowed_tools", "allowed_tools": TOO_MANY}, "tools": [TOOL]}),
    (CHAT, {"chat_template_kwargs": {"tools": []}}),
    (CHAT, {"top_logprobs": 2}),
    (CHAT, {"top_logprobs": 21, "logprobs": True}),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}),
    (CHAT, {"chat_template_kwargs": {"messages": []}}),
    (CHAT, {"chat_template_kwargs": {"x": DEEP}}),
]


def check_refusal(reply, status, param):
    assert reply[0] == status, reply
    error = reply[1]["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert (error["type"], error["param"]) == ("invalid_request_error", param), error
    assert param is None or f"`{param}" in error["message"]


@contextlib.contextmanager
def neighbour(server):
    """Streams one request again and again during the block. Its answer must never change."""

    def stream():
        fields = {"prompt": "the work", "max_tokens": 200, "seed": 1, "extra_body": {"ignore_eos": True}}
        chunks = server.client.completions.create(model=server.model, stream=True, logprobs=0, **fields)
        choices = [choice for chunk in chunks for choice in chunk.choices]
        logprobs = [value for choice in choices for value in choice.logprobs.token_logprobs]
        return "".join(choice.text for choice in choices), logprobs

    def repeat():
        while True:
            assert stream() == expected
            if done.is_set():
                return

    expected, done = stream(), threading.Event()
    with ThreadPoolExecutor() as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        repeating.result()


@pytest.mark.parametrize("stream", [False, True])
def test_each_mistake_names_its_field_and_disturbs_nobody(server, stream):
    with neighbour(server):
        for path, fields in BAD:
            check_refusal(
                server.post(path, GOOD[path] | {"stream": stream} | fields), 400, next(iter(fields))
            )


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "x", "top_p": NaN}',
    ],
)
def test_a_body_that_is_no_json_object(server, body):
    check_refusal(server.post(TEXT, body), 400, None)


def test_nesting_of_any_depth(server):
    for depth in (*range(900, 1010, 3), 100_000):
        start = b'{"messages": [{"role": "user", "content": "x"}], "chat_template_kwargs": {"x": '
        assert server.post(CHAT, start + b"[" * depth + b"]" * depth + b"}}")[0] == 400


def test_wrong_routes_models_and_sizes(server):
    check_refusal(server.get("/v1/nothing"), 404, None)
    check_refusal(server.get(TEXT), 405, None)
    check_refusal(server.get("/v1/models/other"), 404, "model")
    check_refusal(server.post(TEXT, b" " * (MAX_BODY_BYTES + 1)), 413, None)


def test_a_wrong_route_is_refused_in_the_shape_of_its_dialect(server):
    for path, status, kind in [
        ("/v1/messages", 405, "invalid_request_error"),
        ("/v1/messages/count_tokens", 405, "invalid_request_error"),
        ("/v1/messages/batches", 404, "not_found_error"),
    ]:
        got, reply = server.get(path)
        assert (got, reply["type"], reply["error"]["type"]) == (status, "error", kind)
    check_refusal(server.get("/v1/messages2"), 404, None)


def test_the_sdk_raises_before_a_stream_starts(server):
    with pytest.raises(openai.NotFoundError, match="tiny"):
        server.client.completions.create(model="other", prompt="x", stream=True)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens"):
        server.client.completions.create(model="tiny", prompt=[5] * 5000, stream=True)


def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "me", "stop": ""}
    assert server.post(CHAT, GOOD[CHAT] | idle | {"max_tokens": 1, "seed": None, "audio": None})[0] == 200


EDGES = st.sampled_from([0, 1, -1, 2, 20, 2**31 - 1, 2**31, -(2**63), 2**64, 1e-320, 1e-40, 1e-6, 1e6, 1e308])
JUNK = st.recursive(
    st.none() | st.booleans() | EDGES | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
TOKENS = st.integers(0, VOCAB_SIZE - 1)
WORDS = st.text(min_size=1, max_size=30)
SWITCHES = ("stream", "echo", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens")
# Valid values, extremes included, since only those get as far as the kernels.
VALID = dict.fromkeys((*SWITCHES, "return_token_ids", "add_special_tokens"), st.booleans()) | {
    "n": st.integers(1, 3),
    "min_tokens": st.integers(0, 2),
    "seed": st.integers(),
    "temperature": st.floats(0, 1e6) | st.just(1e-5),
    "top_k": st.integers(-1, 2**31 - 1),
    "top_p": st.floats(0, 1, exclude_min=True) | st.just(1e-320),
    "min_p": st.floats(0, 1),
    "repetition_penalty": st.floats(1e-6, 1e6),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "logit_bias": st.dictionaries(TOKENS, st.floats(-100, 100), max_size=4),
    "stop": st.lists(st.text(max_size=2), max_size=3),
    "stop_token_ids": st.lists(TOKENS, max_size=4),
    "truncate_prompt_tokens": st.sampled_from([-1, 1, 5, 2**31 - 1]),
    "prompt_logprobs": st.integers(0, 20),
    "priority": st.integers(-(2**31), 2**31 - 1),
    "cache_salt": st.text(max_size=3),
    "stream_options": st.just({"include_usage": True, "continuous_usage_stats": True}),
}
ONE_PROMPT = WORDS | st.lists(TOKENS, min_size=1, max_size=100)
MESSAGE = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "tool"]), "content": WORDS})
OWN_FIELDS = {
    TEXT: {
        "prompt": ONE_PROMPT | st.lists(ONE_PROMPT, min_size=1, max_size=3),
        "logprobs": st.integers(0, 20),
    },
    CHAT: {
        "messages": st.lists(MESSAGE, min_size=1, max_size=3),
        "logprobs": st.booleans(),
        "continue_final_message": st.booleans(),
    },
}


@pytest.mark.parametrize(("path", "kind"), [(TEXT, CompletionBody), (CHAT, ChatBody)])
@settings(max_examples=120)
@given(data=st.data())
def test_no_body_causes_a_server_error(server, path, kind, data):
    required = OWN_FIELDS[path] | {"max_tokens": st.integers(2, 6)}
    body = data.draw(st.fixed_dictionaries(required, optional=VALID))
    junk = data.draw(st.dictionaries(st.sampled_from(kind.__struct_fields__), JUNK, max_size=2))
    assert server.post(path, body)[0] == 200
    status, reply = server.post(path, body | junk)
    assert status in (200, 400, 404), reply
    if isinstance(reply, str):
        assert reply.endswith("data: [DONE]\n\n") and 'data: {"error"' not in reply
