"""One verification budget for the batch: which guesses repay their rows."""

from collections.abc import Container
from typing import NamedTuple

from greenroom.actors.scheduler.step_cost import StepCost
from greenroom.transport.messages import Draft


class Choice(NamedTuple):
    guesses: dict[int, list[int]]  # by sequence
    speedup: float  # the tokens a second that it expects, over those of a step with no drafting


def better_drafts(drafts: list[Draft], min_confidence: float) -> list[Draft]:
    """One for each sequence."""
    best: dict[int, Draft] = {}
    for draft in drafts:
        other = best.setdefault(draft.sequence_id, draft)
        if other is not draft and draft.worth(min_confidence) > other.worth(min_confidence):
            best[draft.sequence_id] = draft
    return list(best.values())


def choose(
    cost: StepCost, streams: int, drafts: list[Draft], drafting: float = 0.0, under_way: Container[int] = ()
) -> Choice:
    """Takes the surest guesses of the whole batch, as many as give the most tokens a second.

    `drafting` is the time that they took, as a share of a plain step's. The first guess of a sequence in
    `under_way` is at a token that a step in flight will give.
    """
    guesses = sorted(
        (-confidence, length, index)
        for index, draft in enumerate(drafts)
        for length, confidence in enumerate(draft.confidences, 1)
        if length > (draft.sequence_id in under_way)
    )
    tokens, time = float(streams), 1.0
    best_rate, best_count = tokens / (time + drafting), 0
    for count, (negative_confidence, _, _) in enumerate(guesses, 1):
        tokens -= negative_confidence
        time *= cost.growth(streams + count - 1)
        if tokens / (time + drafting) > best_rate:
            best_rate, best_count = tokens / (time + drafting), count
    # A draft's confidences only fall, so its longest chosen prefix comes last.
    chosen = {drafts[i].sequence_id: drafts[i].token_ids[:length] for _, length, i in guesses[:best_count]}
    return Choice(chosen, best_rate / streams)
