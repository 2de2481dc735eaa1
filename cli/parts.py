"""Cuts a topology into the parts that Ray or Kubernetes may put on different machines.

Each part is a node, with no address until it runs. It is told the gateway's, and learns the others' there.
"""

import argparse
import copy
import re
from collections.abc import Collection

from msgspec.structs import replace

from greenroom.cli.parallel_flags import with_parallel_hosts
from greenroom.cli.served_models import model_flags
from greenroom.spec.topology import ENGINE_KINDS, ActorSpec, NodeSpec, Topology

FRONT = "front"
_PLACED_KINDS = (*ENGINE_KINDS, "offloader", "experts")
_LONGEST_STEM = 24  # a node's name has up to 32 characters, and some get a suffix

Flags = dict[str, argparse.Namespace]  # by model


def flags_of(arguments: argparse.Namespace, topology: Topology) -> Flags:
    """Leaves `arguments` as they were given, so that they can be passed on."""
    return model_flags(copy.copy(arguments), topology)


def completed(topology: Topology, flags: Flags) -> Topology:
    """With the hosts that the flags imply. No checkpoint is read, so an encoder gets an idle drafter."""
    for model, own in flags.items():
        topology = with_parallel_hosts(topology.placing(model, generates=True), model, own)
    return topology


def divided(topology: Topology) -> Topology:
    """Gives each host a node: the front's, its engine's, or one of its own."""
    groups = {host: frozenset([host]) for host in topology.hosts}
    first_hosts: dict[tuple[str, ...], str] = {}
    for actor in topology.actors.values():
        first = first_hosts.setdefault(_bond(actor), actor.host)
        merged = groups[first] | groups[actor.host]
        groups |= dict.fromkeys(merged, merged)
    names = {groups[topology.actors[topology.gateway].host]: FRONT}
    for host, group in groups.items():
        if group not in names:
            workers = [
                a for a, spec in topology.actors.items() if spec.kind == "worker" and spec.host in group
            ]
            names[group] = free_name(topology.engine_of(workers[0])[0] if workers else host, names.values())
    return on_nodes(topology, {host: names[group] for host, group in groups.items()})


def _bond(actor: ActorSpec) -> tuple[str, ...]:
    """Actors with the same bond stay together."""
    if actor.kind in ENGINE_KINDS or actor.engine:
        return "engine", actor.model, actor.engine
    return ("host", actor.host) if actor.kind in _PLACED_KINDS else (FRONT,)


def free_name(wish: str, taken: Collection[str]) -> str:
    """One that suits both a node and a Kubernetes object."""
    name = stem = re.sub(r"[^a-z0-9]+", "-", wish.lower()).strip("-")[:_LONGEST_STEM].strip("-") or "node"
    number = 1
    while name in taken:
        name = f"{stem}-{(number := number + 1)}"
    return name


def on_nodes(topology: Topology, nodes: dict[str, str]) -> Topology:
    """`nodes` is by host."""
    moved = {host: replace(topology.hosts[host], node=node) for host, node in nodes.items()}
    return replace(topology, hosts=topology.hosts | moved)


def awake(topology: Topology, hosts: Collection[str]) -> Topology:
    """These hosts start with their node."""
    changed = {host: replace(topology.hosts[host], standby=False) for host in hosts}
    return replace(topology, hosts=topology.hosts | changed)


def addressed(topology: Topology, addresses: dict[str, str]) -> Topology:
    """The other nodes are found through these."""
    return replace(topology, nodes={node: NodeSpec(address) for node, address in addresses.items()})


def nodes_of(topology: Topology) -> list[str]:
    """With or without an address."""
    return list(dict.fromkeys(host.node for host in topology.hosts.values()))


def hosts_on(topology: Topology, node: str) -> list[str]:
    return [name for name, host in topology.hosts.items() if host.node == node]


def actors_in(topology: Topology, hosts: Collection[str], *kinds: str) -> list[str]:
    """Of these kinds, or of any."""
    found = topology.actors.items()
    return [name for name, actor in found if actor.host in hosts and (not kinds or actor.kind in kinds)]


def without(topology: Topology, hosts: Collection[str]) -> Topology:
    actors = {name: actor for name, actor in topology.actors.items() if actor.host not in hosts}
    used = {actor.engine for actor in actors.values()}
    return replace(
        topology,
        hosts={name: host for name, host in topology.hosts.items() if name not in hosts},
        actors=actors,
        engines={name: engine for name, engine in topology.engines.items() if name in used},
    )
