"""Ratings: every model answers, each as one choice, for the client to compare. Nothing is scored here."""

from greenroom.actors.conductor.job import Job
from greenroom.actors.conductor.team import Team, all_of
from greenroom.spec.collaborations import Ratings
from greenroom.spec.errors import RequestError


def check(job: Job, spec: Ratings) -> None:
    if job.request.n != (count := len(spec.models)):
        raise RequestError(
            f"This model is a ratings collaboration, and gives a choice from each of {count} models. "
            f"Set `n` to {count}, on /v1/chat/completions or /v1/completions.",
            "n",
        )


async def run(team: Team, spec: Ratings) -> None:
    request = team.candidate(team.tokens_left // len(spec.models))
    streams = (team.stream(model, f"choice {i}", request, i) for i, model in enumerate(spec.models))
    await all_of(streams, spec.max_concurrent)
