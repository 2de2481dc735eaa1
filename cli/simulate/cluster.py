"""A server in a simulated world: the real actors, with this in the place of their supervisor."""

from dataclasses import dataclass
from itertools import count
from typing import cast

from greenroom.actors.router.actor import Router
from greenroom.actors.scheduler.actor import SchedulerActor
from greenroom.cli.simulate.costs import Costs
from greenroom.cli.simulate.worker import SimulatedWorker, worker_ready
from greenroom.cli.simulate.world import SimulatedRuntime, World
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.options import BatchOptions, Deployment, RoutingOptions, ServedModel
from greenroom.spec.topology import MAIN_MODEL, ActorSpec, EngineSpec, HostSpec, Role, Topology
from greenroom.transport.actor import PeerUp

ROUTER, TOKENIZER = "router", "tokenizer"
_FRONT = "_.front"


@dataclass
class Life:
    """Of one engine."""

    role: Role
    worker: SimulatedWorker
    runtime: SimulatedRuntime  # its scheduler's
    began: float
    ended: float | None = None


def deployment(engines: dict[str, EngineSpec], batch: BatchOptions, routing: RoutingOptions) -> Deployment:
    actors = {kind: ActorSpec(kind, _FRONT) for kind in ("gateway", TOKENIZER, ROUTER)}
    for name in engines:
        actors |= {f"{name}.{kind}": ActorSpec(kind, name, engine=name) for kind in ("scheduler", "worker")}
    topology = Topology(dict.fromkeys([_FRONT, *engines], HostSpec()), actors, engines=engines)
    # Only tokenizers and workers read a checkpoint.
    model = ServedModel(
        checkpoint=cast(Checkpoint, None),
        names=("simulated",),
        speculative="off",
        batch=batch,
        routing=routing,
    )
    return Deployment(topology=topology, models={MAIN_MODEL: model})


class Cluster:
    def __init__(self, world: World, deployment: Deployment, costs: Costs) -> None:
        self.lives: list[Life] = []
        self._world = world
        self._deployment = deployment
        self._costs = costs
        self._ready = worker_ready(costs)
        self._running: dict[str, Life] = {}  # by engine
        self._machines: dict[int, list[SimulatedWorker]] = {}
        self._listeners = {ROUTER: PeerUp(ROUTER)}  # the actors that hear of their peers
        world.handlers[ROUTER] = Router(SimulatedRuntime(world, ROUTER), deployment).handle
        world.send(ROUTER, PeerUp(TOKENIZER))
        for engine in deployment.topology.engines:
            self._start(engine)

    def _start(self, engine: str) -> None:
        world, engines, per_machine = (
            self._world,
            self._deployment.topology.engines,
            self._costs.engine.per_machine,
        )
        machines = (self._machines.setdefault(number, []) for number in count())
        machine = next(each for each in machines if len(each) < per_machine)
        runtime = SimulatedRuntime(world, name := f"{engine}.scheduler")
        machine.append(
            worker := SimulatedWorker(world, name, self._costs, machine, len(engines) <= per_machine)
        )
        self._running[engine] = life = Life(engines[engine].role, worker, runtime, world.now)
        self.lives.append(life)
        world.handlers[f"{engine}.worker"] = worker.handle
        world.handlers[name] = SchedulerActor(runtime, self._deployment).handle
        news = PeerUp(name)
        for peer, old_news in self._listeners.items():
            world.send(peer, news)
            world.send(name, old_news)
        self._listeners[name] = news
        world.send(name, self._ready)
