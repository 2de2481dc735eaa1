import datetime
from typing import Annotated, Literal

import pydantic
import pytest

from greenroom.spec.errors import RequestError
from support.chat_models import FAMILIES, THINKER, ChatModel

THOUGHT = "<think>Hm.</think>\n\n"


@pytest.fixture(scope="module")
def model(tiny):
    return ChatModel(tiny, FAMILIES["hermes"])


@pytest.fixture(scope="module")
def thinker(tiny):
    return ChatModel(tiny, THINKER)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Home(pydantic.BaseModel):
    """A description."""

    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    rooms: tuple[int, str] = (1, "")
    title: dict[str, float] = {}


HOMES = [
    '{"pet": {"kind": "cat", "born": "2020-02-03"}, "rooms": [2, "a"], "title": {"a": 1.5}}',
    '{\n  "pet": {\n    "kind": "dog",\n    "friend": {"kind":"dog"}\n  }\n}',
]
NOT_HOMES = ['{"pet": {"kind": "cat", "born": "today"}}', '{"pet": {"kind": "fox"}}', '{"pet": {}}', "{}"]
AWKWARD = ['a"b', "a", "a\\", "/", "\n", "é😀\x7f", "", '" | /.*/ | "']


@pytest.mark.parametrize(
    ("constraint", "allowed", "barred"),
    [
        ({"json": Home.model_json_schema()}, HOMES, NOT_HOMES),
        (
            {"json": {"$defs": {"a": {"type": "array"}}, "oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}},
            ["[]", "null"],
            ["1"],
        ),
        ({"json": {"type": "string", "nullable": True, "x-note": 1}}, ['"a"', "null"], ["1"]),
        ({"json": {"enum": [{"title": "}\n%"}]}}, ['{"title": "}\\n%"}'], ["{}"]),
        ({"regex": r"\d+/x\.\r?" + "\n?"}, ["12/x.", "1/x.\r\n"], ["12/xy", "/x.", "\u0663/x."]),
        ({"regex": "a/ | /b"}, ["a/ ", " /b"], ["a", "b"]),
        ({"regex": ""}, [""], ["a"]),
        ({"choice": AWKWARD}, AWKWARD, ["b", "aa"]),
        ({"grammar": 'start: "(" start ")" | N // a comment\nN: /[0-9]/'}, ["((1))"], ["(1"]),
        (
            {"grammar": 'start: "%json stop=" /%json|"/ value // %json\nvalue: %json {"type": "array"}'},
            ['%json stop="[ 1]', "%json stop=%json[]"],
            ['%json stop="[  1]', '%json stop="1'],
        ),
        ({"grammar": 'root ::= word ("," word)*\nword ::= [a-c]+'}, ["ab,c"], ["ab,", "d"]),
    ],
)
def test_a_constraint_holds_alone_and_after_reasoning(model, thinker, constraint, allowed, barred):
    for text in allowed + barred:
        assert model.allows(text, structured_outputs=constraint) == (text in allowed), text
        assert thinker.allows(THOUGHT + text, structured_outputs=constraint) == (text in allowed), text


def home_tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}


def test_each_tools_references_are_its_own(model):
    other = {"properties": {"pet": {"$ref": "#/$defs/Cat"}}, "$defs": {"Cat": {"type": "integer"}}}
    tools = [home_tool("other", other), home_tool("home", Home.model_json_schema())]

    def allows(name, arguments):
        return model.allows(
            f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>', tools=tools
        )

    assert [allows("home", text) for text in HOMES + NOT_HOMES] == [True, True, *[False] * 4]
    assert [allows("other", text) for text in ('{"pet": 1}', HOMES[0])] == [True, False]


def longest_padding(model, matcher):
    """The most whitespace that the masks allow from here, found by trying every way to add more."""
    blanks = [token for character in " \n\t\r" for token in model.ids(character)]
    states = {"": matcher}
    for length in range(100):
        longer = {}
        for padding, state in states.items():
            mask = state.compute_logit_bias()
            for token in (token for token in blanks if mask[token]):
                after = state.deep_copy()
                assert after.consume_token(token)
                # Runs with the same first and last character stand for each other.
                longer[(*padding[:1], token)] = after
        if not (states := longer):
            return length
    return None


@pytest.mark.parametrize("in_a_call", [False, True])
def test_whitespace_is_bounded_everywhere(model, in_a_call):
    pieces = ["{", '"a"', ":", "[", "1", ",", "{", "}", ",", "[", "]", "]", ",", '"b"', ":", "null", "}"]
    if in_a_call:
        matcher = model.matcher(tools=[home_tool("f", {})], tool_choice="required")
        pieces = ["<tool_call>", '\n{"name": "f", "arguments": ', *pieces, "}", "\n</tool_call>"]
    else:
        matcher = model.matcher(response_format={"type": "json_object"})
    paddings = [longest_padding(model, matcher)]
    for piece in pieces:
        assert matcher.consume_tokens(model.ids(piece))
        paddings.append(longest_padding(model, matcher))
    assert None not in paddings
    assert max(paddings) == 33


@pytest.mark.parametrize(
    ("constraint", "named"),
    [
        ({"json": {"x-guidance": {"lenient": True, "whitespace_pattern": r"\s+"}}}, "x-guidance"),
        ({"json": {"properties": {"a": {"minLenght": 2}}}}, "'minLenght' at #/properties/a"),
        ({"json": {"anyOf": [{"uniqueItems": True}]}}, "uniqueItems"),
        ({"json": {"$schema": "http://json-schema.org/draft-04/schema#", "if": {}}}, "'if'"),
        ({"regex": "a\\"}, "backslash"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root ::= " + "(" * 5000}, "GBNF"),
        ({"grammar": 'root ::= "a"\n' * 501}, "500 rules"),
        ({"grammar": '{"grammars": []}'}, "neither"),
        ({"grammar": "start: a\na[temperature=2]: /a/"}, "temperature"),
        ({"grammar": 'start: %lark { start[suffix="]", max_tokens=2]: /a/ }'}, "max_tokens"),
        ({"grammar": 'start: %json {"minLenght": 2}'}, "minLenght"),
        ({"grammar": r'start: %json {"properties": {"\ud800": {"not": {}}}}'}, "no usable schema"),
        ({"grammar": "start: %json " + '{"items":' * 5000}, "no usable schema"),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, constraint, named):
    with pytest.raises(RequestError, match=named) as caught:
        model.grammar(structured_outputs=constraint)
    assert caught.value.param == "structured_outputs"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "a" * 10**6}, "n": 64}, "structured_outputs"),
        ({"tools": [home_tool("f", {"type": "string"})]}, "tools"),
        ({"tools": [home_tool("f", {"not": {}})]}, "tools"),
    ],
)
def test_refusals_name_their_field(model, fields, param):
    with pytest.raises(RequestError) as caught:
        model.grammar(**fields)
    assert caught.value.param == param
