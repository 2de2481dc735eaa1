"""The supervisor starts its node's hosts, restarts those that die or hang, and drains them at the end."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path

from greenroom.actors.cluster import Cluster
from greenroom.actors.launches import Launches
from greenroom.actors.placer import PlacedHosts, Placer
from greenroom.actors.process import HostProcess
from greenroom.actors.restarts import Restarts, is_expendable
from greenroom.actors.shutdown import Shutdown
from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR, ActorSpec, automatic_name
from greenroom.transport.links import Links, inbox_path
from greenroom.transport.messages import (
    Drained,
    Heartbeat,
    HostState,
    HostStatus,
    Pardon,
    Relaunch,
    Relay,
    Roster,
    SetHosts,
    StartFailed,
    Terminated,
)

log = logging.getLogger(__name__)

_SIGNAL_SKEW_S = 0.5  # a service manager signals every process, but not at the same instant
_START_UP_CURE = "See the log above. If the system killed it, it may need more memory."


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


@dataclass
class Group:
    """Hosts that start, stop and restart together."""

    children: list[Child]
    restarts: Restarts
    is_wanted: bool
    was_stopped: bool = False  # since its latest start, even if it is wanted again
    is_extra: bool = False  # the server has run without it, so its failures cannot stop that
    is_asleep: bool = False  # with its model, whether or not it is wanted
    ordered: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def hosts(self) -> list[str]:
        return [child.name for child in self.children]

    @property
    def state_once_stopped(self) -> HostState:
        return "standby" if not self.is_wanted else "asleep" if self.is_asleep else "starting"


@dataclass(frozen=True)
class Failure:
    problem: str
    setup_error: str  # the host's own words, if it had any
    had_started: bool


class Supervisor:
    def __init__(
        self,
        deployment: Deployment,
        folder: Path,
        listener: socket.socket | None,
        listen: str | None = None,
        placer: Placer | None = None,
    ) -> None:
        """`listener` is the gateways', if any runs here. `listen` stands in for this node's own address."""
        self._topology = topology = deployment.topology
        self._limits = topology.supervision
        self._node = deployment.node
        self._folder = folder
        self._listener = listener
        own_hosts = [name for name, host in topology.hosts.items() if host.node == self._node]
        groups = dict.fromkeys(tuple(sorted(topology.restart_group(host))) for host in own_hosts)
        self._groups = [self._new_group(hosts) for hosts in groups]
        self._children = {child.name: child for group in self._groups for child in group.children}
        self._placed = PlacedHosts(topology, placer) if placer else None
        self._gateway_hosts = {topology.actors[name].host for name in topology.gateways_on(self._node)}
        self._has_run_all = False
        self._first_signal_at: float | None = None
        self._draining: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._done: asyncio.Future[None] = self._loop.create_future()
        self._launches = Launches(deployment, folder)
        self._links = Links(folder, SUPERVISOR, 0, self._receive, self._link_broke)
        self._shutdown = Shutdown(deployment, self._links.send, self._is_running)
        self._cluster = (
            Cluster(deployment, listen, self._publish_roster, self._links.send, self._obey)
            if topology.nodes
            else None
        )

    def _new_group(self, hosts: tuple[str, ...]) -> Group:
        topology, restarts = self._topology, Restarts(self._limits)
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

    @property
    def is_draining(self) -> bool:
        return self._draining is not None

    def roster(self) -> dict[str, HostStatus]:
        """Every host that this node knows of."""
        placed = self._placed.statuses() if self._placed else {}
        return self._own_hosts() | placed | (self._cluster.hosts() if self._cluster else {})

    async def run(self) -> None:
        """Returns once the node has stopped, with no host left. Raises if it could not go on."""
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, self._signalled)
        keepers = [asyncio.create_task(self._keep(group)) for group in self._groups]
        try:
            if self._placed:
                self._placed.start()
            self._publish_roster()
            while not self._done.done() and not any(keeper.done() for keeper in keepers):
                awaited = [self._done, *keepers]
                await asyncio.wait(
                    awaited, timeout=self._limits.heartbeat_s, return_when=asyncio.FIRST_COMPLETED
                )
                self._tick()
        finally:
            self._stop()
            results = await asyncio.gather(*keepers, return_exceptions=True)
            if self._cluster:
                await self._cluster.close()
            self._links.close()
        if error := next((result for result in results if isinstance(result, BaseException)), None):
            raise error

    async def _keep(self, group: Group) -> None:
        """Runs one restart group while it is wanted: when one of its hosts ends, all start again."""
        hosts, restarts, has_ever_started = group.hosts, group.restarts, False
        while not self._done.done():
            if not group.is_wanted or group.is_asleep:
                await self._pause(group, None)
                continue
            failure = await self._run_group(group)
            if group.was_stopped:
                has_ever_started = True
                continue
            # While the gateway drains, its streams may need a restarted engine in order to finish.
            is_needed = self._shutdown.is_finishing_requests and failure.had_started
            if self._done.done() or (self._draining and not is_needed):
                break
            if not (has_ever_started := has_ever_started or failure.had_started) and not group.is_extra:
                raise SetupError(
                    failure.setup_error or f"{failure.problem} during start-up.\n{_START_UP_CURE}"
                )
            if launch := self._launches.of_host(hosts[0]):
                self._tell_steward(launch, hosts, failure.setup_error or f"{failure.problem}.")
            restarts.count_failure(failure.had_started)
            problem, when = failure.problem, ""
            if restarts.are_used_up:
                problem += f", and max_restarts ({self._limits.max_restarts}) is used up"
                when = f" in {restarts.pause_s:g} s"
                if not group.is_extra and not is_expendable(self._topology, hosts):
                    raise SetupError(f"{problem}.", failure.setup_error or "See the log above for the cause.")
            line = f"{problem}; restarting {' and '.join(hosts)}{when}. {failure.setup_error}"
            log.warning("%s", line.rstrip())
            await self._pause(group, restarts.pause_s)
            for child in group.children:
                child.num_restarts += not group.was_stopped
        await self._done  # the others may still be draining

    async def _pause(self, group: Group, timeout_s: float | None) -> None:
        """An order for the group, or the node's end, cuts it short."""
        group.ordered.clear()
        if self._done.done():
            return
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(group.ordered.wait(), timeout_s)

    async def _run_group(self, group: Group) -> Failure:
        """Starts the hosts, and returns when the first has ended and taken the others with it."""
        children, group.was_stopped = group.children, False
        try:
            processes = {self._start(child): child for child in children}
        except SetupError as error:
            for child in children:
                if process := self._end(group, child):
                    await process.wait()
            self._publish_roster()
            return Failure(f"Host {children[0].name} could not start", str(error), False)
        exits = {asyncio.create_task(process.wait()): child for process, child in processes.items()}
        self._publish_roster()
        ended, _ = await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        culprit = exits[first := ended.pop()]
        ending, setup_error = first.result()
        problem = f"Host {culprit.name} {culprit.killed_because or ending}"
        had_started = all(child.state == "running" for child in children)
        for child in children:
            self._end(group, child)
        self._publish_roster()
        self._shutdown.hosts_changed()
        await asyncio.wait(exits)
        for child in children:
            inbox_path(self._folder, child.name, child.incarnation).unlink(missing_ok=True)
        return Failure(problem, setup_error, had_started)

    def _end(self, group: Group, child: Child) -> HostProcess | None:
        self._kill(child, "belongs to a failed group")
        self._links.disconnect(child.name)
        child.state = group.state_once_stopped if group.was_stopped else "restarting"
        process, child.process = child.process, None
        return process

    def _start(self, child: Child) -> HostProcess:
        child.incarnation += 1
        child.unhealthy_s, child.frozen_s, child.killed_because = 0.0, 0.0, None
        listener = self._listener if child.name in self._gateway_hosts else None
        child.process = HostProcess(self._folder, child.name, child.incarnation, listener)
        self._links.connect(child.name, child.incarnation)
        return child.process

    def _kill(self, child: Child, reason: str) -> None:
        if child.process:
            child.killed_because = child.killed_because or reason
            child.process.kill()

    def _is_running(self, host: str) -> bool:
        return host in self._children and self._children[host].state == "running"

    def _tick(self) -> None:
        limits = self._limits
        for child in self._children.values():
            child.unhealthy_s += limits.heartbeat_s
            is_running = child.state == "running"
            is_frozen = not is_running and child.process and child.process.is_frozen
            child.frozen_s = child.frozen_s + limits.heartbeat_s if is_frozen else 0.0
            if (child.unhealthy_s if is_running else child.frozen_s) > limits.hang_timeout_s:
                self._kill(child, f"made no progress for {limits.hang_timeout_s:g} s")
            elif not is_running and child.unhealthy_s > limits.start_timeout_s:
                self._kill(child, f"did not start within {limits.start_timeout_s:g} s (start_timeout_s)")

    def _receive(self, host: str, to: str, message: object) -> None:
        child = self._children[host]
        match message:
            case Relay() if self._cluster:
                self._cluster.relay(message)
            case Heartbeat(ready=True, progressing=progressing):
                if progressing or child.state != "running":
                    child.unhealthy_s = 0.0
                if child.state != "running":
                    child.state = "running"
                    self._note_if_all_run()
                    self._publish_roster()
            case SetHosts():
                self._order(message)
            case Relaunch():
                self._relaunch(message)
            case Terminated():
                self._loop.call_later(_SIGNAL_SKEW_S, self._restart_terminated, host, child.incarnation)
            case Pardon(scheduler, count):
                for accused in self._children.values():
                    if scheduler in accused.actors:
                        accused.restarts.pardon(count)
            case Drained():
                self._shutdown.answered(host)

    def _order(self, order: SetHosts) -> None:
        if self._cluster:
            others = [host for host in order.hosts if host not in (self._placed or ())]
            self._cluster.order(SetHosts(others, order.running))
        self._obey(order)

    def _obey(self, order: SetHosts) -> None:
        if self._done.done() or (self._draining and not self._shutdown.is_finishing_requests):
            return
        if self._placed:
            self._placed.set(order.hosts, order.running)
        named = set(order.hosts)
        for group in self._groups:
            if group.is_wanted != order.running and named.intersection(group.hosts):
                log.info("%s %s.", "Starting" if order.running else "Stopping", " and ".join(group.hosts))
                group.is_wanted, group.was_stopped = order.running, group.was_stopped or not order.running
                group.is_extra |= not order.running
                self._interrupt(group)
        self._publish_roster()

    def _relaunch(self, order: Relaunch) -> None:
        try:
            hosts = self._launches.apply(order)
        except SetupError as error:
            self._tell_steward(order, list(self._children), str(error))
            return
        for group in self._groups:
            if hosts.intersection(group.hosts):
                group.is_asleep, group.was_stopped = order.is_asleep, True
                group.restarts.forget()  # what failed on other weights, or while a trainer had the memory
                self._interrupt(group)
        self._publish_roster()

    def _interrupt(self, group: Group) -> None:
        group.ordered.set()
        for child in group.children:
            self._kill(child, "was stopped")
            if not child.process:
                child.state = group.state_once_stopped

    def _tell_steward(self, launch: Relaunch, hosts: list[str], reason: str) -> None:
        steward = automatic_name(launch.model, "steward")
        if self._is_running(host := self._topology.actors[steward].host):
            self._links.send(
                host, steward, StartFailed(launch.generation, hosts, " ".join(reason.splitlines()))
            )

    def _note_if_all_run(self) -> None:
        wanted = [host for group in self._groups if group.is_wanted for host in group.hosts]
        if not self._has_run_all and all(map(self._is_running, wanted)):
            self._has_run_all = True
            if self._node:
                log.info("Node %s runs its hosts: %s", self._node, ", ".join(wanted))

    def _restart_terminated(self, host: str, incarnation: int) -> None:
        if not self._draining and self._children[host].incarnation == incarnation:
            self._kill(self._children[host], "was told to terminate")

    def _link_broke(self, host: str) -> None:
        self._kill(self._children[host], "lost a message")

    def _own_hosts(self) -> dict[str, HostStatus]:
        return {name: child.status(self._node) for name, child in self._children.items()}

    def _publish_roster(self) -> None:
        if self._cluster:
            self._cluster.announce(self._own_hosts())
        hosts = self.roster()
        for name, child in self._children.items():
            if child.state == "running":
                self._links.send(name, name, Roster(hosts))

    def _signalled(self) -> None:
        if self._first_signal_at is None:
            self._first_signal_at = time.monotonic()
            self._draining = asyncio.create_task(self._shutdown.run())
            self._draining.add_done_callback(lambda _: self._stop())
        # A wrapper such as `timeout` signals its child and then the whole group, which is one request.
        elif time.monotonic() - self._first_signal_at > _SIGNAL_SKEW_S:
            self._stop()

    def _stop(self) -> None:
        if not self._done.done():
            self._done.set_result(None)
        for group in self._groups:
            group.ordered.set()
            for child in group.children:
                self._kill(child, "was stopped")
