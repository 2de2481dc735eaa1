"""What a topology's nodes and ports must satisfy."""

import ipaddress
import re

from greenroom.spec.errors import SetupError
from greenroom.spec.topology import Topology

_ADDRESS = re.compile(
    r"(?:\[([0-9a-f:.]+)\]|([a-z0-9][a-z0-9_.-]{0,252})):([0-9]{1,5})", re.ASCII | re.IGNORECASE
)


def check_nodes(topology: Topology) -> None:
    machines: dict[str, str] = {}
    ports: list[tuple[str, int, str]] = []  # each with its machine, and the key that asks for it
    for name, node in topology.nodes.items():
        machines[name], port = _split_address(node.address, key := f"`address` in [nodes.{name}]")
        ports.append((machines[name], port, key))
    for name, host in topology.hosts.items():
        if topology.nodes and not host.node:
            raise SetupError(
                f"host {name!r} is on no node.",
                f"Give [hosts.{name}] a `node` key, one of: {', '.join(topology.nodes)}.",
            )
        if host.kv_port:
            _check_kv_port(topology, name, key := f"`kv_port` in [hosts.{name}]")
            ports.append((machines[host.node], host.kv_port, key))
    for name in topology.nodes:
        if all(host.node != name for host in topology.hosts.values()):
            raise SetupError(f"node {name!r} runs no host.", "Put a host on it, or remove it.")
    taken: dict[tuple[str, int], str] = {}
    for machine, port, key in ports:
        if (other := taken.setdefault((machine, port), key)) != key:
            raise SetupError(f"{other} and {key} both take port {port} of {machine}.", "Change one of them.")


def _split_address(address: str, key: str) -> tuple[str, int]:
    cure = "Write HOST:PORT as the other nodes reach it, such as 10.0.0.2:7000 or [fd00::2]:7000."
    if not (match := _ADDRESS.fullmatch(address)) or not 0 < int(match[3]) < 65536:
        raise SetupError(f"{key} is {address!r}, which is not a host and a port.", cure)
    machine = (match[1] or match[2]).lower()
    if match[1] or re.fullmatch(r"[0-9.]+", machine):
        try:
            numeric = ipaddress.IPv6Address(machine) if match[1] else ipaddress.IPv4Address(machine)
        except ValueError:
            raise SetupError(f"{key} has {machine!r}, which is not an IP address.", cure) from None
        if numeric.is_unspecified:
            raise SetupError(f"{key} has {machine!r}, to which no other node can connect.", cure)
    return machine, int(match[3])


def _check_kv_port(topology: Topology, host: str, key: str) -> None:
    if not topology.nodes:
        raise SetupError(f"{key} does nothing without [nodes].", "Remove that key.")
    workers = [actor for actor in topology.actors_on(host) if topology.actors[actor].kind == "worker"]
    if len(workers) != 1:
        raise SetupError(f"{key} is for one worker, and that host has {len(workers)}.", "Remove that key.")
