"""A decision's `when`, such as "maths and not (long or tools)". `not` binds tightest, then `and`."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

OPERATORS = ("or", "and", "not")
_MOST_WORDS = 200  # since conditions are walked by recursion


class Combination(msgspec.Struct, frozen=True):
    operator: Literal["or", "and", "not"]
    parts: "tuple[str | Combination, ...]"


Condition = str | Combination  # a string names a signal


def parse_condition(text: str) -> Condition:
    """Raises ValueError."""
    words = deque(re.findall(r"[()]|[^\s()]+", text))
    if len(words) > _MOST_WORDS:
        raise ValueError(f"it has more than {_MOST_WORDS} words and brackets")
    condition = _chain(words, "or")
    if words:
        raise ValueError(f"expected `and` or `or`, and found {words[0]!r}")
    return condition


def _chain(words: deque[str], operator: Literal["or", "and"]) -> Condition:
    parts = []
    while True:
        parts.append(_chain(words, "and") if operator == "or" else _operand(words))
        if not words or words[0] != operator:
            return parts[0] if len(parts) == 1 else Combination(operator, tuple(parts))
        words.popleft()


def _operand(words: deque[str]) -> Condition:
    if not words:
        raise ValueError("it ends where a signal's name is expected")
    word = words.popleft()
    if word == "not":
        return Combination("not", (_operand(words),))
    if word == "(":
        inner = _chain(words, "or")
        if not words or words.popleft() != ")":
            raise ValueError("a bracket is not closed")
        return inner
    if word in (*OPERATORS, ")"):
        raise ValueError(f"expected a signal's name, and found {word!r}")
    return word


def signals_in(condition: Condition) -> Iterator[str]:
    if isinstance(condition, str):
        yield condition
    else:
        for part in condition.parts:
            yield from signals_in(part)


def evaluate(condition: Condition, holds: Callable[[str], bool | None]) -> bool | None:
    """None stands for unknown, in a signal and in the result."""
    if isinstance(condition, str):
        return holds(condition)
    values = [evaluate(part, holds) for part in condition.parts]
    if condition.operator == "not":
        return None if values[0] is None else not values[0]
    decisive = condition.operator == "or"
    return decisive if decisive in values else None if None in values else not decisive
