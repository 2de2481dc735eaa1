"""/v1/messages, through the anthropic SDK."""

from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message

from support.server import PATIENCE_S
from support.two_tenants import serve_two_tenants

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "extra_body": {"temperature": 0}}
SHORT = GREEDY | {"max_tokens": 12}
ROOMY = GREEDY | {"max_tokens": 300}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "input_schema": CITY, "strict": True}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
CONTEXT = 1024


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    yield from serve_two_tenants(tiny, tmp_path_factory, "--max-model-len", CONTEXT)


@pytest.fixture(scope="module")
def client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=PATIENCE_S)


def chat(server, messages, **extra):
    create = server.client.chat.completions.create
    return create(model="tiny", messages=messages, temperature=0, max_tokens=12, extra_body=extra)


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_is_the_chat_answer_whole_or_streamed(server, client):
    expected = chat(server, [{"role": "system", "content": "Be brief."}, *HELLO])
    whole = client.messages.create(**SHORT, system="Be brief.", messages=HELLO)
    Message.model_validate(whole.to_dict())
    with client.messages.stream(**SHORT, system=[{"type": "text", "text": "Be brief."}], messages=HELLO) as s:
        text, streamed = "".join(s.text_stream), s.get_final_message()
    for message in (whole, streamed):
        assert [block.text for block in message.content] == [text] == [expected.choices[0].message.content]
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 12)
        assert prompt_tokens(message) == expected.usage.prompt_tokens


def test_a_stop_sequence_is_reported(client):
    text = client.messages.create(**SHORT, messages=HELLO).content[0].text
    stop = next(character for character in text[1:] if character.isascii() and character != text[0])
    message = client.messages.create(**SHORT, messages=HELLO, stop_sequences=[stop])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
    assert message.content[0].text == text.partition(stop)[0]


def test_a_final_assistant_message_is_continued(server, client):
    messages = [*HELLO, {"role": "assistant", "content": "The work"}]
    expected = chat(server, messages, continue_final_message=True).choices[0].message.content
    assert client.messages.create(**SHORT, messages=messages).content[0].text == expected


def test_max_tokens_may_exceed_the_context(client):
    def count(text):
        messages = [{"role": "user", "content": text}]
        return client.messages.count_tokens(model="tiny", messages=messages).input_tokens

    text = "~" * (CONTEXT - count("") - 3)
    message = client.messages.create(**GREEDY, max_tokens=32000, messages=[{"role": "user", "content": text}])
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 3)
    assert count(text * 2) > CONTEXT
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**SHORT, messages=[{"role": "user", "content": text * 2}])


def test_no_tokens_fills_the_cache(client):
    asked = GREEDY | {"system": "Remember this. " * 9, "messages": HELLO}
    first = client.messages.create(**asked, max_tokens=0)
    assert (first.content, first.stop_reason, first.usage.output_tokens) == ([], "max_tokens", 0)
    assert client.messages.create(**asked, max_tokens=1).usage.cache_read_input_tokens > 32


def test_the_helper_parses_structured_output(client):
    assert isinstance(client.messages.parse(**ROOMY, messages=HELLO, output_format=Trip).parsed_output, Trip)


def test_a_tool_loop(client):
    one_call = {"type": "any", "disable_parallel_tool_use": True}
    with client.messages.stream(**ROOMY, messages=HELLO, tools=[WEATHER], tool_choice=one_call) as stream:
        first = stream.get_final_message()
    [call] = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "weather")
    assert call.input["city"] in ("Oslo", "Lima")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    messages = [
        *HELLO,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    asked = {"messages": messages, "tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}}
    second = client.messages.create(**ROOMY, **asked)
    assert second.content[0].input["city"] in ("Oslo", "Lima")
    assert second.content[0].id != call.id
    assert second.usage.cache_read_input_tokens > 0
    counted = client.messages.count_tokens(model="tiny", **asked).input_tokens
    assert counted == prompt_tokens(second) > prompt_tokens(first)


def test_a_coding_agent_hits_its_own_tenant_s_cache_despite_its_billing_header(client):
    def ask(client, nonce):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={nonce};"},
            {"type": "text", "text": "You write code. " * 9, "cache_control": {"type": "ephemeral"}},
        ]
        with client.beta.messages.stream(
            **SHORT,
            system=system,
            messages=HELLO,
            tools=[SEARCH],
            metadata={"user_id": "someone"},
            thinking={"type": "enabled", "budget_tokens": 31999},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["context-management-2025-06-27"],
        ) as stream:
            return stream.get_final_message()

    first, second = ask(client, "1a"), ask(client, "2b3c")
    assert first.usage.cache_read_input_tokens == 0
    assert second.usage.input_tokens <= 16 < prompt_tokens(second) == first.usage.input_tokens
    assert second.context_management.applied_edits == []
    assert ask(client.with_options(api_key="other"), "1a").usage.cache_read_input_tokens == 0


def test_errors_have_anthropic_s_shape(client):
    with pytest.raises(anthropic.AuthenticationError) as wrong_key:
        client.with_options(api_key="wrong").messages.create(**SHORT, messages=HELLO)
    with pytest.raises(anthropic.NotFoundError) as wrong_model:
        client.messages.count_tokens(model="other", messages=HELLO)
    for refusal, kind in ((wrong_key, "authentication_error"), (wrong_model, "not_found_error")):
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)


def holding(role, block):
    return {"messages": [{"role": role, "content": [block]}]}


USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
BAD_FORMAT = {"type": "json_schema", "schema": {"type": "thing"}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"top_p": 2}, "top_p"),
        ({"stop": ["a"]}, "stop_sequences"),
        ({"container": "container_1"}, "container"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"messages": []}, "messages"),
        (holding("user", {"type": "image", "source": {}}), "messages[0].content[0].type"),
        (holding("user", USE), "messages[0]"),
        (holding("assistant", USE), "messages"),
        ({"thinking": {"type": "deeply"}}, "thinking.type"),
        ({"tools": [{"name": "a"}]}, "tools[0]"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"output_config": {"format": BAD_FORMAT}}, "output_config.format"),
        ({"output_format": BAD_FORMAT}, "output_format"),
    ],
)
def test_bad_input_is_refused_by_name(client, fields, named):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(model="tiny", max_tokens=1, messages=HELLO, extra_body=fields)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    assert f"`{named}`" in refusal.value.body["error"]["message"]
