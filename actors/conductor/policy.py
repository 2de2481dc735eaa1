"""From signals to a decision, and through the session rule to a model. Pure, so records can be replayed."""

from functools import partial
from typing import Literal

import msgspec

from greenroom.actors.conductor.signals import Value, holds
from greenroom.spec.auto import AutoSpec
from greenroom.spec.conditions import evaluate

Verdict = Literal["new", "same", "tool_loop", "stayed", "switched"]


class Standing(msgspec.Struct, frozen=True):
    """Where a session stood when its request came."""

    model: str  # that had its last request
    in_tool_loop: bool
    warm_tokens: dict[str, int]  # of this prompt, by the model that has them cached


class Evidence(msgspec.Struct, frozen=True):
    """All that a route depends on, besides the policy."""

    signals: dict[str, Value] = {}  # without those that were skipped
    session: Standing | None = None
    unfit: tuple[str, ...] = ()  # the models that were found unable to take this request


class Route(msgspec.Struct, frozen=True):
    model: str
    decision: str | None  # the one that matched, even if the session overruled it
    verdict: Verdict
    gain: float | None = None  # if a switch was weighed
    price: float | None = None


def route(auto: AutoSpec, evidence: Evidence) -> Route | None:
    """None if it depends on a signal that has not been measured."""
    session = evidence.session
    if session and session.in_tool_loop:
        return Route(session.model, None, "tool_loop")
    matched, wanted, gain = None, auto.default, auto.default_gain
    for name, decision in auto.decisions.items():
        if decision.model in evidence.unfit:
            continue
        matches = evaluate(decision.when, partial(holds, auto, evidence.signals))
        if matches is None:
            return None
        if matches:
            matched, wanted, gain = name, decision.model, decision.gain
            break
    if session is None or session.model in evidence.unfit:
        return Route(wanted, matched, "new")
    if session.model == wanted:
        return Route(wanted, matched, "same")
    lost = max(0, session.warm_tokens.get(session.model, 0) - session.warm_tokens.get(wanted, 0))
    price = lost * auto.token_prices.get(wanted, 1.0)
    if wanted not in evidence.unfit and (gain > price or not price):
        return Route(wanted, matched, "switched", gain, price)
    return Route(session.model, matched, "stayed", gain, price)
