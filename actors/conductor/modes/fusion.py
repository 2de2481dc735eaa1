"""Fusion: a panel answers, a judge compares the answers in JSON, and a synthesis reads both."""

import msgspec

from greenroom.actors.conductor.modes.common import check_drafting, listed, numbered
from greenroom.actors.conductor.team import Draft, Team
from greenroom.spec.collaborations import Fusion

check = check_drafting
_FINDINGS = ("agreement", "contradictions", "partial_coverage", "unique_points", "gaps")
_POINTS = {"type": "array", "maxItems": 3, "items": {"type": "string", "maxLength": 160}}
_SCHEMA = msgspec.json.encode(
    {
        "type": "object",
        "properties": dict.fromkeys(_FINDINGS, _POINTS),
        "required": _FINDINGS,
        "additionalProperties": False,
    }
).decode()
_JUDGE = (
    "Do not answer yet. Compare these drafts of an answer.\n\n{drafts}\n\n"
    "Reply with a JSON object of short lists: what all say (agreement), where they conflict "
    "(contradictions), what only some cover (partial_coverage), what only one says (unique_points), "
    "and what all miss (gaps)."
)
_FUSE = (
    "Here are some drafts of an answer. They may have mistakes.\n\n{material}\n\n"
    "Keep what is right, settle the conflicts and fill the gaps, in one answer to my request above. "
    "Do not mention the drafts."
)


async def run(team: Team, spec: Fusion) -> None:
    panel = [Draft(model, "panel", team.request.prompts[0]) for model in spec.models]
    material = numbered(await team.drafts(spec, panel, 1, spec.quorum))
    prompt = team.conversation.extended(_JUDGE.format(drafts=material))
    [judge] = await team.drafts(spec, [Draft(spec.judge, "judge", prompt, 0.0, _SCHEMA)], 0, quorum=0)
    try:
        findings = msgspec.json.decode(judge.text, type=dict[str, list[str]])
    except msgspec.DecodeError:  # it failed or was cut off, and the drafts are still of use
        findings = None
    team.remark["analysis"] = findings
    if findings:
        material += "\n\n" + listed([("A comparison of the drafts", judge.text)])
    await team.conclude(spec.synthesizer or spec.judge, "answer", _FUSE.format(material=material))
