"""What one engine's work costs, and the file that says so. docs/simulate.md is the reference."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from greenroom.spec.cache_shape import Tails
from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.toml_files import check_keys, check_version, convert_table, read_toml

COSTS_VERSION = 1
ESTIMATES = {path.stem: path for path in sorted(Path(__file__).with_name("estimates").glob("*.toml"))}

Seconds = Annotated[float, Meta(ge=0, le=1e4)]
Count = Annotated[int, Meta(ge=1, lt=2**31)]
Rate = Annotated[float, Meta(ge=1, le=1e18)]
Curve = tuple[tuple[Count, Seconds], ...]  # points, with straight lines between them


class Shape(NamedTuple):
    """All of a step that its time depends on."""

    rows: int
    output_rows: int
    context_tokens: int  # whose KV it reads: each sequence's, once
    attention_pairs: int  # of a row and a token that it attends to

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int, int, int]]) -> "Shape":
        rows = output_rows = context = pairs = 0
        for _, start, count, outputs in spans:
            rows += count
            output_rows += outputs
            context += start + count
            pairs += count * start + count * (count + 1) // 2
        return cls(rows, output_rows, context, pairs)


def along(curve: Curve, count: int) -> float:
    """It starts from (0, 0), and its last line goes on for ever."""
    if not curve:
        return 0.0
    index = min(bisect_left(curve, (count,)), len(curve) - 1)
    (low, low_s), (high, high_s) = curve[index - 1] if index else (0, 0.0), curve[index]
    return low_s + (high_s - low_s) * (count - low) / (high - low)


class StepCosts(msgspec.Struct, frozen=True):
    rows: Annotated[Curve, Meta(min_length=2)]  # the first point is mostly the reading of the weights
    output_rows: Curve = ()
    context_token_s: Seconds = 0.0
    attention_pair_s: Seconds = 0.0

    def seconds(self, shape: Shape) -> float:
        rows, output_rows, context, pairs = shape
        attention_s = context * self.context_token_s + pairs * self.attention_pair_s
        return along(self.rows, rows) + along(self.output_rows, output_rows) + attention_s


class EngineCosts(msgspec.Struct, frozen=True):
    step_tokens: Count
    steps_in_flight: Annotated[int, Meta(ge=1, le=2)] = 1
    # The device idles for this long between two steps, while Python schedules.
    gap_s: Seconds = 0.0
    gap_sequence_s: Seconds = 0.0
    per_machine: Count = 1


class Cache(msgspec.Struct, frozen=True):
    blocks: Count
    block_size: Count
    block_bytes: Annotated[int, Meta(ge=1, lt=2**50)]
    max_model_len: Count
    tail_blocks: tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...] = ()
    has_state: bool = False

    @property
    def tails(self) -> Tails:
        return Tails(self.tail_blocks, self.has_state)

    @property
    def longest_sequence(self) -> int:
        return min(self.max_model_len, (self.blocks - self.tails.least_blocks(self.blocks)) * self.block_size)

    def with_block_size(self, size: int) -> "Cache":
        """The same memory, cut otherwise."""
        if size != self.block_size and self.tail_blocks:
            raise SetupError(
                "This model keeps windows or states, whose blocks cannot be cut to another size.",
                "Leave out --block-size here, and give it to `greenroom simulate fit`.",
            )
        blocks, block_bytes = self.blocks * self.block_size // size, self.block_bytes * size / self.block_size
        return replace(self, blocks=blocks, block_size=size, block_bytes=max(1, round(block_bytes)))


class Transfer(msgspec.Struct, frozen=True):
    link_bytes_per_s: Rate  # into one engine, from the others
    copy_bytes_per_s: Rate  # between its cache and its staging memory, which holds up its steps


class Front(msgspec.Struct, frozen=True):
    """The gateway, tokenizer and router, with the client."""

    # What they add to the time to a first token.
    request_s: Seconds = 0.0
    prompt_token_s: Seconds = 0.0
    # The time that they take from an engine's step, where the engines leave them no core.
    step_s: Seconds = 0.0
    token_s: Seconds = 0.0


class Costs(msgspec.Struct, frozen=True, kw_only=True):
    description: str = ""
    source: Literal["measured", "estimate"] = "estimate"
    engine: EngineCosts
    cache: Cache
    step: StepCosts
    crowded_step: StepCosts | None = None  # while the machine's other engines are all busy
    transfer: Transfer
    front: Front = Front()


_TABLES: dict[str, Any] = {
    "engine": EngineCosts,
    "cache": Cache,
    "step": StepCosts,
    "crowded_step": StepCosts,
    "transfer": Transfer,
    "front": Front,
}


def load_costs(name_or_file: str) -> Costs:
    path = ESTIMATES.get(name_or_file, Path(name_or_file))
    if not path.exists():
        raise SetupError(
            f"{name_or_file!r} is neither a shipped estimate nor a file.",
            f"{suggest(name_or_file, ESTIMATES)} `greenroom simulate fit` writes a file.",
        )
    raw = read_toml(path, "cost file")
    try:
        check_version(raw, COSTS_VERSION)
        check_keys(raw, ("version", *Costs.__struct_fields__), "the top level")
        raw.pop("version", None)
        for name in raw.keys() & _TABLES.keys():
            raw[name] = convert_table(raw[name], _TABLES[name], f"[{name}]")
        _check(costs := convert_table(raw, Costs, "the top level"))
    except SetupError as error:
        raise SetupError(f"In the cost file {path}: {error}") from None
    return costs


def _check(costs: Costs) -> None:
    for name, step in (("step", costs.step), ("crowded_step", costs.crowded_step)):
        if step is None:
            continue
        for key, curve in (("rows", step.rows), ("output_rows", step.output_rows)):
            for before, after in pairwise(curve):
                if after[0] <= before[0] or after[1] < before[1]:
                    raise SetupError(
                        f"`{key}` in [{name}] goes from {list(before)} to {list(after)}.",
                        "Each point is [rows, seconds]. Rows must rise, and seconds may not fall.",
                    )
        if step.rows[0][0] != 1 or not step.rows[0][1]:
            raise SetupError(
                f"`rows` in [{name}] starts at {list(step.rows[0])}.",
                "Start with a step of one row, which takes some time, such as [1, 0.01].",
            )
    if costs.crowded_step and costs.engine.per_machine == 1:
        raise SetupError(
            "[crowded_step] does nothing with one engine on each machine.",
            "Remove it, or set `per_machine` in [engine].",
        )
    if costs.cache.has_state and not costs.cache.tail_blocks:
        raise SetupError("`has_state` in [cache] needs `tail_blocks`.", "Remove it, or add that key.")


def as_toml(costs: Costs) -> str:
    lines = [f"version = {COSTS_VERSION}"]
    for key, value in msgspec.to_builtins(costs).items():
        if isinstance(value, dict):
            lines += ["", f"[{key}]", *(f"{name} = {_value(each)}" for name, each in value.items())]
        elif value is not None:
            lines.append(f"{key} = {_value(value)}")
    return "\n".join(lines) + "\n"


def _value(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str):  # TOML has JSON's escapes, but no raw DEL and no surrogates
        value = re.sub("[\x7f\ud800-\udfff]", "?", value)
    return json.dumps(float(f"{value:.4g}") if isinstance(value, float) else value, ensure_ascii=False)
