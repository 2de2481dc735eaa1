import pytest

from support.chat_models import FAMILIES, THINKER, ChatModel, Family, joined, tool
from support.checkpoints import CHAT_TEMPLATE

SPLIT = [("reasoning", "Hm, so."), ("text", "yes")]
CHOICE = {"structured_outputs": {"choice": ["yes", "\n no"]}}
OPENED, CLOSED = {"reasoning_effort": "high"}, {"reasoning_effort": "none"}


@pytest.fixture(scope="module", params=["tokens", "text"])
def model(tiny, request):
    """Its markers are tokens, or are spelt out."""
    return ChatModel(tiny, THINKER if request.param == "tokens" else THINKER._replace(added=()))


@pytest.mark.parametrize(
    ("answer", "fields", "expected"),
    [
        ("\n<think>\nHm, so.\n</think>\n\nyes", {}, SPLIT),
        ("Hm, so.\n</think>\n\nyes", OPENED, SPLIT),
        ("<think>Hm, so.</think>yes", OPENED, SPLIT),
        ("<think>\n\n</think>\n\nyes", {}, SPLIT[1:]),
        ("Hm, so. </thi", OPENED, [("reasoning", "Hm, so. </thi")]),
        (" Write <think>, then </think>.", {}, [("text", " Write <think>, then </think>.")]),
        ("Hm\n", OPENED | CHOICE, [("reasoning", "Hm")]),
        ("Hm</think>\n\n\n no", OPENED | CHOICE, [("reasoning", "Hm"), ("text", "\n no")]),
    ],
)
def test_reasoning_is_split_from_text(model, answer, fields, expected):
    assert model.parts(answer, **fields) == expected


def test_reasoning_tokens_are_counted(model):
    thought = model.ids("Hm, so.\n</think>")
    [delta] = model.deltas([thought + model.ids("\n\nyes")], **OPENED)
    assert delta.reasoning_tokens == len(thought)


def test_a_prompt_that_closes_the_reasoning_needs_no_parser(model):
    assert model.deltas([model.ids("yes")], **CLOSED)[0].parts is None


@pytest.mark.parametrize(("said", "expected"), [("<think>Well", SPLIT), ("Well", None)])
def test_a_continued_message_may_be_in_its_reasoning(model, said, expected):
    messages, answer = [{"role": "assistant", "content": said}], "Hm, so.</think>yes"
    parts = model.parts(answer, messages=messages, continue_final_message=True)
    assert parts == (expected or [("text", answer)])


def test_a_constraint_applies_after_the_reasoning(model):
    answers = ["yes", "Hm.</think>\n\nyes", "<think>Hm.</think>\n\nyes", "<think>Hm.</think>\n\nperhaps"]
    assert [model.allows(text, **CHOICE) for text in answers] == [True, False, True, False]
    assert [model.allows(text, **CHOICE, **CLOSED) for text in answers] == [True, False, False, False]
    assert [model.allows(text, **CHOICE, **OPENED) for text in answers[:2]] == [False, True]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_follow_the_reasoning(model, choice):
    answer = '<think>Hm.</think>\n\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    fields = {"tools": [tool("clock", strict=True)], "tool_choice": choice}
    assert model.allows(answer, **fields)
    assert not model.allows(answer.replace("{}", '{"a": 1}'), **fields)
    assert model.parts(answer, **fields) == [("reasoning", "Hm."), ("call", "clock"), ("arguments", "{}")]


@pytest.mark.parametrize("kind", ["special", "added"])
def test_mistrals_markers(tiny, kind):
    model = ChatModel(tiny, Family("{# [THINK] #}" + CHAT_TEMPLATE, "", **{kind: ("[THINK]", "[/THINK]")}))
    answer = "[THINK]Hm, so.[/THINK]yes"
    assert joined(model.deltas([model.ids(answer)])) == SPLIT
    assert model.allows(answer, **CHOICE)
    assert not model.allows(answer.replace("yes", "[/THINK]yes"), **CHOICE)


def test_a_flag_outranks_the_template(tiny):
    answer = "<think>Hm, so.</think>yes"
    assert ChatModel(tiny, FAMILIES["generic"], reasoning_parser="qwen3").parts(answer) == SPLIT
    assert ChatModel(tiny, THINKER, reasoning_parser="none").parts(answer) == [("text", answer)]
