"""Takes sequences back from engines: from one that has died, or from all at the steward's order."""

import itertools
import logging
from collections.abc import Callable

from greenroom.actors.router import blame
from greenroom.actors.router.engine import IDLE, Engine
from greenroom.actors.router.fleet import Fleet
from greenroom.actors.router.route import Route
from greenroom.actors.router.traffic import Traffic
from greenroom.spec import clock
from greenroom.transport.messages import ClearCache, ControlSequence, Interrupt, Isolate, Output, Outputs

log = logging.getLogger(__name__)


class Recalls:
    def __init__(self, traffic: Traffic, fleet: Fleet, send: Callable[[str, object], None]) -> None:
        self._traffic = traffic
        self._fleet = fleet
        self._send = send

    def fail_over(self, engine: Engine) -> None:
        traffic = self._traffic
        blame.charge(engine)
        routes = dict.fromkeys([*engine.routes.values(), *([engine.trial] if engine.trial else [])])
        if engine.trial:
            del traffic.trials[engine.trial]
        engine.went_down(clock.now())
        self._fleet.recount()
        if routes:
            log.warning("The engine %r is gone. Replaying its %d sequences.", engine.status.name, len(routes))
        for route in routes:
            route.scheduler = None
            traffic.settle(route)
        for route in filter(blame.is_guilty, routes):
            self._convict(route)
        for route in blame.nearest_to_verdict(itertools.filterfalse(blame.is_guilty, routes)):
            traffic.tally["replays"] += 1
            traffic.place_or_wait(route)

    def _convict(self, route: Route) -> None:
        log.error("A request brought down an engine %d times, and has been failed.", len(route.deaths))
        self._traffic.lose(
            route, 500, "This request crashed the engine each time that it ran, also on its own."
        )
        self._traffic.pardons.update(route.deaths)
        for other in self._traffic.routes.values():  # its guilt explains their counts
            if not other.deaths_alone:
                blame.clear(other)

    def recall(self) -> None:
        """Takes every sequence back, to be placed again as after a crash, but with nothing to blame."""
        traffic = self._traffic
        for route in traffic.routes.values():
            if route.scheduler:
                self._send(route.scheduler, ControlSequence(route.attempt_id, "abort"))
        placed = [route for route in traffic.routes.values() if route not in traffic.unplaced]
        trials, traffic.trials = traffic.trials, {}
        for engine in trials.values():
            engine.trial = None
            self._send(engine.scheduler, Isolate(None))
        for route in placed:
            traffic.detach(route)
            traffic.wait(route)
        traffic.unplaced = dict.fromkeys(traffic.routes.values())  # in their order of arrival

    def interrupt(self, order: Interrupt) -> None:
        if order.aborts:
            self.recall()
            for route in list(self._traffic.routes.values()):
                self._cut_off(route)
        if order.reset:
            if order.reset.of_running:
                self.recall()
            for engine in self._fleet:
                if engine.is_up:
                    self._send(engine.scheduler, ClearCache())
            self._traffic.place_waiting()

    def _cut_off(self, route: Route) -> None:
        """An answer ends with what it has. A prompt that is only half scored or cached is of no use."""
        submit = route.submit
        if route.scores_prompt or not submit.max_tokens:
            self._traffic.lose(route, 503, "The server was paused before this request finished.")
            return
        self._traffic.forget(route)
        last = Output(submit.sequence_id, len(route.generated), [], "abort")
        if submit.tokenizer:
            self._send(submit.tokenizer, Outputs([last], IDLE))
        else:
            self._traffic.report([last], IDLE)
