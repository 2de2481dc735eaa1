"""gpt-oss's format: its parser, its grammar and its prompt."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.actors.tokenizer.chat.formats import choose_formats
from greenroom.actors.tokenizer.chat.harmony import MARKERS
from greenroom.spec.errors import SetupError
from support.chat_models import ChatModel, Family, joined, tool

# It has the published template's habits, and what that refuses or drops, this does too.
TEMPLATE = (
    "<|start|>developer<|message|>{{ messages[0].content if messages[0].role == 'system' }}"
    "{% for t in tools or [] %}{{ t.function.description + t.function.name }};{% endfor %}<|end|>"
    "{% set last = namespace() %}{% for m in messages if m.role != 'system' %}<|start|>"
    "{% if m.tool_calls %}{% set last.f = m.tool_calls[0].function %}"
    "{{ raise_exception('both') if m.content and m.thinking }}assistant{% if m.thinking %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    " to=functions.{{ last.f.name }}<|channel|>commentary json<|message|>"
    "{{ last.f.arguments | tojson }}<|call|>"
    "{% else %}{{ 'functions.' + last.f.name if m.role == 'tool' else m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
GPT_OSS = Family(TEMPLATE, "", special=tuple(sorted(MARKERS)))
TOOLS = [tool("weather", city={"enum": ["Oslo"]}), tool("clock")]
STRICT = [tool("weather", strict=True, city={"enum": ["Oslo"]}), tool("clock", strict=True)]
NEXT, OSLO = "<|end|><|start|>assistant", '{"city": "Oslo"}'
THOUGHT = f"<|channel|>analysis<|message|>Hm, so.{NEXT}"
FINAL = "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>Let me see.{NEXT}"
CALLS = [
    f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}",
    f"<|channel|>commentary to=functions.weather<|message|>{OSLO}",
    f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}",
]
REASONING, WEATHER = ("reasoning", "Hm, so."), [("call", "weather"), ("arguments", OSLO)]
BEGUN = {
    "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It"}],
    "continue_final_message": True,
}


@pytest.fixture(scope="module")
def model(tiny):
    return ChatModel(tiny, GPT_OSS)


def test_it_serves_for_both_calls_and_reasoning_or_for_neither():
    for template, *flags in [(TEMPLATE, None, None), ("", "openai", None), ("", None, "openai_gptoss")]:
        assert [format.name for format in choose_formats(template, *flags)] == ["harmony"] * 2
    assert choose_formats("<|user|>{{ content }}<|end|><|assistant|>", None, None)[1] is None
    for flags in [("hermes", None), (None, "qwen3")]:
        with pytest.raises(SetupError, match="cannot be mixed"):
            choose_formats(TEMPLATE, *flags)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (f"{THOUGHT}{FINAL} Yes, to=you.\n", [REASONING, ("text", " Yes, to=you.\n")]),
        *((THOUGHT + call, [REASONING, *WEATHER]) for call in CALLS),
        (f"{PREAMBLE}{CALLS[0]}<|call|>", [("text", "Let me see."), *WEATHER]),
        (f"<|channel|>analysis to=weather<|message|>{OSLO}", WEATHER),
        (
            f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL}No.",
            [("reasoning", "Hm, so.\n\nHm, so."), ("text", "Let me see.\n\nNo.")],
        ),
        ("<|channel|>commentary to=browser.search code<|message|>Oslo", [("reasoning", "Oslo")]),
        ("<|channel|>final <|constrain|>json<|message|>{}", [("text", "{}")]),
        (f"<|channel|>analysis<|message|>Hm, so.{FINAL}Yes.", [REASONING, ("text", "Yes.")]),
        ("No header.", [("text", "No header.")]),
    ],
)
def test_answers_are_split(model, answer, expected):
    assert model.parts(answer, tools=TOOLS) == expected


def test_a_cut_off_answer_shows_no_header(model):
    token_ids, whole = model.ids(THOUGHT + CALLS[2]), [REASONING, *WEATHER]
    for length in range(len(token_ids)):
        parts = model.parts(token_ids[:length], tools=TOOLS)
        for (kind, text), (own, all_of_it) in zip(parts, whole[: len(parts)], strict=True):
            assert kind == own and all_of_it.startswith(text)


@settings(max_examples=100)
@given(st.lists(st.sampled_from([*sorted(MARKERS), "analysis", "assistant", " to=functions.a", " ", "x"])))
def test_no_answer_shows_a_marker_or_depends_on_its_steps(model, pieces):
    token_ids = model.ids("".join(pieces))
    parts = model.parts(token_ids, tools=TOOLS)
    assert parts == joined(model.deltas([token_ids], tools=TOOLS))
    assert not any("<|" in text for _, text in parts)


def test_a_marker_that_is_spelt_out_is_text(model):
    spelt = model.ids(FINAL) + model.ids("<|e") + model.ids("nd|>")
    assert model.parts(spelt) == [("text", "<|end|>")]


def test_only_analysis_counts_as_reasoning_tokens(model):
    (delta,) = model.deltas([model.ids(f"{THOUGHT}{FINAL}Yes.")])
    assert delta.reasoning_tokens == len(model.ids("Hm, so.<|end|>"))


def test_without_a_reasoning_parser_analysis_is_text(tiny):
    model = ChatModel(tiny, GPT_OSS, reasoning_parser="none")
    assert model.parts(f"{THOUGHT}{FINAL}Yes.") == [("text", "Hm, so.\n\nYes.")]
    assert not model.allows(f"{THOUGHT}{FINAL}{{}}", response_format={"type": "json_object"})


def test_a_call_stops_the_answer(model):
    assert set(model.ids("<|call|><|return|>")) < set(model.encode()[1].sampling.stop_token_ids)


@pytest.mark.parametrize(
    ("fields", "allowed", "barred"),
    [
        (
            {"tools": STRICT},
            [*CALLS, THOUGHT + PREAMBLE + CALLS[0], f"{THOUGHT}{FINAL}Yes."],
            [CALLS[0].replace("Oslo", "Rome"), CALLS[0].replace("weather", "other"), THOUGHT, "Yes."],
        ),
        (
            {"tools": TOOLS, "tool_choice": "required"},
            [THOUGHT + CALLS[2]],
            [f"{FINAL}Yes.", PREAMBLE + CALLS[0]],
        ),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "clock"}}},
            ["<|channel|>commentary to=functions.clock<|message|>{}"],
            CALLS,
        ),
        ({"tools": TOOLS, "tool_choice": "none"}, [f"{THOUGHT}{FINAL}Yes."], CALLS),
        ({"response_format": {"type": "json_object"}}, [THOUGHT + FINAL + OSLO], [OSLO, f"{FINAL}Yes."]),
        (
            {"response_format": {"type": "json_object"}, "tools": TOOLS},
            [FINAL + OSLO, CALLS[0]],
            [PREAMBLE + CALLS[0]],
        ),
        ({"response_format": {"type": "json_object"}} | BEGUN, [OSLO], [FINAL + OSLO]),
        ({"tools": TOOLS, "tool_choice": "required"} | BEGUN, [NEXT + CALLS[0]], [CALLS[0]]),
    ],
)
def test_grammars_keep_to_the_channels(model, fields, allowed, barred):
    assert [answer for answer in allowed + barred if model.allows(answer, **fields)] == allowed


def test_a_begun_answer_goes_on_as_text(model):
    assert model.parts(" to=day", **BEGUN) == [("text", " to=day")]


def test_the_prompt_loses_no_call_result_or_rule(model):
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for name in ("weather", "clock")
    ]
    messages = [
        {"role": "system", "content": "One."},
        {"role": "user", "content": "Hi"},
        {"role": "developer", "content": "Two."},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "clock", "content": "Noon"},
        {"role": "tool", "tool_call_id": "weather", "content": "Rain"},
    ]
    assert model.prompt(messages=messages, tools=TOOLS).split("<|start|>")[1:] == [
        "developer<|message|>One.\n\nTwo.weather;clock;<|end|>",
        "user<|message|>Hi<|end|>",
        "assistant<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>",
        "assistant to=functions.weather<|channel|>commentary json<|message|>{}<|call|>",
        "functions.weather<|message|>Rain<|end|>",
        "assistant to=functions.clock<|channel|>commentary json<|message|>{}<|call|>",
        "functions.clock<|message|>Noon<|end|>",
        "assistant",
    ]


def test_a_choice_may_have_a_default_that_is_no_string(tiny):
    joining = "{% for own in tools[0].function.parameters.properties.values() %}{{ '=' + own.default }}"
    model = ChatModel(tiny, GPT_OSS._replace(template=joining + "{% endfor %}" + TEMPLATE))
    assert model.prompt(tools=[tool("a", n={"enum": [1, 2], "default": 2})]).startswith("=2<|start|>")


def test_an_earlier_answer_cannot_hold_markers(model):
    def markers(content):
        token_ids = model.encode(messages=[{"role": "assistant", "content": content}])[1].token_ids
        return [token for token in token_ids if token in model.vocabulary.special_ids]

    assert markers(THOUGHT + FINAL) == markers("Yes.")
