"""Pools of engines: an engine with `replicas` becomes that many, and a planner starts and stops some."""

from msgspec.structs import replace

from greenroom.spec.errors import SetupError
from greenroom.spec.topology import EngineSpec, HostSpec, PlannerSpec, Topology, device_after

_POOL_KEYS = ("replicas", "min_replicas", "max_replicas")


def with_replicas(topology: Topology) -> Topology:
    """Each member gets a copy of the pool's host."""
    hosts, engines, originals = dict(topology.hosts), {}, set()
    for name, engine in topology.engines.items():
        if not any(getattr(engine, key) for key in _POOL_KEYS):
            engines[name] = engine
            continue
        _check_pool(topology, name, engine)
        least, first, most = _sizes(name, engine)
        originals.add(original := engine.host or name)
        for number in range(most):
            if (member := f"{name}-{number + 1}") in topology.engines or member in topology.hosts:
                raise SetupError(f"{member!r} is the name of a replica of [engines.{name}].", "Rename it.")
            host = _copy(topology.hosts.get(original, HostSpec()), number, engine)
            hosts[member] = replace(host, standby=number >= first)
            engines[member] = replace(
                engine, host=None, pool=name, replicas=first, min_replicas=least, max_replicas=most
            )
    return replace(topology, hosts={n: h for n, h in hosts.items() if n not in originals}, engines=engines)


def _sizes(name: str, engine: EngineSpec) -> tuple[int, int, int]:
    first = engine.replicas or engine.min_replicas or 1
    least, most = engine.min_replicas or first, engine.max_replicas or first
    if not least <= first <= most:
        raise SetupError(
            f"[engines.{name}] has min_replicas {least}, replicas {first} and max_replicas {most}.",
            "Make each at least as large as the one before.",
        )
    return least, first, most


def _copy(host: HostSpec, number: int, engine: EngineSpec) -> HostSpec:
    num_ranks = engine.layout.num_ranks if engine.layout else 1
    kv_port = host.kv_port and host.kv_port + number
    if kv_port and kv_port > 65535:
        raise SetupError(f"a replica would have the `kv_port` {kv_port}.", "Choose a lower first port.")
    return replace(host, device=device_after(host.device, number * num_ranks), kv_port=kv_port)


def _check_pool(topology: Topology, name: str, engine: EngineSpec) -> None:
    host, pool = engine.host or name, f"[engines.{name}] has replicas"
    if placed := [actor for actor, spec in topology.actors.items() if spec.engine == name]:
        raise SetupError(f"{pool}, so [actors] cannot place its {placed[0]!r}.", "Remove that actor.")
    if engine.rank_hosts is not None:
        raise SetupError(
            f"{pool}, which cannot all use its `rank_hosts`.", "Remove that key, or declare each engine."
        )
    singles = (
        (other.host or other_name, *(other.rank_hosts or ()))
        for other_name, other in topology.engines.items()
        if not any(getattr(other, key) for key in _POOL_KEYS)
    )
    if topology.actors_on(host) or any(host in used for used in singles):
        raise SetupError(
            f"{pool}, each on a copy of the host {host!r}, which has other actors.", "Give it its own host."
        )
    if host in topology.hosts and topology.hosts[host].standby:
        raise SetupError(f"{pool}, so those say which start.", f"Remove `standby` from [hosts.{host}].")
    if topology.nodes and not (host in topology.hosts and topology.hosts[host].node):
        raise SetupError(f"{pool}, which are on no node.", f"Write [hosts.{host}] with a `node` key.")


def with_planners(topology: Topology) -> Topology:
    """A model with engines that can be stopped gets a planner. All of such an engine's hosts start alike."""
    if topology.planner is None and all(e.min_replicas == e.max_replicas for e in topology.engines.values()):
        return topology
    planner, elastic = topology.planner or PlannerSpec(), topology.elastic_engines()
    if not elastic:
        raise SetupError(
            "[planner] has no engine to start or stop.",
            "Give an engine `max_replicas`, or put its host on `standby`.",
        )
    hosts = dict(topology.hosts)
    for own in elastic.values():
        if any(hosts[host].standby for host in own):
            hosts |= {host: replace(hosts[host], standby=True) for host in own}
    topology = replace(topology, hosts=hosts, planner=planner)
    for model in dict.fromkeys(topology.engines[name].model for name in elastic):
        topology = topology.with_planner(model)
    return topology


def check_standby(topology: Topology) -> None:
    elastic = topology.elastic_engines() if topology.planner else {}
    startable = {host for own in elastic.values() for host in own}
    for name, host in topology.hosts.items():
        is_idle = host.standby and name not in startable
        if is_idle and any(topology.actors[actor].kind != "experts" for actor in topology.actors_on(name)):
            raise SetupError(
                f"host {name!r} is on `standby`, and nothing could ever start it.",
                "Remove that key. It is for a host that runs only `experts` actors or, with a [planner] "
                "table, only a named engine's scheduler and worker.",
            )
    fixed = {(engine.model, engine.role) for name, engine in topology.engines.items() if name not in elastic}
    for name in elastic:
        if ((engine := topology.engines[name]).model, engine.role) not in fixed:
            raise SetupError(
                f"every engine with the role of {name!r} is on `standby`, so the planner could measure none.",
                "Let one of them always run.",
            )
