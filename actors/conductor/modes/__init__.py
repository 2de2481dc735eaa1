"""The collaboration modes. A new one is a struct in spec/collaborations.py, a file here, and a line below.

A mode's module has `run(team, spec)`, and `check(job, spec)`, which raises what it cannot honour.
"""

import asyncio
from types import ModuleType

from greenroom.actors.conductor.job import Job
from greenroom.actors.conductor.modes import beam_search, cascade, fusion, ratings, remom, workflow
from greenroom.actors.conductor.modes.common import refuse
from greenroom.actors.conductor.team import Team
from greenroom.spec.collaborations import BeamSearch, Cascade, Collaboration, Fusion, Ratings, Remom, Workflow
from greenroom.spec.errors import RequestError

MODES: dict[type[Collaboration], ModuleType] = {
    Cascade: cascade,
    Ratings: ratings,
    Remom: remom,
    Fusion: fusion,
    Workflow: workflow,
    BeamSearch: beam_search,
}


def check_collaboration(job: Job, spec: Collaboration) -> None:
    request = job.request
    refuse(
        spec,
        tools=bool(job.conversation.tools),  # a tool loop must stay on one model
        echo=request.text.echo,
        prompt_logprobs=request.sampling.prompt_logprobs is not None,
        return_token_ids=request.text.return_token_ids,
        min_tokens=request.sampling.min_tokens > 0,
        prompt_cache_options=request.prewarm,
        max_tokens=request.max_tokens == 0,
    )
    MODES[type(spec)].check(job, spec)
    for member in spec.members:
        if upstream := job.upstreams.get(member):
            upstream.check(request)


async def collaborate(job: Job, spec: Collaboration) -> None:
    try:
        async with asyncio.timeout(spec.timeout_s):
            await MODES[type(spec)].run(Team(job, spec), spec)
    except TimeoutError:
        raise RequestError(f"The collaboration took over {spec.timeout_s:g} s.", status=504) from None
