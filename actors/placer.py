"""How a launcher that places some hosts itself, on machines of its choosing, takes the orders for them."""

from collections.abc import Collection
from typing import Protocol

from greenroom.spec.topology import Topology
from greenroom.transport.messages import HostState, HostStatus


class Placer(Protocol):
    @property
    def hosts(self) -> Collection[str]:
        """They are in the topology, on nodes that it gives no address. Those nodes join the cluster."""

    def set_hosts(self, hosts: list[str], running: bool) -> None:
        """Starts or stops whole restart groups. It is called on the supervisor's loop, and must not block."""


class PlacedHosts:
    """Passes on only changes, and stands in for the hosts in the roster until their nodes have joined."""

    def __init__(self, topology: Topology, placer: Placer) -> None:
        self._topology = topology
        self._placer = placer
        self._is_wanted = dict.fromkeys(placer.hosts, False)
        self._actors = {h: {a: topology.actors[a] for a in topology.actors_on(h)} for h in placer.hosts}

    def __contains__(self, host: str) -> bool:
        return host in self._is_wanted

    def start(self) -> None:
        self.set([host for host in self._is_wanted if not self._topology.is_standby(host)], True)

    def set(self, hosts: list[str], running: bool) -> None:
        groups = {member for host in hosts if host in self for member in self._topology.restart_group(host)}
        if changed := sorted(host for host in groups if host in self and self._is_wanted[host] != running):
            self._is_wanted |= dict.fromkeys(changed, running)
            self._placer.set_hosts(changed, running)

    def statuses(self) -> dict[str, HostStatus]:
        states: dict[bool, HostState] = {True: "starting", False: "standby"}
        return {
            host: HostStatus(0, states[wanted], None, 0, self._topology.hosts[host].node, self._actors[host])
            for host, wanted in self._is_wanted.items()
        }
