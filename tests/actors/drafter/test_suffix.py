import random

import pytest

from greenroom.actors.drafter import suffix
from greenroom.actors.drafter.suffix import SuffixDrafter
from greenroom.actors.drafter.suffix_index import MAX_MATCH, MAX_OCCURRENCES, SuffixIndex
from greenroom.transport.messages import DraftContext, Prices, Propose, Scope


def context(id, tokens, scope=Scope()):  # noqa: B008
    return DraftContext(id, scope, len(tokens) - 1, True, list(tokens))


def draft(drafter, stream, ended=()):
    drafts = drafter.propose(Propose(0, Prices(0.05), [stream], list(ended)))
    return drafts[0].token_ids if drafts else []


@pytest.mark.parametrize("seed", range(40))
def test_matches_are_those_of_a_brute_force_search(seed):
    rng, index, text = random.Random(seed), SuffixIndex(), []
    for _ in range(60):
        start = rng.randint(0, len(text))
        new = text[start : start + rng.randint(0, 40)] if rng.random() < 0.1 else []
        new += rng.choices(range(12), k=rng.randint(not new, 2))
        text += new
        index.extend(new)

        def after(length, text=text):
            return [p for p in range(len(text) - 1, length - 1, -1) if text[p - length : p] == text[-length:]]

        recent = next(filter(None, map(after, (4, 2, 1))), [])[:MAX_OCCURRENCES]
        best = next((n for n in range(MAX_MATCH, 0, -1) if set(after(n)) & set(recent)), 0)
        assert index.longest_matches(index) == (best, [p for p in recent if p in after(best)])


def test_a_copy_of_the_prompt_is_drafted_with_falling_confidence():
    (own,) = SuffixDrafter().propose(Propose(0, Prices(0.2), [context(1, [*range(100), *range(10, 30)])], []))
    assert len(own.token_ids) > 8 and own.token_ids == list(range(30, 30 + len(own.token_ids)))
    assert own.confidences == sorted(own.confidences, reverse=True) and own.confidences[-1] >= 0.2


def test_the_most_frequent_continuation_wins():
    assert draft(SuffixDrafter(), context(1, [1, 7, 8, 2, 7, 8, 3, 7, 9, 4, 7]))[0] == 8


@pytest.mark.parametrize("other", [Scope(tenant="b"), Scope(tenant="a", salt="x"), Scope()])
def test_past_answers_draft_only_in_their_own_scope(other):
    drafter, own = SuffixDrafter(), Scope(tenant="a")
    assert draft(drafter, context(2, range(10), other), ended=[context(1, range(14), own)]) == []
    assert draft(drafter, context(3, range(10), own)) == [10, 11, 12, 13]


def test_old_answers_are_forgotten(monkeypatch):
    monkeypatch.setattr(suffix, "HISTORY_TOKENS", 20)
    drafter = SuffixDrafter()
    ended = [context(id, range(100 * id, 100 * id + 30)) for id in range(3)]
    assert draft(drafter, context(5, range(10)), ended) == []
    assert draft(drafter, context(6, range(100, 110)))[0] == 110


def test_guesses_that_keep_failing_become_rare():
    rng, drafter = random.Random(0), SuffixDrafter()
    lengths = [len(draft(drafter, context(1, [rng.randrange(200)]))) for _ in range(1500)]
    # By the end every token has occurred before, so every step has a match to guess from.
    assert sum(lengths[:300]) > 0 and sum(lengths[-300:]) < 15
