"""Has the server run records again, and tells how the answers compare."""

import argparse
import json
import sys
from collections import Counter

import msgspec

from greenroom.cli.chat.screen import neutralised
from greenroom.cli.replay.sources import Refusal, Source
from greenroom.spec.errors import SetupError
from greenroom.spec.records import Difference, Replay, RequestRecord

_PLACES = {
    "token_ids": "token {}",
    "logprobs": "the log-probability of token {}",
    "prompt_logprobs": "the log-probability of prompt token {}",
    "answers": "the number of answers",
    "parts": "the reasoning or the tool calls",
}
_CONTEXT = 40  # characters on each side of where two texts part


def replay_answers(source: Source, arguments: argparse.Namespace) -> bool:
    """Whether all were identical. One that cannot be run does not stop the others."""
    counts: Counter[str] = Counter()
    for record in source.records():
        body = {"record": record, "model": arguments.model}
        try:
            replay = source.server.ask("/records/replay", body, Replay)
        except Refusal as refusal:
            counts["not run"] += 1
            say(arguments, {"id": record.id, "refusal": str(refusal)}, [f"{record.id}: not run. {refusal}"])
            continue
        counts["identical" if replay.identical else "different"] += 1
        say(arguments, replay, _describe(record, replay))
    if counts.total() > 1 and not arguments.json:
        print(f"{counts.total()} records: {', '.join(f'{count} {word}' for word, count in counts.items())}.")
    if counts["not run"]:
        raise SetupError(f"{counts['not run']} of {counts.total()} could not be run.")
    return not counts["different"]


def say(arguments: argparse.Namespace, value: object, lines: list[str]) -> None:
    """The JSON is in ASCII, so in neither form can a record's text drive a terminal."""
    text = json.dumps(msgspec.to_builtins(value)) if arguments.json else neutralised("\n".join(lines))
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), flush=True)


def _describe(record: RequestRecord, replay: Replay) -> list[str]:
    if replay.error:
        return [f"{replay.id}: identical. It failed again with {replay.error[0]}: {replay.error[1]}"]
    if replay.difference is None:
        counts = {"token": replay.tokens, "log-probability": replay.logprobs, "vector": replay.vectors}
        told = [_counted(count, noun) for noun, count in counts.items() if count]
        told = told or ["the text" if record.has_output else "no tokens"]
        extent = "" if record.outcome == "completed" else f", as far as the {record.outcome} request went"
        return [f"{replay.id}: identical: {' and '.join(told)}, bit for bit{extent}."]
    lines = [f"{replay.id}: different. {_where(replay.difference, len(record.answers))}"]
    if replay.texts and replay.texts[0] != replay.texts[1]:
        partings = (at for at, (one, other) in enumerate(zip(*replay.texts, strict=False)) if one != other)
        at = next(partings, min(map(len, replay.texts)))
        for name, text in zip(("recorded", "replayed"), replay.texts, strict=True):
            lines.append(f"  {name}: {text[max(0, at - _CONTEXT) : at + _CONTEXT]!r}")
    return lines + [f"  likely cause: {cause}" for cause in replay.causes]


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun.replace('ity', 'itie')}s"


def _where(found: Difference, num_answers: int) -> str:
    place = _PLACES.get(found.field, f"the {found.field.replace('_', ' ')}").format(found.position)
    place += f" of answer {found.answer}" if num_answers > 1 and found.field != "answers" else ""
    if found.field in ("text", "parts", "vector"):
        return f"The first difference is in {place}."
    return f"The first difference is in {place}: it was {found.recorded}, and is now {found.replayed}."
