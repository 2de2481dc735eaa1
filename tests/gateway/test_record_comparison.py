from msgspec.structs import replace

from greenroom.gateway.records.comparison import first_difference, likely_causes
from greenroom.spec.records import Answer, Attempt, Difference, RequestRecord

ATTEMPT = Attempt(engine="a", numerics="cpu/1", weights="aa", weight_version="1", from_token=0)
ANSWER = Answer(
    text="abc", token_ids=[1, 2, 3], logprobs=[-1.0, -2.0, -3.0], finish_reason="stop", attempts=[ATTEMPT]
)
RECORD = RequestRecord(
    version=1, id="i", tenant="", model="m", began=0, seconds=1, outcome="completed", answers=[ANSWER]
)


def difference(was=ANSWER, **changes):
    return first_difference([ANSWER, was], [ANSWER, replace(ANSWER, **changes)])


def test_the_earliest_difference_is_found():
    assert difference() is None
    assert difference(token_ids=[1, 2, 4], logprobs=[-1.0, -2.5, -9.0]) == Difference(
        1, "logprobs", 1, -2, -2.5
    )
    assert difference(token_ids=[1, 5, 3], logprobs=[-1.0, -2.5, -3.0]) == Difference(1, "token_ids", 1, 2, 5)
    assert difference(token_ids=[1, 2, 3, 4]) == Difference(1, "token_ids", 3, None, 4)
    assert difference(text="abd") == Difference(1, "text", None, "abc", "abd")
    assert difference(parts=[("call", "abc")]).field == "parts"  # as from another tool parser
    assert first_difference([ANSWER], []).field == "answers"


def test_an_answer_that_was_cut_off_is_compared_as_far_as_it_went():
    cut = Answer(text="ab", token_ids=[1, 2], logprobs=[-1.0, -2.0])
    assert difference(cut) is None
    assert difference(cut, token_ids=[1]) == Difference(1, "token_ids", 1, 2, None)
    assert difference(Answer(text="ab")) is None
    assert difference(Answer(text="ax")).field == "text"  # an upstream gives no tokens
    assert difference(Answer(parts=[("reasoning", "H")]), parts=[("reasoning", "Hm"), ("call", "f")]) is None
    assert difference(Answer(parts=[("call", "g")]), parts=[("call", "f")]).field == "parts"


def test_each_cause_is_named():
    def causes(record=RECORD, **changes):
        answers = [replace(ANSWER, attempts=[replace(ATTEMPT, **changes)])]
        return " ".join(likely_causes(replace(RECORD, prompt_digest="p"), replace(record, answers=answers)))

    assert "may have been edited" in causes(engine="b")
    assert causes(weights="bb") == "The weights' digest was 'aa', and is now 'bb'."
    assert causes(weight_version="2") == "The weight version was '1', and is now '2'."
    assert "does not promise" in causes(numerics="reference/2")
    assert "template" in causes(replace(RECORD, prompt_digest="q"))
    assert "adapter" in causes(replace(RECORD, adapter="x"))
