"""Prewarming and cache diagnostics, through the openai SDK, which validates every reply strictly."""

import json
import random

import openai
import pytest

from support.server import PATIENCE_S
from support.two_tenants import serve_two_tenants

BLOCK = 16
FILLER = " the work of the licence" * 10
TEXTS = random.Random(0)
PREWARM = {"prompt_cache_options": {"prewarm": True}}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """Its cache holds little more than one prompt of full length."""
    yield from serve_two_tenants(tiny, tmp_path_factory, "--max-model-len", 1024, "--kv-cache-size", "300KB")


def connect(server, key):
    options = {"max_retries": 0, "timeout": PATIENCE_S, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, **options)


@pytest.fixture(scope="module")
def client(server):
    return connect(server, "unused")


def fresh():
    """A text that nothing has cached."""
    return TEXTS.randbytes(8).hex() + FILLER


def user(text):
    return {"role": "user", "content": text}


def respond(client, after=None, **fields):
    options = {"prompt_cache_options": {"comparison_response_id": after.id}} if after else {}
    return client.responses.create(model="tiny", max_output_tokens=2, temperature=0, **options, **fields)


def cacheable(tokens):
    return (tokens - 1) // BLOCK * BLOCK


@pytest.mark.parametrize("stream", [False, True])
def test_a_prewarmed_response_is_empty_and_its_prompt_is_cached(client, stream):
    text = fresh()
    warm = respond(client, input=text, stream=stream, **PREWARM)
    if stream:
        *opening, last = warm
        assert [event.type for event in opening] == ["response.created", "response.in_progress"]
        warm = last.response
    assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
    real = respond(client, warm, input=text)
    assert real.usage.input_tokens_details.cached_tokens == cacheable(warm.usage.input_tokens) > 0
    assert real.prompt_cache_diagnostics.to_dict() == {"type": "cache_hit"}


def test_a_request_that_must_call_a_tool_can_be_prewarmed(client):
    tool = {"type": "function", "name": "f", "parameters": {"const": {"n": 10**30}}, "strict": False}
    tools = [tool, {"type": "function", "name": "g", "parameters": None, "strict": False}]
    warm = respond(
        client, input=fresh(), tools=tools, tool_choice={"type": "function", "name": "g"}, **PREWARM
    )
    assert (warm.status, warm.output) == ("completed", [])


def test_instructions_alone_can_be_prewarmed(client):
    rules = fresh()
    real = respond(client, respond(client, instructions=rules, **PREWARM), instructions=rules, input=FILLER)
    assert real.usage.input_tokens_details.cached_tokens > 0
    assert real.prompt_cache_diagnostics.type == "cache_hit"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_prewarming_makes_the_prompt_of_the_real_request(server, chat, stream):
    api = server.client.chat.completions if chat else server.client.completions
    text = fresh() + FILLER
    asked = {"model": "tiny", "max_tokens": 960, "n": 2}
    asked |= {"messages": [user(text)]} if chat else {"prompt": text}
    extras = {"truncate_prompt_tokens": -1, "min_tokens": 1, "cache_salt": text[:16]}
    if stream:
        *chunks, warm = api.create(
            **asked, extra_body=extras | PREWARM, stream=True, stream_options={"include_usage": True}
        )
        choices = [choice for chunk in chunks for choice in chunk.choices]
        texts = [choice.delta.content if chat else choice.text for choice in choices]
    else:
        choices = (warm := api.create(**asked, extra_body=extras | PREWARM)).choices
        texts = [choice.message.content if chat else choice.text for choice in choices]
    assert (texts, {choice.finish_reason for choice in choices}) == (["", ""], {"length"})
    assert (warm.usage.prompt_tokens, warm.usage.completion_tokens) == (64, 0)
    real = api.create(**asked | {"n": 1}, stop=list(" aeiot"), extra_body=extras)
    assert real.usage.prompt_tokens_details.cached_tokens == cacheable(64)


def test_messages_take_the_same_fields(server):
    def send(**fields):
        body = {"messages": [user(text)], "max_tokens": 2, "prompt_cache_key": "k"} | fields
        with server.open("/v1/messages", body, {"x-api-key": "unused"}) as response:
            return json.load(response)

    text = fresh()
    warm = send(prompt_cache_retention="24h", **PREWARM)
    assert (warm["content"], warm["stop_reason"]) == ([], "max_tokens")
    assert send()["usage"]["cache_read_input_tokens"] == cacheable(warm["usage"]["input_tokens"])


def test_a_next_turn_is_a_hit_and_an_edit_is_named(client):
    items = [user(fresh()), {"role": "assistant", "content": "Yes"}, user(FILLER)]
    first = respond(client, input=items)
    second = respond(client, first, previous_response_id=first.id, input=FILLER, store=False)
    assert second.prompt_cache_diagnostics.type == "cache_hit"
    created, *_, last = respond(client, second, input=[*items[:2], user(fresh())], stream=True)
    told, cached = (
        last.response.prompt_cache_diagnostics,
        last.response.usage.input_tokens_details.cached_tokens,
    )
    assert created.response.prompt_cache_diagnostics == told
    assert (told.type, told.reason, told.param) == ("cache_miss", "input_changed", "input[2]")
    assert (told.diverged_at_token, told.comparison_id, told.evicted_tokens) == (cached, second.id, 0)
    assert told.comparison_reusable_tokens == second.usage.input_tokens // BLOCK * BLOCK
    assert told.cache_missed_tokens == cacheable(last.response.usage.input_tokens) - cached


def test_an_evicted_prompt_is_told_from_a_changed_one(client):
    text = fresh()
    first = respond(client, input=text)
    for token in (10, 11, 12):
        client.completions.create(model="tiny", prompt=[token] * 1000, max_tokens=1)
    told = respond(client, first, input=text).prompt_cache_diagnostics
    assert (told.type, told.cause) == ("unavailable", "evicted")
    assert told.evicted_tokens == told.cache_missed_tokens == cacheable(first.usage.input_tokens)


def test_another_tenant_finds_no_more_than_after_a_deletion(server, client):
    other, asked = connect(server, "other"), {"input": fresh(), "prompt_cache_key": fresh()}
    diagnose = {"prompt_cache_options": {"diagnose": True}}
    first = respond(client, **asked)
    replies = [respond(other, **asked, **diagnose), respond(other, first, **asked)]
    assert respond(client, **asked, **diagnose).prompt_cache_diagnostics.type == "cache_hit"
    client.responses.delete(first.id)
    for reply in (*replies, respond(client, first, **asked)):
        assert reply.prompt_cache_diagnostics.to_dict() == {"type": "comparison_response_not_found"}


def test_a_chat_is_compared_with_the_last_of_its_key(client):
    def chat(description, diagnose=True, **fields):
        functions = ({"name": "a"}, {"name": "b", "description": description})
        return client.chat.completions.create(
            **asked,
            tools=[{"type": "function", "function": function} for function in functions],
            prompt_cache_options={"diagnose": diagnose},
            **fields,
        )

    asked = {"model": "tiny", "max_tokens": 2, "messages": [user(FILLER)], "prompt_cache_key": fresh()}
    assert "prompt_cache_diagnostics" not in chat("one", diagnose=False).to_dict()
    chunks = [chunk.to_dict() for chunk in chat("two", stream=True, n=2)]
    [told] = [chunk["prompt_cache_diagnostics"] for chunk in chunks if "prompt_cache_diagnostics" in chunk]
    assert (told["reason"], told["param"], told["name"]) == ("tools_changed", "tools[1]", "b")
    assert chat("two").prompt_cache_diagnostics == {"type": "cache_hit"}
    told = chat("two", extra_body={"cache_salt": "s"}).prompt_cache_diagnostics
    assert (told["param"], told["diverged_at_token"]) == ("cache_salt", 0)


def test_completions_say_where_or_why_not(client):
    def diagnose(prompt, key="raw", **extras):
        extras |= {"prompt_cache_key": key, "prompt_cache_options": {"diagnose": True}}
        reply = client.completions.create(model="tiny", prompt=prompt, max_tokens=1, extra_body=extras)
        return reply.prompt_cache_diagnostics

    tokens = list(range(20, 100))
    assert diagnose(tokens) == {"type": "comparison_response_not_found"}
    told = diagnose([*tokens[:40], 7, *tokens[41:]])
    assert (told["param"], told["diverged_at_token"], told["cache_missed_tokens"]) == ("prompt", 32, 32)
    assert diagnose(tokens, key=None)["cause"] == "no_prompt_cache_key"
    assert diagnose([tokens, tokens])["cause"] == "several_prompts"
    assert diagnose(tokens, prompt_logprobs=0)["cause"] == "prompt_logprobs"
