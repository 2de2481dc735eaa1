"""The Responses and Messages replies, on invented deltas, against the SDKs' own types and accumulators."""

import itertools
import json
import re

import anthropic.types
import openai
import openai.types.responses
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.responses import ResponseStreamState
from pydantic import TypeAdapter

from greenroom.gateway.anthropic.replies import MessageReply
from greenroom.gateway.anthropic.requests import MessagesBody
from greenroom.gateway.anthropic.translate import chat_body
from greenroom.gateway.bodies import parse_body
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.models import Model
from greenroom.gateway.responses.replies import ResponseReply
from greenroom.gateway.responses.requests import ResponseBody
from greenroom.gateway.responses.tools import ToolSet
from greenroom.gateway.responses.translate import chat_messages
from greenroom.gateway.route import json_response
from greenroom.spec.errors import RequestError
from greenroom.spec.keys import Tenant
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Delta, EncodedPrompt, Generate, Part, ScoredToken, TextOptions

RESPONSE_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
TOOLS = [
    {"type": "function", "name": "add"},
    {"type": "custom", "name": "patch"},
    {"type": "namespace", "name": "crm", "description": "", "tools": [{"type": "function", "name": "find"}]},
]
HELLO = [{"role": "user", "content": "Hello"}]


def exchange():
    request = Generate("id", [], 1, SamplingParams(), TextOptions(), None, None)
    made = Exchange(Model(("tiny",), "generate", None, None, None), Tenant(""), request)
    made.prompts = [EncodedPrompt(40, None, None)]
    made.cached_tokens, made.completion_tokens, made.reasoning_tokens = 32, 9, 4
    return made


def response_reply(kept=None):
    keep = ([] if kept is None else kept).append
    return ResponseReply(ResponseBody(input="Hello"), ToolSet(TOOLS), keep, exchange())


def message_reply(**fields):
    body = parse_body(json.dumps({"messages": HELLO, "max_tokens": 9} | fields).encode(), MessagesBody)
    return MessageReply(body, exchange())


def delta(*parts, **fields):
    return Delta("id", 0, "", [], parts=[Part(*part) for part in parts], **fields)


def whole(reply, deltas):
    return json.loads(json_response(reply.whole(deltas)).body)


def stream(reply, deltas, error=None):
    data = reply.start() + b"".join(map(reply.events, deltas))
    data += reply.failure(error) if error else reply.end()
    events = []
    for frame in data.removesuffix(b"\n\n").split(b"\n\n"):
        name, payload = frame.split(b"\n")
        events.append(json.loads(payload.removeprefix(b"data: ")))
        assert name.decode() == f"event: {events[-1]['type']}"
    return events


def comparable(answer):
    """Without random ids and times."""
    return re.sub(r'_[0-9a-f]{24,}|_at": \d+', "", json.dumps(answer, sort_keys=True))


@st.composite
def answers(draw):
    """Blocks as (kind, name, text), and deltas that carry them in any pieces and groups."""
    words = st.text(min_size=1, max_size=8)
    prose = st.tuples(st.sampled_from(["text", "reasoning"]), st.just(""), words)
    names = st.sampled_from(["add", "patch", "crm.find", "made_up"])
    call = st.tuples(st.just("call"), names, words.map(lambda word: json.dumps({"input": word})))
    blocks, parts = [], []
    for kind, name, text in draw(st.lists(prose | call, min_size=1, max_size=5)):
        if kind == "call":
            parts.append(("call", name))
        cuts = sorted({0, len(text), *draw(st.lists(st.integers(0, len(text)), max_size=3))})
        parts += [("arguments" if name else kind, text[a:b]) for a, b in itertools.pairwise(cuts)]
        if kind != "call" and blocks and blocks[-1][0] == kind:
            text = blocks.pop()[2] + text
        blocks.append((kind, name, text))
    cuts = sorted([0, len(parts), *draw(st.lists(st.integers(0, len(parts)), max_size=6))])
    *groups, last = (parts[a:b] for a, b in itertools.pairwise(cuts))
    finish = draw(st.sampled_from(["stop", "length"]))
    return blocks, [*(delta(*group) for group in groups), delta(*last, finish_reason=finish)]


def check_items(events):
    """Items follow one another, each from `added` to `done`, and their deltas add up."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    for event in events:
        state.handle_event(RESPONSE_EVENT.validate_python(event))
    created, progress, *middle, closing = events
    assert (created["type"], progress["type"]) == ("response.created", "response.in_progress")
    response = closing["response"]
    assert closing["type"] == f"response.{response['status']}"
    runs = [(index, list(run)) for index, run in itertools.groupby(middle, lambda e: e["output_index"])]
    assert [index for index, _ in runs] == list(range(len(response["output"])))
    for item, (_, (added, *inner, done)) in zip(response["output"], runs, strict=True):
        assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
        assert done["item"] == item
        assert added["item"].get("call_id") == item.get("call_id")
        assert {added["item"]["id"], *(event["item_id"] for event in inner)} == {item["id"]}
        assert "".join(event.get("delta", "") for event in inner) == item_text(item)
    return response


def item_text(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


@given(answers())
def test_a_response_stream_is_well_formed_and_adds_up(answer):
    blocks, deltas = answer
    kept = []
    response = check_items(stream(response_reply(kept), deltas))
    assert comparable(response) == comparable(whole(response_reply(), deltas))
    assert [each["output"] for each in kept] == [response["output"]]
    ending = "incomplete" if deltas[-1].finish_reason == "length" else "completed"
    assert response["status"] == ending
    assert [item["status"] for item in response["output"]] == ["completed"] * (len(blocks) - 1) + [ending]
    for item, (kind, name, text) in zip(response["output"], blocks, strict=True):
        types = {"text": "message", "reasoning": "reasoning", "call": "function_call"}
        assert item["type"] == ("custom_tool_call" if name == "patch" else types[kind])
        assert item_text(item) == (json.loads(text)["input"] if name == "patch" else text)
        namespace, _, own_name = name.rpartition(".")
        assert (item.get("namespace", ""), item.get("name", "")) == (namespace, own_name)
    [sent_back] = chat_messages(response["output"])
    assert [call.function.name for call in sent_back.tool_calls] == [name for _, name, _ in blocks if name]


@given(answers(), st.data())
def test_a_response_that_fails_anywhere_finishes_its_items(answer, data):
    _, deltas = answer
    kept, error = [], RequestError("`response_format` is at fault.", "response_format")
    sent = deltas[: data.draw(st.integers(0, len(deltas) - 1))]
    response = check_items(stream(response_reply(kept), sent, error))
    assert (response["status"], response["error"]["message"]) == ("failed", "`text.format` is at fault.")
    assert not kept


@given(answers())
def test_a_message_stream_is_well_formed_and_adds_up(answer):
    blocks, deltas = answer
    events = stream(message_reply(), deltas)
    order = " ".join(event["type"].removeprefix("content_block_") for event in events)
    assert re.fullmatch(r"message_start( start( delta)+ stop)+ message_delta message_stop", order)
    snapshot, buffers = None, {}
    for event in events:
        typed = MESSAGE_EVENT.validate_python(event)
        snapshot = accumulate_event(event=typed, current_snapshot=snapshot, json_bufs=buffers)
    message = anthropic.types.Message.model_validate(whole(message_reply(), deltas))
    assert comparable(snapshot.to_dict(exclude_none=True)) == comparable(message.to_dict(exclude_none=True))
    for content, (kind, name, text) in zip(message.content, blocks, strict=True):
        if kind == "call":
            assert (content.name, content.input) == (name, json.loads(text))
        else:
            assert (content.text if kind == "text" else content.thinking) == text
    natural = "tool_use" if any(name for _, name, _ in blocks) else "end_turn"
    assert message.stop_reason == ("max_tokens" if deltas[-1].finish_reason == "length" else natural)
    for usage in (message.usage.to_dict(), events[0]["message"]["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (8, 32)


def test_an_answer_with_no_text_has_one_empty_block():
    deltas = [delta(finish_reason="stop")]
    assert list(map(item_text, check_items(stream(response_reply(), deltas))["output"])) == [""]
    assert whole(message_reply(), deltas)["content"] == [{"type": "text", "text": ""}]


def test_a_call_without_arguments_has_an_empty_object():
    response = check_items(stream(response_reply(), [delta(("call", "add"), finish_reason="stop")]))
    assert response["output"][0]["arguments"] == "{}"


@pytest.mark.parametrize("arguments", ['{"input": "ab', "[1]", '{"a": "b", "c": "d"}', "[" * 5000])
def test_a_custom_call_whose_arguments_are_not_one_string_gives_them_as_they_are(arguments):
    deltas = [delta(("call", "patch"), ("arguments", arguments), finish_reason="length")]
    assert whole(response_reply(), deltas)["output"][0]["input"] == arguments


@pytest.mark.parametrize("arguments", ['{"input": "ab', "[1]", '{"a":' * 5000])
def test_a_tool_use_whose_arguments_are_not_an_object_has_an_empty_input(arguments):
    deltas = [delta(("call", "add"), ("arguments", arguments), finish_reason="length")]
    assert whole(message_reply(), deltas)["content"][0]["input"] == {}


def test_log_probabilities_go_with_the_text_of_their_tokens():
    def scores(*pieces):
        return [ScoredToken(0, piece, -1.0) for piece in pieces]

    deltas = [
        delta(("reasoning", "Hm"), logprobs=scores(b"Hm", b"</think>", b"\xc3"), reasoning_tokens=2),
        delta(("text", "é"), logprobs=scores(b"\xa9")),
        delta(logprobs=scores(b""), finish_reason="stop"),
    ]
    _, message = check_items(stream(response_reply(), deltas))["output"]
    assert [each["bytes"] for each in message["content"][0]["logprobs"]] == [[0xC3], [0xA9], []]


def test_omitted_thinking_comes_back_in_its_signature():
    reply = message_reply(thinking={"type": "adaptive", "display": "omitted"})
    deltas = [delta(("reasoning", "Secret"), ("text", "Yes"), finish_reason="stop")]
    assert "Secret" not in json.dumps(stream(reply, deltas))
    content = whole(message_reply(thinking={"type": "adaptive", "display": "omitted"}), deltas)["content"]
    messages = [*HELLO, {"role": "assistant", "content": content}, *HELLO]
    body = parse_body(json.dumps({"messages": messages, "max_tokens": 1}).encode(), MessagesBody)
    assert chat_body(body).messages[1].reasoning == "Secret"


def test_a_message_that_fails_ends_with_an_error_and_leaves_its_call_open():
    deltas = [delta(("call", "add"), ("arguments", "{"))]
    *_, before, last = stream(message_reply(), deltas, RequestError("Gone.", status=503))
    assert before["type"] == "content_block_delta"
    assert last == {"type": "error", "error": {"type": "overloaded_error", "message": "Gone."}}
