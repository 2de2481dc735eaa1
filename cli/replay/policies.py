"""What another topology's [auto] table would have decided for records. It runs no model."""

import argparse
from collections import Counter

import msgspec
from msgspec.structs import replace

from greenroom.actors.conductor.conversation import read_conversation
from greenroom.actors.conductor.policy import Evidence, Route, route
from greenroom.actors.conductor.signals import measure_all
from greenroom.actors.topologies import find_topology
from greenroom.cli.replay.answers import say
from greenroom.cli.replay.sources import Source
from greenroom.gateway.records.requests import restored_prompt
from greenroom.spec.auto import AutoSpec
from greenroom.spec.errors import RequestError, SetupError
from greenroom.spec.records import RequestRecord
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Generate, TextOptions

_SESSIONS = {"tool_loop": ", held by a tool loop", "stayed": ", kept by its session's warm prefix"}


def replay_policy(source: Source, arguments: argparse.Namespace) -> bool:
    """Whether every routed request would have gone to the same model."""
    if (auto := find_topology(arguments.topology).conducting.auto) is None:
        raise SetupError(f"The topology {arguments.topology} has no policy.", "Give it an [auto] table.")
    counts: Counter[str] = Counter()
    for record in source.records():
        if (was := _recorded_route(record)) is None:
            continue
        try:
            now = _reroute(auto, record)
        except (ValueError, RequestError) as error:
            counts["unknown"] += 1
            line = f"{record.id}: unknown. {error}"
            say(arguments, {"id": record.id, "recorded": was, "replayed": None, "reason": str(error)}, [line])
            continue
        is_same = now.model == was.model
        counts["unchanged" if is_same else f"from {was.model} to {now.model}"] += 1
        line = f"{record.id}: {'same' if is_same else 'changed'}: was {_told(was)}, would be {_told(now)}."
        say(arguments, {"id": record.id, "recorded": was, "replayed": now}, [line])
    if not counts:
        raise SetupError("There is no decision to compare.", 'Only requests for `model: "auto"` have one.')
    if counts.total() > 1 and not arguments.json:
        totals = ", ".join(f"{count} {words}" for words, count in counts.most_common())
        say(arguments, None, [f"{counts.total()} routed requests: {totals}."])
    return counts.keys() == {"unchanged"}


def _recorded_route(record: RequestRecord) -> Route | None:
    try:
        return msgspec.convert(record.remarks.get("routing"), Route)
    except msgspec.ValidationError:  # it named its model, or was a call made for another request
        return None


def _reroute(auto: AutoSpec, record: RequestRecord) -> Route:
    """Similarities are the recorded ones, as they need the encoder. All else is measured again."""
    if record.request is None:
        raise ValueError("Its prompt was too large to keep.")
    prompts = list(map(restored_prompt, record.request.prompts))
    try:
        evidence = msgspec.convert(record.remarks["routing"], Evidence)
        conversation = read_conversation(
            Generate("", prompts, 1, SamplingParams(), TextOptions(), None, None)
        )
        measured = measure_all(auto, conversation, record.tenant)
    except (msgspec.ValidationError, LookupError, TypeError):
        raise ValueError("Its record has been damaged.") from None
    # The name may have been that of another type of signal then.
    kept = {
        name: value
        for name, value in evidence.signals.items()
        if name in auto.similarities and isinstance(value, float | None)
    }
    if (found := route(auto, replace(evidence, signals=kept | measured))) is None:
        missing = ", ".join(sorted(auto.similarities.keys() - kept.keys()))
        raise ValueError(f"It depends on a similarity that was not measured then: {missing}.")
    return found


def _told(found: Route) -> str:
    reason = "no decision" if found.verdict == "tool_loop" else found.decision or "default"
    return f"{found.model} ({reason}{_SESSIONS.get(found.verdict, '')})"
