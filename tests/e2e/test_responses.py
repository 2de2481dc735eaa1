"""/v1/responses, through the openai SDK."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response

from support.server import PATIENCE_S
from support.two_tenants import serve_two_tenants

SHORT = {"model": "tiny", "temperature": 0, "max_output_tokens": 12}
ROOMY = SHORT | {"max_output_tokens": 300}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
ONE_CALL = ROOMY | {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    yield from serve_two_tenants(tiny, tmp_path_factory)


@pytest.fixture
def responses(server):
    return server.client.responses


def user(text):
    return {"role": "user", "content": text}


def test_a_response_is_the_chat_answer(server, responses):
    messages = [{"role": "system", "content": "Be brief."}, user("Hello")]
    extras = {"seed": 5, "top_k": 9, "ignore_eos": True}
    chat = server.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=12, extra_body=extras
    )
    response = responses.create(
        model="tiny",
        instructions="Be brief.",
        input="Hello",
        max_output_tokens=12,
        metadata={"a": "b"},
        extra_body=extras,
    )
    Response.model_validate(response.to_dict())
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert response.metadata == {"a": "b"}


def test_a_stream_gives_the_same_text_and_log_probabilities(responses):
    asked = SHORT | {"input": "Hello", "top_logprobs": 2, "include": ["message.output_text.logprobs"]}
    [whole] = responses.create(**asked).output[0].content
    with responses.stream(**asked) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == whole.text
    assert events[-1].response.output[0].content == [whole]
    assert [len(each.top_logprobs) for each in whole.logprobs] == [2] * 12


def test_the_helpers_parse_structured_output(responses):
    trip = responses.parse(**ROOMY, input="Where?", text_format=Trip).output_parsed
    with responses.stream(**ROOMY, input="Where?", text_format=Trip) as stream:
        assert stream.get_final_response().output_parsed == trip
    assert isinstance(trip, Trip)


def test_a_tool_loop_is_the_same_with_items_sent_back_or_stored(responses):
    with responses.stream(**ONE_CALL, input="Weather?") as stream:
        added = [event.item for event in stream if event.type == "response.output_item.added"]
        first = stream.get_final_response()
    [call] = first.output
    assert (call.name, call.call_id, call.id) == ("weather", added[0].call_id, added[0].id)
    assert call.parsed_arguments["city"] in ("Oslo", "Lima")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    second = SHORT | {"tools": [WEATHER]}
    stored = responses.create(**second, previous_response_id=first.id, input=[result])
    for items in (first.output, [call.model_dump()]):
        resent = responses.create(**second, input=[user("Weather?"), *items, result])
        assert resent.output_text == stored.output_text
        assert resent.usage.input_tokens == stored.usage.input_tokens > first.usage.input_tokens
    assert stored.usage.input_tokens_details.cached_tokens > 0


def test_what_a_coding_agent_sends(responses):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[a-c]{3}"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "sky", "description": "The sky.", "tools": [WEATHER]},
        {"type": "web_search", "external_web_access": False},
    ]
    asked = ROOMY | {
        "instructions": "You write code.",
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Ask."}]},
            user("Fix it"),
        ],
        "tools": tools,
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "extra_body": {"client_metadata": {"id": "1"}},
    }
    *_, last = responses.create(**asked, tool_choice={"type": "custom", "name": "patch"})
    [patch] = last.response.output
    assert (patch.type, len(patch.input), patch.input.strip("abc")) == ("custom_tool_call", 3, "")
    assert [tool.type for tool in last.response.tools] == ["custom", "namespace"]
    asked["input"] += [patch, {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"}]
    *_, last = responses.create(**asked, tool_choice={"type": "function", "name": "weather"})
    [call] = last.response.output
    assert (call.namespace, call.name, list(json.loads(call.arguments))) == ("sky", "weather", ["city"])
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(last.response.id)


def test_a_conversation_goes_on_without_its_instructions(responses):
    first = responses.create(**SHORT, instructions="Be brief.", input="One")
    second = responses.create(**SHORT, previous_response_id=first.id, input="Two")
    third = responses.create(**SHORT, previous_response_id=second.id, input="Three")
    items = [user("One"), *first.output, user("Two"), *second.output, user("Three")]
    resent = responses.create(**SHORT, input=items)
    assert (third.output_text, third.usage.input_tokens) == (resent.output_text, resent.usage.input_tokens)


def test_another_tenant_finds_a_response_no_more_than_a_deleted_one(server, responses):
    def refusals(client):
        found = []
        for attempt in (client.retrieve, client.delete, lambda id: client.create(previous_response_id=id)):
            with pytest.raises(openai.NotFoundError) as refusal:
                attempt(response.id)
            found.append(refusal.value.body)
        return found

    response = responses.create(**SHORT, input="Mine")
    other = openai.OpenAI(base_url=f"{server.url}/v1", api_key="other", max_retries=0, timeout=PATIENCE_S)
    told_to_other = refusals(other.responses)
    assert responses.retrieve(response.id) == response
    responses.delete(response.id)
    assert refusals(responses) == told_to_other


def holding(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"truncation": "auto"}, "truncation"),
        ({"max_tokens": 5}, "max_output_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"max_output_tokens": 5000}, "max_output_tokens"),
        ({"top_p": 0}, "top_p"),
        ({"include": ["everything"]}, "include[0]"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"prompt_cache_options": {"prewarm": "yes"}}, "prompt_cache_options.prewarm"),
        ({"input": []}, "input"),
        ({"input": "word " * 5000}, "input"),
        ({"input": [{"role": "user"}]}, "input[0]"),
        ({"input": [{"type": ["message"]}]}, "input[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        (holding({"type": "input_image", "image_url": "data:,"}), "input[0].content[0].type"),
        (holding({"type": "input_file", "file_id": "file_1"}), "input[0].content[0].type"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "thing"}}}}, "text.format"),
        ({"tools": [{"type": "fnuction", "name": "a"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name"),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tools": [{"type": "namespace", "name": "n" * 128, "tools": [WEATHER]}]}, "tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_bad_input_is_refused_by_name(responses, fields, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(model="tiny", input="Hello", extra_body=fields)
    assert f"`{named}`" in refusal.value.body["message"]
    assert refusal.value.param.partition(".")[0] in fields
