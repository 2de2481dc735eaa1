"""The router as an actor. It logs each sequence's tokens, so that no engine's death is seen by a client."""

import itertools
import logging
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from greenroom.actors.router import blame
from greenroom.actors.router.engine import IDLE, Engine
from greenroom.actors.router.fleet import Fleet
from greenroom.actors.router.fronts import Fronts
from greenroom.actors.router.gate import Gate
from greenroom.actors.router.index import BlockIndex
from greenroom.actors.router.meter import Meter
from greenroom.actors.router.placement import Placement, Plan
from greenroom.actors.router.route import Route
from greenroom.spec import clock
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import (
    Action,
    AdaptersHeld,
    AskEngines,
    AskLoad,
    Attach,
    BlockEvents,
    ClearCache,
    ControlSequence,
    Directive,
    Drain,
    EndSession,
    EngineRows,
    EngineStats,
    EngineStatus,
    Interrupt,
    Isolate,
    Isolated,
    Lost,
    Output,
    Outputs,
    Pardon,
    Placed,
    PoolRow,
    Steer,
    Submit,
)

log = logging.getLogger(__name__)

_MOST_UNTOLD = 16  # attempts of a sequence that is held by its client, and placed again at each resumption


@dataclass(frozen=True)
class WaitDeadline:
    sequence_id: int
    attempt_id: int


@dataclass(frozen=True)
class ReturnDeadline:
    """For an engine that went down."""

    at: float


class Router(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        topology, model = deployment.topology, deployment.model_of(runtime.name)
        self._gateway = topology.gateway
        [tokenizer] = topology.tokenizers_of(topology.gateway, topology.actors[runtime.name].model)
        self._fronts = Fronts(tokenizer, self.send)
        self._planner = next(iter(topology.peers(runtime.name, "planner")), None)
        self._meter = Meter(clock.now()) if self._planner else None
        self._pools: list[PoolRow] = []  # as the planner last described them
        self._timeout_s = topology.supervision.failover_timeout_s
        self._peers: set[str] = set()  # those that are up
        self._fleet = Fleet(topology.peers(runtime.name, "scheduler"), self._timeout_s, self.send)
        steward = next(iter(topology.peers(runtime.name, "steward")), None)
        self._gate = Gate(steward, model.worker.enable_lora, self._fleet, self.send)
        self._has_nodes = bool(topology.nodes)
        self._index = BlockIndex(self.send)
        self._placement = Placement(model.routing, self._index)
        self._attempt_ids = itertools.count(secrets.randbits(62))
        self._routes: dict[int, Route] = {}  # by sequence
        self._unplaced: dict[Route, None] = {}  # in order. They wait for an engine
        self._promised: dict[Route, Plan] = {}  # until the attempt's first token
        self._trials: dict[Route, Engine] = {}
        self._pardons: Counter[str] = Counter()  # by scheduler, until it is up
        self._tally: Counter[str] = Counter()  # fields of the next EngineStats

    def handle(self, message: object) -> None:
        match message:
            case Outputs() if engine := self._fleet.get(message.scheduler):
                self._relay(engine, message)
            case Submit() if self._fronts.availability.cache:  # otherwise the tokenizer is about to fail it
                self._take(message)
            case ControlSequence(sequence_id, action) if sequence_id in self._routes:
                self._control(self._routes[sequence_id], action)
            case EndSession():  # its requests may have run anywhere
                for each in self._fleet:
                    self.send(each.status.scheduler, message)
            case BlockEvents():
                self._index.apply(message)
            case EngineStatus():
                self._gate.brief(self._fleet.join(message, clock.now()))
                self._engines_changed()
            case Directive():
                self._follow(message)
            case Interrupt():
                self._interrupt(message)
            case AdaptersHeld(scheduler) if engine := self._fleet.get(scheduler):
                self._gate.heard(engine, message)
                self._engines_changed()
            case Isolated(scheduler, attempt_id) if engine := self._fleet.get(scheduler):
                if engine.trial and engine.trial.attempt_id == attempt_id:
                    self._submit(engine.trial, Plan(engine))
            case WaitDeadline(sequence_id, attempt_id) if sequence_id in self._routes:
                self._end_wait(self._routes[sequence_id], attempt_id)
            case ReturnDeadline(at):
                self._fleet.review(at)
                self._engines_changed()
            case AskEngines():
                self._answer_operator(message)
            case AskLoad() if (
                self._planner and self._meter and self._gate.is_open
            ):  # or the load says nothing
                self.send(self._planner, self._meter.report(self._fleet, clock.now()))
            case Steer(retired, pools):
                self._steer(set(retired), pools)
            case Attach(name) | PeerUp(self._fronts.first as name):
                self._fronts.attach(name)
            case PeerDown(name) if name in self._fronts:
                self._fronts.detach(name)
                for route in list(self._routes.values()):
                    if self._fronts.sender(route.submit) == name:
                        self._control(route, "abort")
            case PeerDown(self._planner):  # it can no longer stop or resume those that it was draining
                self._steer({e.status.name for e in self._fleet if e.is_retired and not e.is_up}, [])
            case PeerUp(name):
                self._peers.add(name)
                self._follow_blocks(
                    e for e in self._fleet if name in (e.status.scheduler, e.status.offloader)
                )
            case PeerDown(name):
                self._peers.discard(name)
                self._index.forget(name)
                if (engine := self._fleet.get(name)) and engine.is_up:
                    self._fail_over(engine)

    # A sequence's way

    def _take(self, submit: Submit) -> None:
        if submit.scope.adapter and not self._gate.admit(submit.scope.adapter):
            gone = "The adapter was unloaded or replaced as this request came in. Try again."
            self.send(self._fronts.sender(submit), Lost(submit.sequence_id, 503, gone))
        else:
            route = self._routes[submit.sequence_id] = Route(submit, clock.now())
            self._place_or_wait(route)

    def _place_or_wait(self, route: Route) -> None:
        route.attempt_id = next(self._attempt_ids)
        if not self._place(route):
            self._wait(route)
            self._report([], IDLE)

    def _wait(self, route: Route) -> None:
        route.attempt_id, self._unplaced[route] = next(self._attempt_ids), None
        self.post(WaitDeadline(route.submit.sequence_id, route.attempt_id), self._timeout_s)

    def _place(self, route: Route) -> bool:
        if not self._gate.lets_run(route) or not (engines := self._fleet.able(route, self._trials.values())):
            return False
        if blame.is_suspect(route) and not route.is_held:
            engine = min(engines, key=lambda engine: len(engine.routes))
            engine.trial, self._trials[route] = route, engine
            self.send(engine.scheduler, Isolate(route.attempt_id))
        elif len(self._fleet) == 1 and not self._planner:  # who needs to know of its backlog
            self._submit(route, Plan(engines[0]))
        else:
            self._promised[route] = plan = self._placement.plan(route, engines, clock.now())
            self._submit(route, plan)
        return True

    def _place_waiting(self) -> None:
        for route in blame.nearest_to_verdict(self._unplaced):
            if self._place(route):
                del self._unplaced[route]

    def _submit(self, route: Route, plan: Plan) -> None:
        engine = plan.engine
        route.scheduler, engine.routes[route.attempt_id] = engine.scheduler, route
        engine.num_placed += 1
        if plan.is_disaggregated:
            self._tally["disaggregated"] += 1
        cache, lender = engine.status.cache, plan.lender.status.name if plan.lender else None
        name, is_apart = engine.status.name, plan.is_disaggregated
        version = self._gate.directive.edition.weight_version
        placed = Placed(name, cache.numerics, cache.weights_key, lender, is_apart, 0.0, version)
        route.untold = [*route.untold[-_MOST_UNTOLD:], (clock.now(), placed)]
        self.send(engine.scheduler, route.attempt(plan.source, cache.max_model_len))
        if route.is_held:
            self._control(route, "hold")

    def _control(self, route: Route, action: Action) -> None:
        if route.scheduler:
            self.send(route.scheduler, ControlSequence(route.attempt_id, action))
        route.is_held = action == "hold"
        if action == "abort":
            self._pardons.update(route.deaths if route.deaths_alone else ())  # it has escaped its verdict
            self._forget(route)
        elif route.is_held:
            self._end_trial(route)  # or every other sequence there would wait for this one's client

    def _relay(self, engine: Engine, message: Outputs) -> None:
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
                    self._forget(route)
                elif output.finish_reason:
                    self._detach(route)
                    self._place_or_wait(route)
        if gap_s:  # the streams of one step have all waited alike
            self._placement.itl.observe(now, gap_s)
        if self._meter:
            self._meter.add_steps(engine, message.stats, gap_s)
        for tokenizer, theirs in elsewhere.items():
            self.send(tokenizer, Outputs(theirs, IDLE))
        self._report(outputs, message.stats)

    def _first_token(self, route: Route, engine: Engine, now: float) -> None:
        self._placement.ttft.observe(now, now - route.heard_at)
        if self._meter and (plan := self._promised.get(route)):
            helper = plan.lender if plan.is_disaggregated else None
            self._meter.add_first_token(helper or engine, now - route.heard_at, plan.wait_s)

    def _heard(self, route: Route, engine: Engine, now: float) -> None:
        route.model_key = engine.status.cache.model_key
        if route.generated:
            route.heard_at = now
            self._settle(route)
        if (route.deaths or engine.trial is route) and route.has_progressed:
            blame.clear(route)
            self._end_trial(route)

    def _settle(self, route: Route) -> None:
        if plan := self._promised.pop(route, None):
            plan.engine.settle(route)
            if plan.lender:
                plan.lender.settle(route)
                self._let_go(plan.lender)

    def _forget(self, route: Route) -> None:
        del self._routes[route.submit.sequence_id]
        if route in self._unplaced:
            del self._unplaced[route]
            self._report([], IDLE)
        self._detach(route)
        if self._gate.let_go(route):
            self._gate.report(self._routes.values())

    def _detach(self, route: Route) -> None:
        self._settle(route)
        self._end_trial(route)
        if engine := self._fleet.get(route.scheduler):
            del engine.routes[route.attempt_id]
            self._let_go(engine)
        route.scheduler = None

    def _report(self, outputs: list[Output], counts: EngineStats) -> None:
        stats = self._fleet.with_gauges(counts, len(self._unplaced))
        if self._tally:
            stats = replace(stats, **self._tally)
            self._tally.clear()
        self.send(self._fronts.first, Outputs(outputs, stats))

    # When an engine dies

    def _fail_over(self, engine: Engine) -> None:
        blame.charge(engine)
        routes = dict.fromkeys([*engine.routes.values(), *([engine.trial] if engine.trial else [])])
        if engine.trial:
            del self._trials[engine.trial]
        engine.went_down(now := clock.now())
        self._fleet.recount()
        self.post(ReturnDeadline(now + self._timeout_s), self._timeout_s)
        if routes:
            log.warning("The engine %r is gone. Replaying its %d sequences.", engine.status.name, len(routes))
        for route in routes:
            route.scheduler = None
            self._settle(route)
        for route in filter(blame.is_guilty, routes):
            self._convict(route)
        for route in blame.nearest_to_verdict(itertools.filterfalse(blame.is_guilty, routes)):
            self._tally["replays"] += 1
            self._place_or_wait(route)
        self._engines_changed()

    def _convict(self, route: Route) -> None:
        log.error("A request brought down an engine %d times, and has been failed.", len(route.deaths))
        self._lose(route, 500, "This request crashed the engine each time that it ran, also on its own.")
        self._pardons.update(route.deaths)
        for other in self._routes.values():  # its guilt explains their counts
            if not other.deaths_alone:
                blame.clear(other)

    def _end_trial(self, route: Route) -> None:
        if engine := self._trials.pop(route, None):
            engine.trial = None
            self.send(engine.scheduler, Isolate(None))
            if route.scheduler is None and route.submit.sequence_id in self._routes:
                self._place_or_wait(route)
            self._let_go(engine)
            self._place_waiting()

    def _end_wait(self, route: Route, attempt_id: int) -> None:
        if route in self._unplaced and route.attempt_id == attempt_id:
            # It may only be waiting for a pause or a trial to end.
            if not self._gate.is_open or any(engine.suits(route) for engine in self._fleet):
                self.post(WaitDeadline(route.submit.sequence_id, attempt_id), max(1.0, self._timeout_s))
            else:
                self._lose(route, 503, f"No engine could take this request within {self._timeout_s:g} s.")

    def _lose(self, route: Route, status: int, message: str) -> None:
        self._forget(route)
        self.send(self._fronts.sender(route.submit), Lost(route.submit.sequence_id, status, message))

    # What the steward orders

    def _follow(self, directive: Directive) -> None:
        if directive.edition.generation != self._gate.directive.edition.generation:
            for route in self._routes.values():
                route.model_key = None  # it goes on with the new weights, and says from which token
        for route in () if self._gate.is_open else self._unplaced:
            route.heard_at = clock.now()  # a wait that was ordered says nothing of the engines' latency
        self._gate.follow(directive)
        self._fleet.follow(directive, pins=not self._has_nodes)
        if directive.flow == "keep":
            self._recall()
        self._engines_changed()

    def _recall(self) -> None:
        """Takes every sequence back, to be placed again as after a crash, but with nothing to blame."""
        for route in self._routes.values():
            if route.scheduler:
                self.send(route.scheduler, ControlSequence(route.attempt_id, "abort"))
        placed = [route for route in self._routes.values() if route not in self._unplaced]
        trials, self._trials = self._trials, {}
        for engine in trials.values():
            engine.trial = None
            self.send(engine.scheduler, Isolate(None))
        for route in placed:
            self._detach(route)
            self._wait(route)
        self._unplaced = dict.fromkeys(self._routes.values())  # in their order of arrival

    def _interrupt(self, order: Interrupt) -> None:
        if order.aborts:
            self._recall()
            for route in list(self._routes.values()):
                self._cut_off(route)
        if order.reset:
            if order.reset.of_running:
                self._recall()
            for engine in self._fleet:
                if engine.is_up:
                    self.send(engine.scheduler, ClearCache())
            self._place_waiting()

    def _cut_off(self, route: Route) -> None:
        """An answer ends with what it has. A prompt that is only half scored or cached is of no use."""
        submit = route.submit
        if route.scores_prompt or not submit.max_tokens:
            self._lose(route, 503, "The server was paused before this request finished.")
            return
        self._forget(route)
        last = Output(submit.sequence_id, len(route.generated), [], "abort")
        if submit.tokenizer:
            self.send(submit.tokenizer, Outputs([last], IDLE))
        else:
            self._report([last], IDLE)

    # When engines come and go

    def _engines_changed(self) -> None:
        self._fleet.recount()
        self._fronts.announce(self._fleet.availability(self._gate.directive.edition))
        self._follow_blocks(e for e in self._fleet if not self._index.follows(e.status))
        self._place_waiting()
        for engine in self._fleet:
            self._let_go(engine)
            if engine.is_up and (count := self._pardons.pop(engine.scheduler, 0)):
                self.send(engine.scheduler, Pardon(engine.scheduler, count))
        self._report([], IDLE)
        self._gate.report(self._routes.values())

    def _steer(self, retired: set[str], pools: list[PoolRow]) -> None:
        self._pools = pools
        if changed := [each for each in self._fleet if each.is_retired != (each.status.name in retired)]:
            for engine in changed:
                engine.is_retired = not engine.is_retired
            self._engines_changed()

    def _follow_blocks(self, engines: Iterable[Engine]) -> None:
        """With one engine there is nothing to choose, so nobody need say what it holds."""
        for engine in engines if len(self._fleet) > 1 else ():
            if engine.is_up and engine.status.lends and not engine.is_refused:
                for holder in self._peers & {engine.scheduler, engine.status.offloader}:
                    self._index.follow(holder)

    def _let_go(self, engine: Engine) -> None:
        if engine.status.is_leaving and engine.is_up and engine.is_idle and not engine.is_let_go:
            engine.is_let_go = True
            self.send(engine.scheduler, Drain())

    def _answer_operator(self, ask: AskEngines) -> None:
        rows = []
        for engine in self._fleet:
            if engine.status.name == ask.engine:
                log.info("The engine %r %s.", ask.engine, "is draining" if ask.drain else "has resumed")
                engine.is_draining = ask.drain
                self._engines_changed()
            places = self._index.places(engine.scheduler, engine.status.offloader)
            rows.append(engine.row({place: len(hints) for place, hints in places.items()}))
        self.send(ask.gateway or self._gateway, EngineRows(ask.number, rows, self._pools))
