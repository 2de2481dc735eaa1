"""A server in a simulated world: the real actors, with this in the place of their supervisor."""

from dataclasses import dataclass
from itertools import count
from typing import cast

from greenroom.actors.planner.actor import Planner
from greenroom.actors.router.actor import Router
from greenroom.actors.scheduler.actor import SchedulerActor
from greenroom.cli.simulate.costs import Costs
from greenroom.cli.simulate.fleets import ROUTER, TOKENIZER
from greenroom.cli.simulate.worker import SimulatedWorker, worker_ready
from greenroom.cli.simulate.world import SimulatedRuntime, World
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.options import BatchOptions, Deployment, RoutingOptions, ServedModel
from greenroom.spec.topology import MAIN_MODEL, SUPERVISOR, Role, Topology
from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import HostState, HostStatus, PoolRow, Roster, SetHosts, Steer


@dataclass
class Life:
    """Of one engine, from the order to start it."""

    name: str
    role: Role
    runtime: SimulatedRuntime  # its scheduler's
    began: float
    worker: SimulatedWorker | None = None  # once it has started
    ended: float | None = None

    @property
    def busy_s(self) -> float:
        return self.worker.busy_s if self.worker else 0.0


def deployment(fleet: Topology, batch: BatchOptions, routing: RoutingOptions) -> Deployment:
    unread = cast(Checkpoint, None)  # only tokenizers and workers want one
    model = ServedModel(checkpoint=unread, names=("model",), speculative="off", batch=batch, routing=routing)
    return Deployment(topology=fleet, models={MAIN_MODEL: model})


class Cluster:
    """The first engines are up at once. Those that the planner adds take `start_s`."""

    def __init__(self, world: World, deployment: Deployment, costs: Costs, start_s: float) -> None:
        self.lives: list[Life] = []
        self.timeline: list[tuple[float, PoolRow]] = []
        self._world = world
        self._deployment = deployment
        self._topology = topology = deployment.topology
        self._costs = costs
        self._start_s = start_s
        self._ready = worker_ready(costs)
        self._living: dict[str, Life] = {}  # by engine, which is also its host
        self._machines: dict[int, list[SimulatedWorker]] = {}
        self._peers = {ROUTER: PeerUp(ROUTER)}  # the actors that hear of each other
        self._planner = next(iter(topology.serving(MAIN_MODEL, "planner")), None)
        self._router = Router(SimulatedRuntime(world, ROUTER), deployment)
        world.handlers[ROUTER] = self._tell_router if self._planner else self._router.handle
        world.send(ROUTER, PeerUp(TOKENIZER))
        for engine in topology.engines:
            if not topology.hosts[engine].standby:
                self._start(self._order(engine))
        if self._planner:
            world.handlers[SUPERVISOR] = self._supervise
            world.handlers[self._planner] = Planner(SimulatedRuntime(world, self._planner), deployment).handle
            world.send(self._planner, PeerUp(ROUTER))
            self._announce()

    def _tell_router(self, message: object) -> None:
        if isinstance(message, Steer):
            self.timeline += [(self._world.now, row) for row in message.pools]
        self._router.handle(message)

    def _supervise(self, message: object) -> None:
        if isinstance(message, SetHosts):
            for engine in message.hosts:
                if message.running and engine not in self._living:
                    self._world.at(self._world.now + self._start_s, self._started, self._order(engine))
                elif not message.running and engine in self._living:
                    self._stop(self._living.pop(engine))
            self._announce()

    def _order(self, engine: str) -> Life:
        runtime = SimulatedRuntime(self._world, f"{engine}.scheduler")
        self._living[engine] = life = Life(
            engine, self._topology.engines[engine].role, runtime, self._world.now
        )
        self.lives.append(life)
        return life

    def _started(self, life: Life) -> None:
        if life.ended is None:
            self._start(life)
            self._announce()

    def _start(self, life: Life) -> None:
        world, scheduler, per_machine = self._world, life.runtime.name, self._costs.engine.per_machine
        machines = (self._machines.setdefault(number, []) for number in count())
        machine = next(each for each in machines if len(each) < per_machine)
        hosts_front = len(self._topology.engines) <= per_machine
        life.worker = SimulatedWorker(world, life.runtime.deliver, self._costs, machine, hosts_front)
        machine.append(life.worker)
        world.handlers[f"{life.name}.worker"] = life.worker.handle
        world.handlers[scheduler] = SchedulerActor(life.runtime, self._deployment).handle
        news = PeerUp(scheduler)
        for peer, old_news in self._peers.items():
            world.send(peer, news)
            world.send(scheduler, old_news)
        self._peers[scheduler] = news
        world.send(scheduler, self._ready)

    def _stop(self, life: Life) -> None:
        world, scheduler = self._world, life.runtime.name
        life.ended, life.runtime.is_up = world.now, False
        if life.worker:
            life.worker.machine.remove(life.worker)
            del world.handlers[f"{life.name}.worker"], world.handlers[scheduler], self._peers[scheduler]
            for peer in self._peers:
                world.send(peer, PeerDown(scheduler))

    def _announce(self) -> None:
        def state(life: Life | None) -> HostState:
            return "standby" if life is None else "running" if life.worker else "starting"

        assert self._planner
        hosts = {
            name: HostStatus(1, state(self._living.get(name)), None, 0) for name in self._topology.engines
        }
        self._world.send(self._planner, Roster(hosts))
