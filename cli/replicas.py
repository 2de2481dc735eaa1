"""A topology whose nodes something else starts, at any address and in any number, as Kubernetes does."""

from msgspec.structs import replace

from greenroom.cli.parts import (
    Flags,
    actors_in,
    addressed,
    awake,
    completed,
    divided,
    free_name,
    hosts_on,
    nodes_of,
    on_nodes,
    without,
)
from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.topology import ENGINE_KINDS, ActorSpec, HostSpec, Topology

_TAG_LENGTH = 16  # the end of a pod's name: its revision, and five random characters
_LONGEST_NODE = 32


def templates(topology: Topology, flags: Flags) -> Topology:
    """A node for each kind of pod. One engine stands for each pool, which the planner no longer sizes."""
    topology = completed(topology, flags)
    firsts: dict[str, str] = {}
    for name, engine in topology.engines.items():
        if engine.pool:
            firsts.setdefault(engine.pool, name)
    others = {name for name, engine in topology.engines.items() if firsts.get(engine.pool, name) != name}
    actors = {
        name: actor
        for name, actor in topology.actors.items()
        if actor.kind != "planner" and actor.engine not in others
    }
    idle = topology.hosts.keys() - {actor.host for actor in actors.values()}
    topology = without(replace(topology, actors=actors, planner=None), idle)
    topology = topology if topology.nodes else divided(topology)
    for pool, first in firsts.items():
        hosts = {actor.host for actor in actors.values() if actor.engine == first}
        node = free_name(pool, {host.node for name, host in topology.hosts.items() if name not in hosts})
        topology = on_nodes(topology, dict.fromkeys(hosts, node))
    return awake(topology, {actor.host for actor in actors.values() if actor.kind != "experts"})


def can_be_copied(topology: Topology, node: str) -> bool:
    """Whether it has whole engines and nothing else, so that no other node needs to know its names."""
    here = [topology.actors[name] for name in actors_in(topology, hosts_on(topology, node))]
    engines = {(actor.model, actor.engine) for actor in here}
    return all(actor.kind in ENGINE_KINDS or actor.engine for actor in here) and all(
        topology.node_of(name) == node
        for name, actor in topology.actors.items()
        if (actor.kind in ENGINE_KINDS or actor.engine) and (actor.model, actor.engine) in engines
    )


def engine_stem(topology: Topology, actor: str) -> str:
    """A copy's engine is named STEM.TAG."""
    name, engine = topology.engine_of(actor)
    return engine.pool or name


def seen_from(
    topology: Topology, node: str, address: str, peers: dict[str, str], replica: str | None
) -> tuple[Topology, str]:
    """What one of the `templates` runs, and its name in that."""
    nodes = nodes_of(topology)
    for name in (node, *peers):
        if name not in nodes:
            raise SetupError(f"The topology has no node {name!r}.", suggest(name, nodes))
    has_gateway = bool(topology.gateways_on(node))
    if has_gateway:
        # They join under names of their own, and would be missed under these.
        copied = [other for other in nodes if can_be_copied(topology, other)]
        topology = without(topology, [host for other in copied for host in hosts_on(topology, other)])
    if not (peers if replica else has_gateway or peers.keys() - {node}):
        raise SetupError(
            f"Node {node!r} knows no other node's address.",
            f"Add the gateway's: --peer {topology.node_of(topology.gateway)}=HOST:PORT.",
        )
    if replica and has_gateway:
        topology, node = _one_more_gateway(topology, replica[-_TAG_LENGTH:])
    elif replica:
        if not can_be_copied(topology, node):
            raise SetupError(
                f"--replica is for a node with a gateway or only whole engines, and {node!r} is neither.",
                "Leave it out, and run that node once.",
            )
        topology, node = _copy(topology, node, replica[-_TAG_LENGTH:])
    return addressed(topology, peers | {node: address}), node


def _one_more_gateway(topology: Topology, tag: str) -> tuple[Topology, str]:
    name, node = f"gateway.{tag}", f"gateway-{tag}"
    host = HostSpec(cores=topology.host_of(topology.gateway).cores, node=node)
    hosts, actors = topology.hosts | {name: host}, topology.actors | {name: ActorSpec("gateway", name)}
    return replace(topology, hosts=hosts, actors=actors).with_tokenizers(), node


def _copy(topology: Topology, node: str, tag: str) -> tuple[Topology, str]:
    new_node = f"{node[: _LONGEST_NODE - _TAG_LENGTH - 1]}-{tag}"
    old_hosts = hosts_on(topology, node)
    hosts = {f"{host}.{tag}": replace(topology.hosts[host], node=new_node) for host in old_hosts}
    actors, engines = {}, {}
    for name in actors_in(topology, old_hosts):
        actor, engine = topology.actors[name], f"{engine_stem(topology, name)}.{tag}"
        engines[engine] = replace(topology.engine_of(name)[1], pool="")
        actors[f"{name}.{tag}"] = replace(actor, host=f"{actor.host}.{tag}", engine=engine)
    rest = without(topology, old_hosts)
    copy = replace(
        rest, hosts=rest.hosts | hosts, actors=rest.actors | actors, engines=rest.engines | engines
    )
    return copy, new_node
