"""A topology as text."""

import itertools
from collections.abc import Iterator

from greenroom.spec.topology import MAIN_MODEL, Topology

_TALKS_TO = {
    "gateway": ("conductor", "toolbox", "recorder"),
    "tokenizer": ("router",),
    "router": ("scheduler",),
    "scheduler": ("worker", "drafter"),
    "worker": ("rank",),
    "planner": ("router",),
    "steward": ("router",),
    "experts": ("worker", "rank", "balancer"),
}


def draw(topology: Topology) -> str:
    sections = {_node_title(topology, node): _hosts(topology, node) for node in topology.nodes or [""]}
    sections["engines"] = _columns(list(_engines(topology))) or ["none: each joins with a node's own file"]
    sections["links between hosts"] = _columns(_links(topology)) or ["none"]
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())


def _columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _node_title(topology: Topology, node: str) -> str:
    return f"node {node} at {topology.nodes[node].address}" if node else "one machine"


def _hosts(topology: Topology, node: str) -> list[str]:
    lines = []
    for name, host in topology.hosts.items():
        if host.node == node:
            keys = {"cores": host.cores and list(host.cores), "device": host.device, "kv_port": host.kv_port}
            settings = "".join(f", {key} {value}" for key, value in keys.items() if value)
            lines.append(f"host {name}{settings}{', standby' if host.standby else ''}")
            actors = topology.actors_on(name)
            for actor in actors:
                kind = topology.actors[actor].kind
                note = (
                    "" if kind in (part.rstrip("0123456789") for part in actor.split(".")) else f" ({kind})"
                )
                lines.append(f"{'`' if actor == actors[-1] else '|'}- {actor}{note}")
    return lines


def _engines(topology: Topology) -> Iterator[list[str]]:
    elastic = topology.elastic_engines() if topology.planner else {}
    for scheduler in _of_kind(topology, "scheduler"):
        name, engine = topology.engine_of(scheduler)
        parts = topology.peers(scheduler, "scheduler", "worker", "drafter", "rank")
        hosts = dict.fromkeys(topology.actors[part].host for part in parts)
        offloader = topology.offloader_of(scheduler)
        notes = [
            "" if engine.model == MAIN_MODEL else f"model {engine.model}",
            f"tiers in {offloader}" if offloader else "",
            f"link cost {engine.link_cost_ms:g} ms" if engine.link_cost_ms else "",
            "started and stopped by the planner" if name in elastic else "",
        ]
        yield [name, f"role {engine.role}", f"on {', '.join(hosts)}", ", ".join(filter(None, notes))]


def _of_kind(topology: Topology, kind: str) -> list[str]:
    return [name for name, actor in topology.actors.items() if actor.kind == kind]


def _links(topology: Topology) -> list[list[str]]:
    """Those that a request or its KV crosses. Every host also reports to its node's supervisor."""
    rows = {}
    for load, nearby, pairs in (
        ("messages", "Unix socket", message_pairs(topology)),
        ("KV blocks", "shared memory", _block_pairs(topology)),
    ):
        for one, other in pairs:
            hosts = topology.actors[one].host, topology.actors[other].host
            if hosts[0] != hosts[1]:
                way = nearby if topology.node_of(one) == topology.node_of(other) else "TCP with CURVE"
                rows[load, frozenset(hosts)] = [hosts[0], "<->", hosts[1], load, way]
    return list(rows.values())


def message_pairs(topology: Topology) -> Iterator[tuple[str, str]]:
    yield from ((topology.gateway_of(tokenizer), tokenizer) for tokenizer in _of_kind(topology, "tokenizer"))
    yield from ((topology.gateway, gateway) for gateway in _of_kind(topology, "gateway"))
    for kind, others in _TALKS_TO.items():
        for name in _of_kind(topology, kind):
            yield from ((name, peer) for peer in topology.peers(name, *others))
    yield from _block_holders(topology)
    for name in _of_kind(topology, "scheduler"):  # a router that has a choice hears what the tiers hold
        offloader = topology.offloader_of(name)
        if offloader and topology.has_other_engines(topology.actors[name].model):
            yield topology.peer(name, "router"), offloader


def _block_pairs(topology: Topology) -> Iterator[tuple[str, str]]:
    for scheduler, other in _block_holders(topology):
        is_engine = topology.actors[other].kind == "scheduler"
        yield topology.peer(scheduler, "worker"), topology.peer(other, "worker") if is_engine else other


def _block_holders(topology: Topology) -> Iterator[tuple[str, str]]:
    """Each scheduler with its model's other schedulers, and with its offloader."""
    schedulers = _of_kind(topology, "scheduler")
    for one, other in itertools.combinations(schedulers, 2):
        if topology.actors[one].model == topology.actors[other].model:
            yield one, other
    yield from ((name, offloader) for name in schedulers if (offloader := topology.offloader_of(name)))
