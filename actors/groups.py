"""What the supervisor knows of each of its hosts, and of the groups in which they restart."""

import asyncio
from dataclasses import dataclass, field

from greenroom.actors.process import HostProcess
from greenroom.actors.restarts import Restarts
from greenroom.spec.topology import ActorSpec, Supervision, Topology
from greenroom.transport.messages import HostState, HostStatus


@dataclass
class Child:
    name: str
    actors: dict[str, ActorSpec]
    restarts: Restarts  # its group's
    incarnation: int = 0
    num_restarts: int = 0  # a start that was asked for is not one
    state: HostState = "starting"
    process: HostProcess | None = None
    # Counted in the supervisor's own ticks, so that a suspended machine wakes with no host blamed.
    unhealthy_s: float = 0.0
    frozen_s: float = 0.0  # while it starts, when it may be too busy for heartbeats
    killed_because: str | None = None

    def status(self, node: str) -> HostStatus:
        pid = self.process.pid if self.process else None
        return HostStatus(self.incarnation, self.state, pid, self.num_restarts, node, self.actors)

    def kill(self, reason: str) -> None:
        if self.process:
            self.killed_because = self.killed_because or reason
            self.process.kill()

    def tick(self, limits: Supervision) -> None:
        """A heartbeat's time has passed."""
        self.unhealthy_s += limits.heartbeat_s
        is_running = self.state == "running"
        is_frozen = not is_running and self.process and self.process.is_frozen
        self.frozen_s = self.frozen_s + limits.heartbeat_s if is_frozen else 0.0
        if (self.unhealthy_s if is_running else self.frozen_s) > limits.hang_timeout_s:
            self.kill(f"made no progress for {limits.hang_timeout_s:g} s")
        elif not is_running and self.unhealthy_s > limits.start_timeout_s:
            self.kill(f"did not start within {limits.start_timeout_s:g} s (start_timeout_s)")


@dataclass
class Group:
    """Hosts that start, stop and restart together."""

    children: list[Child]
    restarts: Restarts
    is_wanted: bool
    was_stopped: bool = False  # since its latest start, even if it is wanted again
    is_extra: bool = False  # the server has run without it, so its failures cannot stop that
    is_asleep: bool = False  # with its model, whether or not it is wanted
    is_on_trial: bool = False  # the steward ordered its next start, and deals with a failure
    ordered: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def hosts(self) -> list[str]:
        return [child.name for child in self.children]

    @property
    def state_once_stopped(self) -> HostState:
        return "standby" if not self.is_wanted else "asleep" if self.is_asleep else "starting"

    def interrupt(self) -> None:
        """Ends its hosts, or its wait to start them, so that its keeper sees a new order."""
        self.ordered.set()
        for child in self.children:
            child.kill("was stopped")
            if not child.process:
                child.state = self.state_once_stopped


def groups_on(topology: Topology, node: str) -> list[Group]:
    own_hosts = [name for name, host in topology.hosts.items() if host.node == node]
    groups = dict.fromkeys(tuple(sorted(topology.restart_group(host))) for host in own_hosts)
    return [_new_group(topology, hosts) for hosts in groups]


def _new_group(topology: Topology, hosts: tuple[str, ...]) -> Group:
    restarts = Restarts(topology.supervision)
    is_wanted = not topology.is_standby(hosts[0])
    state: HostState = "starting" if is_wanted else "standby"
    children = [
        Child(
            host,
            {name: topology.actors[name] for name in topology.actors_on(host)},
            restarts,
            state=state,
        )
        for host in hosts
    ]
    return Group(children, restarts, is_wanted, is_extra=not is_wanted)
