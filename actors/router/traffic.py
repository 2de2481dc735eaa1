"""Each sequence's way through the router: it waits, is placed on an engine, and its outputs are relayed."""

import itertools
import secrets
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from greenroom.actors.router import blame
from greenroom.actors.router.engine import IDLE, Engine
from greenroom.actors.router.fleet import Fleet
from greenroom.actors.router.fronts import Fronts
from greenroom.actors.router.gate import Gate
from greenroom.actors.router.meter import Meter
from greenroom.actors.router.placement import Placement, Plan
from greenroom.actors.router.route import Route
from greenroom.spec import clock
from greenroom.transport.actor import Runtime
from greenroom.transport.messages import (
    Action,
    ControlSequence,
    Drain,
    EngineStats,
    Isolate,
    Lost,
    Output,
    Outputs,
    Placed,
    Submit,
)

_MOST_UNTOLD = 16  # attempts of a sequence that is held by its client, and placed again at each resumption


@dataclass(frozen=True)
class WaitDeadline:
    sequence_id: int
    attempt_id: int


class Traffic:
    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        fronts: Fronts,
        gate: Gate,
        placement: Placement,
        meter: Meter | None,
    ) -> None:
        """There is a `meter` if there is a planner."""
        self._send, self._post = runtime.send, runtime.post
        self._fleet = fleet
        self._fronts = fronts
        self._gate = gate
        self._placement = placement
        self._meter = meter
        self._attempt_ids = itertools.count(secrets.randbits(62))
        self._promised: dict[Route, Plan] = {}  # until the attempt's first token
        self.routes: dict[int, Route] = {}  # by sequence
        self.unplaced: dict[Route, None] = {}  # in order. They wait for an engine
        self.trials: dict[Route, Engine] = {}
        self.pardons: Counter[str] = Counter()  # by scheduler, until it is up
        self.tally: Counter[str] = Counter()  # fields of the next EngineStats

    # On the way to an engine

    def take(self, submit: Submit) -> None:
        if submit.scope.adapter and not self._gate.admit(submit.scope.adapter):
            gone = "The adapter was unloaded or replaced as this request came in. Try again."
            self._send(self._fronts.sender(submit), Lost(submit.sequence_id, 503, gone))
        else:
            route = self.routes[submit.sequence_id] = Route(submit, clock.now())
            self.place_or_wait(route)

    def place_or_wait(self, route: Route) -> None:
        route.attempt_id = next(self._attempt_ids)
        if not self._place(route):
            self.wait(route)
            self.report([], IDLE)

    def wait(self, route: Route) -> None:
        route.attempt_id, self.unplaced[route] = next(self._attempt_ids), None
        self._post(WaitDeadline(route.submit.sequence_id, route.attempt_id), self._fleet.timeout_s)

    def end_wait(self, deadline: WaitDeadline) -> None:
        route = self.routes.get(deadline.sequence_id)
        if route and route in self.unplaced and route.attempt_id == deadline.attempt_id:
            timeout_s = self._fleet.timeout_s
            # It may only be waiting for a pause or a trial to end.
            if not self._gate.is_open or any(engine.suits(route) for engine in self._fleet):
                self._post(deadline, max(1.0, timeout_s))
            else:
                self.lose(route, 503, f"No engine could take this request within {timeout_s:g} s.")

    def _place(self, route: Route) -> bool:
        if not self._gate.lets_run(route) or not (engines := self._fleet.able(route, self.trials.values())):
            return False
        if blame.is_suspect(route) and not route.is_held:
            engine = min(engines, key=lambda engine: len(engine.routes))
            engine.trial, self.trials[route] = route, engine
            self._send(engine.scheduler, Isolate(route.attempt_id))
        elif len(self._fleet) == 1 and not self._meter:  # a planner needs to know of its backlog
            self.submit(route, Plan(engines[0]))
        else:
            self._promised[route] = plan = self._placement.plan(route, engines, clock.now())
            self.submit(route, plan)
        return True

    def place_waiting(self) -> None:
        for route in blame.nearest_to_verdict(self.unplaced):
            if self._place(route):
                del self.unplaced[route]

    def submit(self, route: Route, plan: Plan) -> None:
        engine = plan.engine
        route.scheduler, engine.routes[route.attempt_id] = engine.scheduler, route
        engine.num_placed += 1
        if plan.is_disaggregated:
            self.tally["disaggregated"] += 1
        cache, lender = engine.status.cache, plan.lender.status.name if plan.lender else None
        name, is_apart = engine.status.name, plan.is_disaggregated
        version = self._gate.directive.edition.weight_version
        placed = Placed(name, cache.numerics, cache.weights_key, lender, is_apart, 0.0, version)
        route.untold = [*route.untold[-_MOST_UNTOLD:], (clock.now(), placed)]
        self._send(engine.scheduler, route.attempt(plan.source, cache.max_model_len))
        if route.is_held:
            self.control(route, "hold")

    def control(self, route: Route, action: Action) -> None:
        if route.scheduler:
            self._send(route.scheduler, ControlSequence(route.attempt_id, action))
        route.is_held = action == "hold"
        if action == "abort":
            self.pardons.update(route.deaths if route.deaths_alone else ())  # it has escaped its verdict
            self.forget(route)
        elif route.is_held:
            self._end_trial(route)  # or every other sequence there would wait for this one's client

    # On the way back

    def relay(self, engine: Engine, message: Outputs) -> None:
        self._fleet.heard(engine, message.stats)
        now, gap_s = clock.now(), 0.0
        outputs: list[Output] = []
        elsewhere: dict[str, list[Output]] = {}  # for the other gateways' tokenizers
        for output in message.outputs:
            if route := engine.routes.get(output.sequence_id):
                if route.generated:
                    gap_s = now - route.heard_at
                elif output.token_ids:
                    self._first_token(route, engine, now)
                route.log(output)
                if route.untold:
                    output = replace(output, placed=route.tell(now))
                finish_reason = None if route.is_cut_short(output) else output.finish_reason
                sender = route.submit.tokenizer
                (elsewhere.setdefault(sender, []) if sender else outputs).append(
                    replace(output, sequence_id=route.submit.sequence_id, finish_reason=finish_reason)
                )
                self._heard(route, engine, now)
                if finish_reason or output.error:
                    self.forget(route)
                elif output.finish_reason:
                    self.detach(route)
                    self.place_or_wait(route)
        if gap_s:  # the streams of one step have all waited alike
            self._placement.itl.observe(now, gap_s)
        if self._meter:
            self._meter.add_steps(engine, message.stats, gap_s)
        for tokenizer, theirs in elsewhere.items():
            self._send(tokenizer, Outputs(theirs, IDLE))
        self.report(outputs, message.stats)

    def _first_token(self, route: Route, engine: Engine, now: float) -> None:
        self._placement.ttft.observe(now, now - route.heard_at)
        if self._meter and (plan := self._promised.get(route)):
            helper = plan.lender if plan.is_disaggregated else None
            self._meter.add_first_token(helper or engine, now - route.heard_at, plan.wait_s)

    def _heard(self, route: Route, engine: Engine, now: float) -> None:
        route.model_key = engine.status.cache.model_key
        if route.generated:
            route.heard_at = now
            self.settle(route)
        if (route.deaths or engine.trial is route) and route.has_progressed:
            blame.clear(route)
            self._end_trial(route)

    def report(self, outputs: list[Output], counts: EngineStats) -> None:
        stats = self._fleet.with_gauges(counts, len(self.unplaced))
        if self.tally:
            stats = replace(stats, **self.tally)
            self.tally.clear()
        self._send(self._fronts.first, Outputs(outputs, stats))

    # At its end

    def lose(self, route: Route, status: int, message: str) -> None:
        self.forget(route)
        self._send(self._fronts.sender(route.submit), Lost(route.submit.sequence_id, status, message))

    def forget(self, route: Route) -> None:
        del self.routes[route.submit.sequence_id]
        if route in self.unplaced:
            del self.unplaced[route]
            self.report([], IDLE)
        self.detach(route)
        if self._gate.let_go(route):
            self._gate.report(self.routes.values())

    def detach(self, route: Route) -> None:
        self.settle(route)
        self._end_trial(route)
        if engine := self._fleet.get(route.scheduler):
            del engine.routes[route.attempt_id]
            self.let_go(engine)
        route.scheduler = None

    def settle(self, route: Route) -> None:
        if plan := self._promised.pop(route, None):
            plan.engine.settle(route)
            if plan.lender:
                plan.lender.settle(route)
                self.let_go(plan.lender)

    def _end_trial(self, route: Route) -> None:
        if engine := self.trials.pop(route, None):
            engine.trial = None
            self._send(engine.scheduler, Isolate(None))
            if route.scheduler is None and route.submit.sequence_id in self.routes:
                self.place_or_wait(route)
            self.let_go(engine)
            self.place_waiting()

    def let_go(self, engine: Engine) -> None:
        if engine.status.is_leaving and engine.is_up and engine.is_idle and not engine.is_let_go:
            engine.is_let_go = True
            self._send(engine.scheduler, Drain())
