"""ReMoM: rounds of drafts, each of which reads the round before, and then one synthesis."""

from itertools import cycle

from greenroom.actors.conductor.modes.common import check_drafting, numbered
from greenroom.actors.conductor.team import Draft, Team
from greenroom.spec.collaborations import Remom

check = check_drafting
_IMPROVE = (
    "Here are some drafts of an answer. They may have mistakes.\n\n{drafts}\n\n"
    "Check them, and write your own best answer to my request above. Do not mention the drafts."
)


async def run(team: Team, spec: Remom) -> None:
    models, addition = cycle(spec.models), ""
    for number, breadth in enumerate(spec.breadth_schedule, 1):
        prompt = team.conversation.extended(addition) if addition else team.request.prompts[0]
        drafts = [Draft(next(models), f"round {number}", prompt, spec.temperature) for _ in range(breadth)]
        calls = await team.drafts(spec, drafts, sum(spec.breadth_schedule[number:]), spec.quorum)
        addition = _IMPROVE.format(drafts=numbered(calls))
    await team.conclude(spec.synthesizer or spec.models[0], "answer", addition)
