"""From a sequence's rows of a step's result to its new tokens, and to what the router is told."""

from typing import Any

from greenroom.actors.scheduler.sequence import Sequence
from greenroom.spec import clock
from greenroom.transport.messages import Admitted, FinishReason, Output, StepResult, Verdict, verified


def take_rows(
    sequence: Sequence, result: StepResult, row: int, rows: int, draft: list[int], tally: dict[str, Any]
) -> Output:
    index = len(sequence.tokens) - sequence.prompt_length
    prompt_scores = None
    if sequence.num_to_score:
        scored = min(rows, sequence.num_to_score)
        prompt_scores = [result.scores[row + offset] for offset in range(scored)]
        sequence.num_to_score -= scored
        row += scored
        if scored == rows:
            return Output(sequence.id, index, [], None, None, prompt_scores)

    admitted = None
    if index == 0:
        sequence.first_output_at = clock.now()
        admitted = Admitted(sequence.num_cached, sequence.queued_s or 0.0, dict(sequence.brought) or None)
        tally["prefix_queries"] += sequence.prompt_length
        tally["prefix_hits"] += sequence.num_cached
    stops = sequence.sampling.stop_token_ids
    if draft:
        new = verified(draft, result.token_ids[row : row + rows])
        new = new[: next((count for count, token in enumerate(new, 1) if token in stops), None)]
        tally["draft_tokens"] += len(draft)
        tally["accepted_tokens"] += len(new) - 1
        tally.setdefault("verdicts", []).append(Verdict(sequence.guessed_by, len(draft), len(new) - 1))
    else:
        new = [result.token_ids[row]] if sequence.max_tokens else []
    sequence.tokens += new
    scores = None
    if sequence.sampling.logprobs is not None:
        scores = [result.scores[row + offset] for offset in range(len(new))]
    finish: FinishReason | None = None
    if new and new[-1] in stops:
        finish = "stop"
    elif index + len(new) >= sequence.max_tokens:
        finish = "length"
    return Output(sequence.id, index, new, finish, scores, prompt_scores, admitted)
