"""The router as an actor. It logs each sequence's tokens, so that no engine's death is seen by a client."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from greenroom.actors.router.engine import IDLE, Engine
from greenroom.actors.router.fleet import Fleet
from greenroom.actors.router.fronts import Fronts
from greenroom.actors.router.gate import Gate
from greenroom.actors.router.index import BlockIndex
from greenroom.actors.router.meter import Meter
from greenroom.actors.router.placement import Placement, Plan
from greenroom.actors.router.recalls import Recalls
from greenroom.actors.router.traffic import Traffic, WaitDeadline
from greenroom.spec import clock
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import (
    AdaptersHeld,
    AskEngines,
    AskLoad,
    Attach,
    BlockEvents,
    ControlSequence,
    Directive,
    EndSession,
    EngineRows,
    EngineStatus,
    Interrupt,
    Isolated,
    Outputs,
    Pardon,
    PoolRow,
    Steer,
    Submit,
)

log = logging.getLogger(__name__)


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
        self._peers: set[str] = set()  # those that are up
        schedulers = topology.peers(runtime.name, "scheduler")
        self._fleet = Fleet(schedulers, topology.supervision.failover_timeout_s, self.send)
        steward = next(iter(topology.peers(runtime.name, "steward")), None)
        self._gate = Gate(steward, model.worker.enable_lora, self._fleet, self.send)
        self._has_nodes = bool(topology.nodes)
        self._index = BlockIndex(self.send)
        placement = Placement(model.routing, self._index)
        self._traffic = Traffic(runtime, self._fleet, self._fronts, self._gate, placement, self._meter)
        self._recalls = Recalls(self._traffic, self._fleet, self.send)

    def handle(self, message: object) -> None:
        match message:
            case Outputs() if engine := self._fleet.get(message.scheduler):
                self._traffic.relay(engine, message)
            case Submit() if self._fronts.availability.cache:  # otherwise the tokenizer is about to fail it
                self._traffic.take(message)
            case ControlSequence(sequence_id, action) if sequence_id in self._traffic.routes:
                self._traffic.control(self._traffic.routes[sequence_id], action)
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
                self._recalls.interrupt(message)
            case AdaptersHeld(scheduler) if engine := self._fleet.get(scheduler):
                self._gate.heard(engine, message)
                self._engines_changed()
            case Isolated(scheduler, attempt_id) if engine := self._fleet.get(scheduler):
                if engine.trial and engine.trial.attempt_id == attempt_id:
                    self._traffic.submit(engine.trial, Plan(engine))
            case WaitDeadline():
                self._traffic.end_wait(message)
            case ReturnDeadline(at):
                self._fleet.review(at)
                self._engines_changed()
            case AskEngines():
                self._answer_operator(message)
            case AskLoad() if self._planner and self._meter:
                load = self._meter.report(self._fleet, clock.now())
                if self._gate.is_open:  # a pause's load says nothing, and must not thin out the next
                    self.send(self._planner, load)
            case Steer(retired, pools):
                self._steer(set(retired), pools)
            case Attach(name) | PeerUp(self._fronts.first as name):
                self._fronts.attach(name)
            case PeerDown(name) if name in self._fronts:
                self._fronts.detach(name)
                for route in list(self._traffic.routes.values()):
                    if self._fronts.sender(route.submit) == name:
                        self._traffic.control(route, "abort")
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

    def _follow(self, directive: Directive) -> None:
        if directive.edition.generation != self._gate.directive.edition.generation:
            for route in self._traffic.routes.values():
                route.model_key = None  # it goes on with the new weights, and says from which token
        for route in () if self._gate.is_open else self._traffic.unplaced:
            route.heard_at = clock.now()  # a wait that was ordered says nothing of the engines' latency
        self._gate.follow(directive)
        self._fleet.follow(directive, pins=not self._has_nodes)
        if directive.flow == "keep":
            self._recalls.recall()
        self._engines_changed()

    def _fail_over(self, engine: Engine) -> None:
        self._recalls.fail_over(engine)
        self.post(ReturnDeadline(clock.now() + self._fleet.timeout_s), self._fleet.timeout_s)
        self._engines_changed()

    def _engines_changed(self) -> None:
        self._fleet.recount()
        self._fronts.announce(self._fleet.availability(self._gate.directive.edition))
        self._follow_blocks(e for e in self._fleet if not self._index.follows(e.status))
        self._traffic.place_waiting()
        for engine in self._fleet:
            self._traffic.let_go(engine)
            if engine.is_up and (count := self._traffic.pardons.pop(engine.scheduler, 0)):
                self.send(engine.scheduler, Pardon(engine.scheduler, count))
        self._traffic.report([], IDLE)
        self._gate.report(self._traffic.routes.values())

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
