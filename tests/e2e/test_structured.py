"""The tiny model's weights are random, so only a grammar can make its answers valid."""

import json
import re
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest

from support.server import Server

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--served-model-name", "tiny", "--kv-cache-size", "64MB", "--threads", 1) as running:
        yield running
        assert "Traceback" not in running.log()


def chat(server, method="create", **fields):
    call = getattr(server.client.chat.completions, method)
    return call(model="tiny", messages=MESSAGES, **{"max_tokens": 1500, "seed": 1} | fields)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


class Stop(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=6)]
    minutes: Annotated[int, pydantic.Field(ge=0, le=99)] | None


class Trip(pydantic.BaseModel):
    by: Literal["bus", "train"]
    stops: Annotated[list[Stop], pydantic.Field(min_length=1, max_length=2)]


def test_the_parse_helper_gets_its_type(server):
    reply = chat(server, "parse", response_format=Trip, n=4)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Trip] * 4
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), Trip.model_json_schema())


def test_the_stream_helper_gets_the_same_answer(server):
    with chat(server, "stream", response_format=Trip) as stream:
        streamed = stream.get_final_completion().choices[0].message.parsed
    assert streamed == chat(server, "parse", response_format=Trip).choices[0].message.parsed


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[a-c]{3}/\d{2}"}, r"[a-c]{3}/\d{2}"),
        ({"choice": ['say "yes"', "nö"]}, 'say "yes"|nö'),
        ({"grammar": 'start: "(" N ")"\nN: /[0-9]{1,3}/'}, r"\(\d{1,3}\)"),
        ({"grammar": 'root ::= ("up" | "down") "!"'}, "(up|down)!"),
    ],
)
def test_chats_and_completions_obey_each_kind(server, constraint, pattern):
    body = {"structured_outputs": constraint}
    [said] = chat(server, extra_body=body).choices
    [completed] = server.post("/v1/completions", body | {"prompt": "A", "max_tokens": 50})[1]["choices"]
    assert re.fullmatch(pattern, said.message.content)
    assert re.fullmatch(pattern, completed["text"])
    assert (said.finish_reason, completed["finish_reason"]) == ("stop", "stop")


def test_a_model_that_prefers_whitespace_still_finishes(server):
    blanks = server.post("/tokenize", {"prompt": " \n"})[1]["tokens"]
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    [choice] = chat(
        server, response_format=schema_format(schema), logit_bias=dict.fromkeys(blanks, 100)
    ).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), schema)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"response_format": schema_format({"type": "string", "format": "no-such"})}, "response_format"),
        ({"response_format": schema_format({"$ref": "#/nowhere"})}, "response_format"),
        ({"response_format": schema_format({"oneOf": [{"type": "object"}] * 2})}, "response_format"),
        ({"response_format": schema_format({"uniqueItems": True})}, "response_format"),
        ({"structured_outputs": {"regex": "(a"}, "n": 3}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "start: nothing"}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_mistake_is_a_400_before_the_stream_starts(server, body, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(server, stream=True, extra_body=body)
    assert caught.value.param == param
