"""Workloads that come from JSON Lines files: a user's own prompts, and Mooncake's traces."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from greenroom.cli.bench.workloads import Conversation, Request, Synthetic
from greenroom.spec.errors import SetupError
from greenroom.spec.sizes import ceil_div
from greenroom.spec.text_files import read_text

TRACE_BLOCK = 512  # the tokens that one hash id stands for

Length = Annotated[int, Meta(ge=1, lt=2**31)]
Text = Annotated[str, Meta(min_length=1)]
Kind = TypeVar("Kind")


class _PromptLine(msgspec.Struct):
    prompt: Text | Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)] | Text], Meta(min_length=1)] | None = (
        None
    )
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None


class _TraceLine(msgspec.Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # milliseconds
    input_length: Length
    output_length: Length
    hash_ids: list[int]

    def lengths(self, block: int) -> tuple[int, int]:
        """The input and output lengths, once a hash id stands for `block` tokens."""
        return ceil_div(self.input_length * block, TRACE_BLOCK), ceil_div(
            self.output_length * block, TRACE_BLOCK
        )


def _objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's place, for errors, and its object."""
    text, cure = read_text(path), "Write one JSON object on each line."
    if not text.strip():
        raise SetupError(f"{path} is empty.", cure)
    for number, line in enumerate(text.split("\n"), 1):  # splitlines() would also cut inside strings
        place = f"{path}, line {number}"
        if not (line := line.lstrip("\ufeff")).strip():  # files joined with `cat` keep their marks
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = (
                f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else error
            )
            raise SetupError(f"{place} is not valid JSON: {reason}.", cure) from None
        if not isinstance(value, dict):
            raise SetupError(f"{place} is not a JSON object.", cure)
        yield place, value


def _convert(place: str, value: dict[str, Any], kind: type[Kind]) -> Kind:
    try:
        return msgspec.convert(value, kind, strict=False)  # exports write 16 as 16.0 or "16"
    except msgspec.ValidationError as error:
        raise SetupError(f"{place}: {error}.", "Correct or remove that line.") from None


def jsonl_requests(*, file: Path, requests: int | None, field: str, output_len: int) -> list[Request]:
    found = []
    for place, value in itertools.islice(_objects(file), requests):
        line = _convert(place, value | {"prompt": value.get(field)}, _PromptLine)
        if line.prompt is None and line.messages is None:
            keys = [key for key in value if value[key] is not None]
            raise SetupError(
                f"{place} has no value for {field!r} or 'messages'.",
                f"Add one, or give --field the key that holds the prompt. The line has {keys}.",
            )
        found.append(
            Request(_prompt(place, line), line.max_completion_tokens or line.max_tokens or output_len)
        )
    return found


def _prompt(place: str, line: _PromptLine) -> Conversation | str | list[int]:
    match line.prompt, line.messages:
        case None, list(messages):
            return Conversation(messages)
        case _, list():
            raise SetupError(f"{place} has both a prompt and 'messages'.", "Keep one.")
        case str(text), _:
            return text
        case list(turns), _ if all(isinstance(turn, str) for turn in turns):
            return str(turns[0])  # later turns depend on the answer
    return _convert(place, {"prompt": line.prompt}, dict[str, list[int]])["prompt"]


def mooncake_requests(
    *, file: Path, requests: int | None, speed: float, length_scale: float, fit_context: int | None
) -> list[Request]:
    lines = []
    for place, value in itertools.islice(_objects(file), requests):
        line = _convert(place, value, _TraceLine)
        if len(line.hash_ids) < line.input_length // TRACE_BLOCK:
            raise SetupError(
                f"{place} has {len(line.hash_ids)} hash ids for {line.input_length} tokens.",
                f"Give one id for every {TRACE_BLOCK} tokens.",
            )
        lines.append(line)
    lines.sort(key=lambda line: line.timestamp)

    # Blocks shrink with the lengths, so the same share of each prompt is still shared.
    block = max(1, round(TRACE_BLOCK * length_scale))
    if fit_context:
        block = _largest_block(lines, block, fit_context)
    found = []
    for index, line in enumerate(lines):
        input_length, output_length = line.lengths(block)
        names = [*(f"block {hash_id}" for hash_id in line.hash_ids), f"own {index}"]
        sizes = (min(block, input_length - start) for start in range(0, input_length, block))
        arrival = (line.timestamp - lines[0].timestamp) / 1000 / speed
        found.append(Request(Synthetic(tuple(zip(names, sizes, strict=False))), output_length, arrival))
    return found


def _largest_block(lines: list[_TraceLine], most: int, context: int) -> int:
    for block in range(most, 0, -1):
        if all(sum(line.lengths(block)) <= context for line in lines):
            return block
    least = max(sum(line.lengths(1)) for line in lines)
    raise SetupError(f"The trace cannot shrink to {context} tokens.", f"Give --fit-context {least} or more.")
