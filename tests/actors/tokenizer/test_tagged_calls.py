"""Qwen3.5's calls, whose arguments are tags: the parser, the grammar and the prompt."""

import json
import random

import jsonschema
import pytest

from greenroom.actors.tokenizer.chat.formats import TOOL_FORMATS
from support.chat_models import ChatModel, Family, joined, tool
from support.checkpoints import EOS

TEMPLATE = (
    "Tools: {{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call><function={{ c.function.name }}>"
    "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n{{ value }}{% endfor %}"
    "{% endfor %}{% endfor %}"
)
TEXT, NULL = {"type": "string"}, {"type": "null"}
TOOLS = [tool("say", words=TEXT, times={"type": "integer"}), tool("clock")]
CLOCK = "<tool_call>\n<function=clock>\n</function>\n</tool_call>"
REQUIRED = {"tool_choice": "required"}


def call(**values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=say>\n{tags}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def model(tiny):
    return ChatModel(tiny, Family(TEMPLATE, "", added=("<tool_call>", "</tool_call>")))


def test_calls_are_parsed_however_they_arrive_or_are_cut_off(model):
    words, calls = ' "é" </p>\n', [("call", "clock"), ("arguments", "{}")]
    arguments = json.dumps({"words": words, "times": 2}, ensure_ascii=False)
    calls = [("call", "say"), ("arguments", arguments), *calls]
    answer = f"{call(words=words, times=2)}\n{CLOCK}"
    assert TOOL_FORMATS["qwen3_coder"].write([("say", arguments), ("clock", "{}")]) == answer
    assert model.parts(f"So.\n\n{answer}", tools=TOOLS) == [("text", "So."), *calls]
    assert joined(model.deltas([model.ids(answer)], tools=TOOLS)) == calls
    for length in range(len(answer)):
        parts = model.parts(answer[:length], tools=TOOLS, **REQUIRED)
        for (kind, text), (own, whole) in zip(parts, calls[: len(parts)], strict=True):
            assert kind == own and whole.startswith(text)


@pytest.mark.parametrize(
    ("schema", "written", "value", "is_allowed"),
    [
        (TEXT, "7", "7", True),
        (TEXT, '"a"', '"a"', True),
        (TEXT, "", "", True),
        ({"enum": ["7", "null"]}, "null", "null", True),
        ({"enum": ["7"]}, "8", "8", False),
        ({"anyOf": [TEXT, NULL]}, "None", None, True),
        ({"type": ["string", "null"]}, "true", "true", True),
        ({"type": "string", "maxLength": 2}, "123", "123", False),
        ({"type": "boolean"}, "True", True, False),
        ({"type": "integer"}, "12", 12, True),
        ({"type": "number"}, "NaN", "NaN", False),
        ({"type": "array", "items": TEXT}, '["</parameter>"]', ["</parameter>"], True),
        ({"$ref": "#/$defs/word"}, "7", "7", True),
        ({}, '{"a": 1}', {"a": 1}, True),
    ],
)
def test_a_value_has_the_type_of_its_schema(model, schema, written, value, is_allowed):
    tools = [tool("say", strict=True, it=schema)]
    tools[0]["function"]["parameters"]["$defs"] = {"word": {"enum": ["7"]}}
    _, (_, arguments) = model.parts(call(it=written), tools=tools)
    assert json.loads(arguments) == {"it": value}
    assert model.allows(call(it=written), tools=tools) == is_allowed


def test_the_grammar_holds_calls_to_their_tools(model):
    answers = [f"{call(words='a', times=2)}\n{CLOCK}", call(words="a"), call(other="a"), "Text."]
    assert [model.allows(each, tools=TOOLS, **REQUIRED) for each in answers] == [True, False, False, False]
    single = [model.allows(each, tools=TOOLS, parallel_tool_calls=False) for each in answers]
    assert single == [False, True, True, True]


@pytest.mark.parametrize("more", [{}, {"required": ["word"]}, {"minProperties": 1}])
def test_whatever_the_grammar_allows_fits_the_schema(model, more):
    short = {"type": "string", "maxLength": 3}
    tools = [tool("say", word=short, city={"enum": ["Oslo", None]}, n={"type": "integer", "enum": [1, 12]})]
    schema, chooser = tools[0]["function"]["parameters"], random.Random(0)
    schema |= more
    for _ in range(4):
        matcher, token_ids = model.matcher(tools=tools, parallel_tool_calls=False, **REQUIRED), []
        while (
            token := chooser.choice([i for i, ok in enumerate(matcher.compute_logit_bias()) if ok])
        ) != EOS:
            assert matcher.consume_token(token)
            token_ids.append(token)
        _, (_, arguments) = model.parts(token_ids, tools=tools, **REQUIRED)
        jsonschema.validate(json.loads(arguments), schema)


def test_the_template_shows_tools_calls_and_results_itself(model):
    function = {"name": "say", "arguments": '{"words": "Hi"}'}
    messages = [
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
    ]
    prompt = model.prompt(messages=messages, tools=TOOLS)
    assert prompt.startswith("Tools: [{")
    assert prompt.endswith("[assistant]<tool_call><function=say><parameter=words>\nHi[tool]Done")
