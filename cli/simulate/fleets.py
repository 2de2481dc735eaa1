"""The topologies that are simulated: a front, and a host for each engine, all of which are alike."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from greenroom.actors.topologies import find_topology
from greenroom.spec.errors import SetupError
from greenroom.spec.topology import MAIN_MODEL, ActorSpec, EngineSpec, HostSpec, PlannerSpec, Role, Topology

ROUTER, TOKENIZER = "router", "tokenizer"
_FRONT = "_.front"  # which no engine can be named


def fleet_of_counts(least: Mapping[Role, int], most: Mapping[Role, int] | None = None) -> Topology:
    """The planner may grow each pool to its `most`."""
    engines, standby = dict[str, EngineSpec](), set[str]()
    for role, count in (most or least).items():
        engines |= {f"{role}-{number + 1}": EngineSpec(role) for number in range(count)}
        standby |= {f"{role}-{number + 1}" for number in range(least[role], count)}
    return _fleet(engines, standby, PlannerSpec() if standby else None)


def fleet_of_topology(name_or_file: str) -> Topology:
    topology = find_topology(name_or_file)
    schedulers = [name for name, actor in topology.actors.items() if actor.kind == "scheduler"]
    models = {topology.actors[name].model for name in schedulers} | topology.models.keys()
    if len(models) != 1 or (topology.nodes and not schedulers):
        raise SetupError(
            f"The topology {name_or_file} has {'several models' if len(models) > 1 else 'no engine'}.",
            "Simulate one model's engines, which --both, --prefill and --decode can also give.",
        )
    engines = {name: replace(spec, model=MAIN_MODEL) for name, spec in map(topology.engine_of, schedulers)}
    elastic = topology.elastic_engines()
    standby = {name for name, hosts in elastic.items() if any(topology.hosts[h].standby for h in hosts)}
    planner = topology.planner and replace(topology.planner, host=None)
    fleet = _fleet(engines or {"engine": EngineSpec()}, standby, planner)
    return replace(fleet, supervision=topology.supervision)


def _fleet(engines: dict[str, EngineSpec], standby: Collection[str], planner: PlannerSpec | None) -> Topology:
    hosts = {name: HostSpec(standby=name in standby) for name in (_FRONT, *engines)}
    actors = {kind: ActorSpec(kind, _FRONT) for kind in ("gateway", TOKENIZER, ROUTER)}
    for name in engines:
        actors |= {f"{name}.{kind}": ActorSpec(kind, name, engine=name) for kind in ("scheduler", "worker")}
    topology = Topology(hosts, actors, engines=engines, planner=planner)
    return topology.with_planner(MAIN_MODEL) if planner else topology
