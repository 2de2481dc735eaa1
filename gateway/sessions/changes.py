"""Which parts of a request differ from an earlier one's, named as the client wrote them."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from greenroom.gateway.errors import Json
from greenroom.transport.messages import DIGEST_BYTES, Fingerprint

# The template variables that a chat's `reasoning_effort` sets.
_EFFORT = ("reasoning_effort", "enable_thinking", "thinking")


class Names:
    """A chat's names for its parts. A dialect that translates to a chat has its own."""

    effort: ClassVar = "reasoning_effort"
    verbosity: ClassVar = "chat_template_kwargs.verbosity"

    def __init__(self, template_kwargs: Container[str] = ()) -> None:
        self.template_kwargs = template_kwargs

    def instructions(self) -> str:
        return "messages[0]"  # the earlier request was a response, and this is where a chat has them

    def message(self, index: int, piece: int) -> str:
        return f"messages[{index}]"

    def tool(self, index: int) -> str:
        return f"tools[{index}]"


@dataclass(frozen=True)
class Change:
    reason: str  # one of OpenAI's
    param: str
    details: Json = field(default_factory=dict)


def shared_digests(first: bytes, second: bytes) -> int:
    """How many digests both begin with. A binary search, since a long prompt has thousands."""
    low, high = 0, min(len(first), len(second)) // DIGEST_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        if first[: middle * DIGEST_BYTES] == second[: middle * DIGEST_BYTES]:
            low = middle
        else:
            high = middle - 1
    return low


def changes(old: Fingerprint, new: Fingerprint, names: Names) -> list[Change]:
    """Of a prompt whose tokens differ: the first tool, the first message, and everything else."""
    switches = [
        Change("input_changed", name)
        for name, now in new.switches.items()
        if old.switches.get(name, now) != now
    ]
    if new.instructions is None:
        return switches if switches and old.instructions is None else [Change("input_changed", "prompt")]
    return [*_chat_changes(old, new, names), *switches]


def _chat_changes(old: Fingerprint, new: Fingerprint, names: Names) -> Iterator[Change]:
    if (index := _first_difference(old.tools, new.tools)) is not None:
        yield _tool_change(old, new, index, names)
    if old.instructions not in (None, new.instructions):
        yield Change("input_changed", names.instructions())
    # Messages that are added at the end are no change, unless they take the place of a raw prompt.
    if old.instructions is None:
        yield Change("input_changed", names.message(0, 0))
    elif (index := _first_difference(old.messages, new.messages[: len(old.messages)])) is not None:
        now = new.messages[index] if index < len(new.messages) else b""
        yield Change("input_changed", names.message(index, shared_digests(old.messages[index], now)))
    for name in sorted(old.variables.keys() | new.variables.keys()):
        if old.variables.get(name) != new.variables.get(name):
            yield _variable_change(name, old.has_effort or new.has_effort, names)


def _first_difference(old: Sequence[object], new: Sequence[object]) -> int | None:
    if old == new:
        return None
    differing = (index for index, (was, now) in enumerate(zip(old, new, strict=False)) if was != now)
    return next(differing, min(len(old), len(new)))


def _tool_change(old: Fingerprint, new: Fingerprint, index: int, names: Names) -> Change:
    was, now = (each.tools[index][0] if index < len(each.tools) else None for each in (old, new))
    return Change("tools_changed", names.tool(index) if now else "tools", {"name": now, "previous_name": was})


def _variable_change(name: str, has_effort: bool, names: Names) -> Change:
    param, is_given = f"chat_template_kwargs.{name}", name in names.template_kwargs
    if name in _EFFORT:
        return Change("reasoning_effort_changed", names.effort if has_effort and not is_given else param)
    if name == "verbosity":
        return Change("verbosity_changed", param if is_given else names.verbosity)
    return Change("input_changed", param)
