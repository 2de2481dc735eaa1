"""Finds the request that kills engines, so that it fails and those that ran beside it do not.

An engine's death counts against every sequence that it may have been running, and progress clears
the count. A suspect is tried alone, and only deaths at its trials can convict it.
"""

import itertools
from collections.abc import Iterable

from greenroom.actors.router.engine import Engine
from greenroom.actors.router.route import Route

_DEATHS_TO_SUSPECT = 2
_DEATHS_ALONE_TO_CONVICT = 2  # one may be chance


def charge(engine: Engine) -> None:
    """Call this as it dies. The earliest and most urgent sequences had its slots."""
    # Until the suspect is submitted, the others' last steps are still running.
    if (trial := engine.trial) and trial.scheduler == engine.scheduler:
        trial.deaths.append(engine.scheduler)
        trial.deaths_alone += 1
        return
    unheld = (route for route in engine.routes.values() if not route.is_held)
    by_turn = sorted(unheld, key=lambda route: route.submit.priority)
    for route in itertools.islice(by_turn, engine.status.max_sequences):
        route.deaths.append(engine.scheduler)


def clear(route: Route) -> None:
    route.deaths, route.deaths_alone = [], 0


def nearest_to_verdict(routes: Iterable[Route]) -> list[Route]:
    """One is tried to the end before the next, so that many bad requests need no more deaths in a row."""
    return sorted(routes, key=lambda route: (-route.deaths_alone, not is_suspect(route)))


def is_suspect(route: Route) -> bool:
    return len(route.deaths) >= _DEATHS_TO_SUSPECT


def is_guilty(route: Route) -> bool:
    return route.deaths_alone >= _DEATHS_ALONE_TO_CONVICT
