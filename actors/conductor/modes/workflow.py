"""Bounded workflow: steps that read each other's work. The operator fixes them, or a planner writes them."""

import msgspec

from greenroom.actors.conductor.modes.common import check_drafting, listed
from greenroom.actors.conductor.team import Draft, Team
from greenroom.spec.collaborations import Role, Workflow

check = check_drafting
_PLAN = (
    "Do not answer yet. Plan the work on my request above in at most {most} steps, as a JSON object with "
    'a list "steps". Each has a "model" to do it ({models}), a "task" in one sentence, and "needs": '
    "the numbers, from 1, of the earlier steps whose results it must read."
)
_ANSWER = "Write the answer to my request above. Do not mention the steps."


class Step(msgspec.Struct):
    model: str
    task: str
    needs: list[int]


class Plan(msgspec.Struct):
    steps: list[Step]


async def run(team: Team, spec: Workflow) -> None:
    roles = await _planned(team, spec, spec.planner) if spec.planner else list(spec.roles)
    names = [role.name for role in roles]
    needs = {r.name: names[:i] if r.needs is None else r.needs for i, r in enumerate(roles)}
    results: dict[str, str] = {}

    def brief(role: Role) -> str:
        work = listed((f"Result of {name}", results[name]) for name in needs[role.name])
        return f"{work}\n\nYour task: {role.task}".lstrip()

    *waiting, last = roles
    while waiting:  # a role needs only earlier ones, so some are always ready
        ready = [role for role in waiting if results.keys() >= set(needs[role.name])]
        waiting = [role for role in waiting if role not in ready]
        drafts = [Draft(role.model, role.name, team.conversation.extended(brief(role))) for role in ready]
        calls = await team.drafts(spec, drafts, len(waiting), quorum=len(ready))
        results |= {role.name: call.text for role, call in zip(ready, calls, strict=True)}
    await team.conclude(last.model, last.name, brief(last))


async def _planned(team: Team, spec: Workflow, planner: str) -> list[Role]:
    """With a plan that is cut off or out of bounds, the planner answers alone."""
    prompt = team.conversation.extended(_PLAN.format(most=spec.most_steps, models=" or ".join(spec.models)))
    draft = Draft(planner, "plan", prompt, 0.0, _schema(spec))
    [call] = await team.drafts(spec, [draft], spec.most_steps, quorum=1)
    try:
        steps = msgspec.json.decode(call.text, type=Plan).steps
    except msgspec.DecodeError:
        steps = []
    # An upstream need not have obeyed the schema.
    if len(steps) > spec.most_steps or any(step.model not in spec.models for step in steps):
        steps = []
    roles = []
    for number, step in enumerate(steps, 1):
        needs = tuple(f"step {earlier}" for earlier in range(1, number) if earlier in step.needs)
        roles.append(Role(name=f"step {number}", model=step.model, task=step.task, needs=needs))
    team.remark["plan"] = roles
    return [*roles, Role(name="answer", model=planner, task=_ANSWER)]


def _schema(spec: Workflow) -> str:
    def closed(**properties: object) -> dict[str, object]:
        return {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }

    number = {"type": "integer", "minimum": 1, "maximum": spec.most_steps}
    step = closed(
        model={"enum": list(dict.fromkeys(spec.models))},
        task={"type": "string", "minLength": 1, "maxLength": 200},
        needs={"type": "array", "items": number, "maxItems": spec.most_steps - 1},
    )
    steps = {"type": "array", "items": step, "minItems": 1, "maxItems": spec.most_steps}
    return msgspec.json.encode(closed(steps=steps)).decode()
