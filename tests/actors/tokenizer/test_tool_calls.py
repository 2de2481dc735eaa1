"""Each format's parser, grammar and prompt."""

import functools
import json
import random
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.actors.tokenizer.chat.answer_form import AnswerForm
from greenroom.actors.tokenizer.chat.formats import TOOL_FORMATS, choose_tool_format
from greenroom.actors.tokenizer.chat.parser import AnswerParser
from greenroom.actors.tokenizer.chat.reader import Reader
from greenroom.spec.chat_formats import TOOL_PARSERS
from greenroom.spec.errors import RequestError
from support.chat_models import FAMILIES, THINKER, ChatModel, Family, joined, tool
from support.checkpoints import EOS

CITY = {"enum": ["Oslo", "Rome"]}
TOOLS = [tool("weather", city=CITY), tool("clock")]
STRICT = [tool("weather", strict=True, city=CITY), tool("clock", strict=True)]
WEATHER = [("call", "weather"), ("arguments", '{"city": "Oslo"}')]
BOTH = [*WEATHER, ("call", "clock"), ("arguments", "{}")]
every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def models(tiny):
    return functools.cache(lambda name: ChatModel(tiny, (FAMILIES | {"thinker": THINKER})[name]))


@every_family
def test_the_template_shows_its_format(name):
    assert choose_tool_format(FAMILIES[name].template, None).name == name


def test_a_flag_outranks_the_template():
    assert {name for names in TOOL_PARSERS.values() for name in names} == TOOL_FORMATS.keys()
    chosen = [
        choose_tool_format(FAMILIES[name].template, "mistral").name for name in ("hermes", "mistral_args")
    ]
    assert chosen == ["mistral", "mistral_args"]


def test_a_template_that_wants_xml_arguments_gets_the_generic_format():
    assert choose_tool_format("<tool_call><function=name>", None).name == "generic"


@every_family
def test_parallel_calls_are_parsed(models, name):
    assert models(name).parts(FAMILIES[name].calls + "\n", tools=TOOLS) == BOTH


@every_family
def test_text_may_come_before_calls(models, name):
    calls = TOOL_FORMATS[name].write([("weather", '{"city": "Oslo"}')])
    assert models(name).parts(f"Let me see.\n\n{calls}", tools=TOOLS) == [("text", "Let me see."), *WEATHER]
    assert models(name).allows(f"Let me see.\n\n{calls}", tools=STRICT)


@every_family
def test_arguments_stream_in_pieces(models, name):
    model = models(name)
    deltas = model.deltas([[token] for token in model.ids(FAMILIES[name].calls)], tools=TOOLS)
    assert sum(part.kind == "arguments" for delta in deltas for part in delta.parts) > 5


@every_family
def test_a_cut_off_answer_is_text_or_the_start_of_its_calls(models, name):
    model = models(name)
    token_ids = model.ids(FAMILIES[name].calls)
    for length in range(1, len(token_ids)):
        parts, text = (
            model.parts(token_ids[:length], tools=TOOLS),
            model.vocabulary.decode(token_ids[:length]),
        )
        required = model.parts(token_ids[:length], tools=TOOLS, tool_choice="required")
        if parts[0][0] == "text":
            assert (parts, required) == ([("text", text)], [])
        else:
            assert required == parts
            assert parts[:-1] == BOTH[: len(parts) - 1]
            assert parts[-1][0] == BOTH[len(parts) - 1][0]
            assert BOTH[len(parts) - 1][1].startswith(parts[-1][1])
            assert ("Oslo" in text, "{}" in text) == ("Oslo" in str(parts), parts == BOTH)


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("hermes", '<tool_call>{"arguments":{"city": "Oslo"},"name":"weather"}</tool_call>', WEATHER),
        ("hermes", r'<tool_call>{"name":"weather","arguments":"{\"city\": \"Oslo\"}"}</tool_call>', WEATHER),
        ("hermes", '<tool_call>{"name": "clock"}</tool_call>', BOTH[2:]),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}</tool_call>', WEATHER),
        (
            "hermes",
            r'A <tool_call>{"name": "a", "arguments": {"b": "}\"</tool_call>\\"}}</tool_call> B',
            [("text", "A"), ("call", "a"), ("arguments", r'{"b": "}\"</tool_call>\\"}'), ("text", " B")],
        ),
        ("hermes", "Use <tool_call> tags. </tool_call>\n", None),
        ("hermes", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>', None),
        ("generic", "a <tool_ca", None),
        (
            "generic",
            '<tool_call>{"a": "<tool_call>{"name": "clock"}</tool_call> So.',
            [("text", '<tool_call>{"a": "'), *BOTH[2:], ("text", " So.")],
        ),
        ("llama3_json", '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}', WEATHER),
        ("llama3_json", '{"name": "Ada", "parameters": {}}', None),
        ("llama3_json", '{"name": "weather"}', None),
        ("granite", ' [{"name": "weather", "arguments": {"city": "Oslo"}}]', WEATHER),
        ("granite", "[1, 2]", None),
        ("mistral", '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a"}]', WEATHER),
        ("mistral_args", '[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{"city": "Oslo"}', WEATHER),
    ],
)
def test_irregular_answers(models, name, answer, expected):
    assert models(name).parts(answer, tools=TOOLS) == (expected or [("text", answer)])


@pytest.mark.parametrize(
    ("name", "start"), [("generic", '<tool_call>{"a":[\\"'), ("mistral", '[TOOL_CALLS][{"a":')]
)
def test_false_starts_take_work_in_proportion_to_their_number(monkeypatch, name, start):
    def steps(count):
        parser, peek, calls = AnswerParser(AnswerForm(tools=TOOL_FORMATS[name])), Reader.peek, []
        with monkeypatch.context() as patch:
            patch.setattr(Reader, "peek", lambda reader: calls.append(None) or peek(reader))
            parser.feed(start * count, is_last=True)
        assert [(part.kind, part.text) for part in parser.take_parts()] == [("text", start * count)]
        return len(calls)

    assert steps(400) < 2.5 * steps(200)


def test_a_marker_that_is_a_token_is_text_when_spelt_out(models):
    model, text = models("hermes"), FAMILIES["hermes"].calls
    assert model.parts([token for c in text for token in model.ids(c)], tools=TOOLS) == [("text", text)]


def test_a_stop_string_may_be_a_marker(models):
    assert models("hermes").parts(FAMILIES["hermes"].calls, tools=TOOLS, stop="</tool_call>") == WEATHER


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_nothing_is_parsed_without_tools_to_call(models, fields):
    model, text = models("hermes"), FAMILIES["hermes"].calls
    [delta] = model.deltas([model.ids(text)], **fields)
    assert (delta.text, delta.parts, model.grammar(**fields)) == (text, None, None)


@pytest.mark.parametrize("name", [*FAMILIES, "thinker"])
@settings(max_examples=40)
@given(data=st.data())
def test_parts_do_not_depend_on_how_tokens_are_grouped(models, name, data):
    model, calls = models(name), FAMILIES.get(name, THINKER).calls
    cuts = st.integers(0, len(calls))
    piece = st.builds(lambda start, end: calls[start:end], st.just(0) | cuts, st.none() | cuts)
    noise = st.sampled_from(["<think>", "</think>", " ", "\n", "é世", '"', "\\", "{", "}", "<", "St", "op"])
    token_ids = model.ids("".join(data.draw(st.lists(piece | noise, min_size=1, max_size=6))))
    ends = sorted(data.draw(st.lists(st.integers(0, len(token_ids)), max_size=8)))
    groups = [token_ids[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    split, whole = (model.deltas(each, tools=TOOLS, stop="Stop") for each in (groups, [token_ids]))
    assert joined(split) == joined(whole)
    assert sum(delta.reasoning_tokens for delta in split) == whole[0].reasoning_tokens
    if not {"call", "reasoning"} & {kind for kind, _ in joined(whole)} and not whole[0].reasoning_tokens:
        assert "".join(text for _, text in joined(whole)) == whole[0].text


@every_family
def test_the_grammar_allows_what_the_model_would_write_and_no_more(models, name):
    model, calls = models(name), FAMILIES[name].calls
    required, auto = {"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}
    allowed = [{"type": "function", "function": {"name": "weather"}}]
    only_weather = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": allowed}}
    for fields in (required, auto):
        assert model.allows(calls, **fields)
        assert not model.allows(calls.replace("Oslo", "Bonn"), **fields)
        assert not model.allows(calls.replace("clock", "other"), **fields)
    assert [model.allows("Just <text>.", **fields) for fields in (required, auto)] == [False, True]
    one = TOOL_FORMATS[name].write([("weather", '{"not": "strict"}')])
    for limit in ({"parallel_tool_calls": False}, {"tool_choice": only_weather}):
        assert [model.allows(text, tools=TOOLS, **limit) for text in (one, calls)] == [True, False]


@every_family
def test_with_a_constraint_the_answer_is_a_call_or_obeys_it(models, name):
    model, call = models(name), TOOL_FORMATS[name].write([("weather", '{"city": "Oslo"}')])
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    lookalike = '{"name": "weather", "parameters": {}}'
    assert [model.allows(text, **fields) for text in (call, lookalike, "Hello")] == [True, True, False]
    assert [model.parts(text, **fields) for text in (call, lookalike)] == [WEATHER, [("text", lookalike)]]


@every_family
def test_whatever_the_grammar_allows_parses_as_valid_calls(models, name):
    model, chooser = models(name), random.Random(0)
    tools = [tool("say", words={"type": "string", "maxLength": 5}), tool("say_more", city=CITY)]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for _ in range(10):
        matcher, token_ids = model.matcher(tools=tools, tool_choice="required"), []
        while (
            token := chooser.choice([i for i, ok in enumerate(matcher.compute_logit_bias()) if ok])
        ) != EOS:
            assert matcher.consume_token(token)
            token_ids.append(token)
            if matcher.is_accepting():
                break
        parts = model.parts(token_ids, tools=tools, tool_choice="required")
        assert [kind for kind, _ in parts] == ["call", "arguments"] * max(1, len(parts) // 2)
        for (_, called), (_, arguments) in zip(parts[::2], parts[1::2], strict=True):
            jsonschema.validate(json.loads(arguments), schemas[called])


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


LOOP = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather?"},
    {
        "role": "assistant",
        "tool_calls": [call("call_1", "weather", '{"city":"Bergen"}'), call("2", "clock", "")],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
    {"role": "tool", "tool_call_id": "2", "content": "Noon"},
    {"role": "user", "content": "Well?"},
]
FACTS = ["Be brief.", '"Rome"', "Weather?", '{"city": "Bergen"}', "Rain", "Noon", "Well?"]


@every_family
def test_the_prompt_shows_tools_calls_and_results_once(models, name):
    prompt = models(name).prompt(messages=LOOP, tools=TOOLS)
    assert [prompt.count(fact) for fact in FACTS] == [1] * len(FACTS)


def test_a_template_with_only_alternating_roles_still_shows_everything(tiny):
    template = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}"
        "{% endif %}{{ m.content }}|{% endfor %}"
    )
    prompt = ChatModel(tiny, Family(template, "")).prompt(messages=LOOP, tools=TOOLS)
    assert sorted(FACTS, key=prompt.index) == FACTS


def test_system_messages_are_joined_for_a_template_that_refuses_a_second(tiny):
    template = (
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' and not loop.first }}"
        "{{ m.content }}|{% endfor %}"
    )
    messages = [{"role": role, "content": role} for role in ("system", "user", "developer")]
    assert ChatModel(tiny, Family(template, "")).prompt(messages=messages) == "system\n\ndeveloper|user|"


def test_mistrals_ids_still_pair_calls_with_results(models):
    first, second, *results = re.findall(r"#(\w{9})", models("mistral").prompt(messages=LOOP, tools=TOOLS))
    assert first != second
    assert results == [first, second]


def test_kimis_ids_name_the_tools_and_pair_calls_with_results(models):
    ids = re.findall(r"#(functions[\w.:]+)", models("kimi_k2").prompt(messages=LOOP, tools=TOOLS))
    assert ids == ["functions.weather:0", "functions.clock:1"] * 2


def test_auto_can_be_turned_off(tiny):
    model = ChatModel(tiny, FAMILIES["hermes"], auto_tool_choice=False)
    assert model.grammar(tools=TOOLS, tool_choice="required")
    with pytest.raises(RequestError) as caught:
        model.encode(tools=TOOLS)
    assert caught.value.param == "tool_choice"
