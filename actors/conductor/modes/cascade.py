"""Confidence cascade: models answer in turn, until one is sure enough of its own tokens."""

import math
from statistics import fmean

from msgspec.structs import replace

from greenroom.actors.conductor.job import Job
from greenroom.actors.conductor.modes.common import refuse
from greenroom.actors.conductor.team import Team
from greenroom.spec.collaborations import Cascade
from greenroom.transport.messages import Delta, ScoredToken

_NATS = 3.0  # the scale of both scores


def check(job: Job, spec: Cascade) -> None:
    refuse(spec, n=job.request.n > 1)


def confidence(tokens: list[ScoredToken], method: str) -> float:
    """From 0 to 1. An answer without scores has none."""
    logprobs = [token.logprob for token in tokens if token.logprob is not None]
    tops = ([each.logprob or 0.0 for each in token.alternatives[:2]] for token in tokens)
    margins = [top[0] - top[1] for top in tops if len(top) == 2]
    by_logprob = min(1.0, max(0.0, 1 + fmean(logprobs) / _NATS)) if logprobs else 0.0
    by_margin = 1 - math.exp(-max(0.0, fmean(margins)) / _NATS) if margins else 0.0
    return {"logprob": by_logprob, "margin": by_margin, "blend": (by_logprob + by_margin) / 2}[method]


async def run(team: Team, spec: Cascade) -> None:
    *cheaper, last = spec.models
    asked = team.request.sampling.logprobs
    scoring = replace(
        team.request.sampling, logprobs=max(asked or 0, 0 if spec.confidence == "logprob" else 2)
    )
    for tried, model in enumerate(cheaper):
        request = replace(team.candidate(team.tokens_left // (len(spec.models) - tried)), sampling=scoring)
        call = await team.ask(model, "attempt", request, spec.call_timeout_s)
        if call.error:
            continue
        tokens = [token for delta in call.deltas for token in delta.logprobs or ()]
        score = call.facts["confidence"] = round(confidence(tokens, spec.confidence), 4)
        if score >= spec.threshold:
            await team.give([_as_asked(delta, asked) for delta in call.deltas], call)
            return
    await team.stream(last, "answer", team.candidate(team.tokens_left))


def _as_asked(delta: Delta, alternatives: int | None) -> Delta:
    if alternatives is None:
        return replace(delta, logprobs=None)
    scores = [replace(each, alternatives=each.alternatives[:alternatives]) for each in delta.logprobs or ()]
    return replace(delta, logprobs=scores)
