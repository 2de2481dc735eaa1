"""The supervisor starts the hosts, restarts those that die or hang, and drains the server at the end."""

import asyncio
import logging
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from greenroom.actors.process import HostProcess
from greenroom.actors.run_folder import DEPLOYMENT_FILE
from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.links import Links
from greenroom.transport.messages import Drain, Drained, Heartbeat, HostState, HostStatus, Roster, Terminated

log = logging.getLogger(__name__)

_GRACE_S = 2.0  # for the gateway to end its streams, after the drain's own deadline
_FLUSH_S = 5.0  # for the KV tiers' last writes
_SIGNAL_SKEW_S = 0.5  # a service manager signals every process, but not at the same instant
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8.0  # between starts that fail
_START_UP_CURE = "See the log above. If the system killed it, it may need more memory."


@dataclass
class Child:
    name: str
    incarnation: int = 0
    state: HostState = "starting"
    process: HostProcess | None = None
    # Counted in the supervisor's own ticks, so that a suspended machine wakes with no host blamed.
    unhealthy_s: float = 0.0
    killed_because: str | None = None


@dataclass(frozen=True)
class Failure:
    problem: str
    setup_error: str  # the host's own words, if it had any
    had_started: bool


class Supervisor:
    def __init__(self, deployment: Deployment, folder: Path, listener: socket.socket) -> None:
        self._topology = deployment.topology
        self._limits = deployment.topology.supervision
        self._folder = folder
        self._listener = listener
        self._children = {name: Child(name) for name in self._topology.hosts}
        self._gateway_host = self._topology.actors[self._topology.gateway].host
        lasting = [
            name for name, model in deployment.models.items() if model.tiers.disk_dir or model.tiers.remote
        ]
        self._flushers = [name for model in lasting for name in self._topology.serving(model, "scheduler")]
        self._num_flushing: int | None = None
        self._has_served = False
        self._draining = False
        self._first_signal_at: float | None = None
        self._loop = asyncio.get_running_loop()
        self._done: asyncio.Future[None] = self._loop.create_future()
        (folder / DEPLOYMENT_FILE).write_bytes(msgspec.msgpack.encode(deployment))
        self._links = Links(folder, SUPERVISOR, 0, self._receive, self._link_broke)

    async def run(self) -> None:
        """Returns once the server has stopped, with no host left. Raises if it could not go on."""
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, self._signalled)
        groups = {tuple(sorted(self._topology.restart_group(host))) for host in self._children}
        keepers = [
            asyncio.create_task(self._keep([self._children[host] for host in group])) for group in groups
        ]
        try:
            while not self._done.done() and not any(keeper.done() for keeper in keepers):
                awaited = [self._done, *keepers]
                await asyncio.wait(
                    awaited, timeout=self._limits.heartbeat_s, return_when=asyncio.FIRST_COMPLETED
                )
                self._tick()
        finally:
            self._stop()
            results = await asyncio.gather(*keepers, return_exceptions=True)
            self._links.close()
        if error := next((result for result in results if isinstance(result, BaseException)), None):
            raise error

    async def _keep(self, group: list[Child]) -> None:
        """Runs one restart group: when one of its hosts ends, all start again."""
        failures: list[float] = []
        pause_s = 0.0
        while not self._done.done():
            failure = await self._run_group(group)
            if self._draining and self._children[self._gateway_host] not in group:
                await self._done  # the gateway still has to tell its clients
            if self._done.done() or self._draining:
                return
            if not self._has_served:
                raise SetupError(
                    failure.setup_error or f"{failure.problem} during start-up.\n{_START_UP_CURE}"
                )
            now = time.monotonic()
            # Only a good start lets old failures lapse, or a slow one could fail for ever.
            if failure.had_started:
                failures = [at for at in failures if now - at < self._limits.restart_window_s]
            failures.append(now)
            if len(failures) > self._limits.max_restarts:
                raise SetupError(
                    f"{failure.problem}, and max_restarts ({self._limits.max_restarts}) is used up.",
                    failure.setup_error or "See the log above for the cause.",
                )
            names = " and ".join(child.name for child in group)
            log.warning("%s", f"{failure.problem}; restarting {names}. {failure.setup_error}".rstrip())
            # What stopped a start, such as a shortage of memory, is given time to pass.
            pause_s = 0.0 if failure.had_started else min(2 * pause_s or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
            await asyncio.wait([self._done], timeout=pause_s)

    async def _run_group(self, group: list[Child]) -> Failure:
        """Starts the hosts, and returns when the first has ended and taken the others with it."""
        exits = {asyncio.create_task(self._start(child).wait()): child for child in group}
        self._publish_roster()
        ended, _ = await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        culprit = exits[first := ended.pop()]
        ending, setup_error = first.result()
        problem = f"Host {culprit.name} {culprit.killed_because or ending}"
        had_started = all(child.state == "running" for child in group)
        for child in group:
            self._kill(child, "belongs to a failed group")
            self._links.disconnect(child.name)
            child.state, child.process = "restarting", None
        self._publish_roster()
        await asyncio.wait(exits)
        return Failure(problem, setup_error, had_started)

    def _start(self, child: Child) -> HostProcess:
        child.incarnation += 1
        child.unhealthy_s, child.killed_because = 0.0, None
        listener = self._listener if child.name == self._gateway_host else None
        child.process = HostProcess(self._folder, child.name, child.incarnation, listener)
        self._links.connect(child.name, child.incarnation)
        return child.process

    def _kill(self, child: Child, reason: str) -> None:
        if child.process:
            child.killed_because = child.killed_because or reason
            child.process.kill()

    def _tick(self) -> None:
        for child in self._children.values():
            child.unhealthy_s += self._limits.heartbeat_s
            if child.state == "running" and child.unhealthy_s > self._limits.hang_timeout_s:
                self._kill(child, f"made no progress for {self._limits.hang_timeout_s:g} s")
            elif child.state != "running" and child.unhealthy_s > self._limits.start_timeout_s:
                self._kill(
                    child, f"did not start within {self._limits.start_timeout_s:g} s (start_timeout_s)"
                )

    def _receive(self, to: str, message: object) -> None:
        match message:
            case Heartbeat(host, ready=True, progressing=progressing):
                child = self._children[host]
                if progressing or child.state != "running":
                    child.unhealthy_s = 0.0
                if child.state != "running":
                    child.state = "running"
                    self._has_served |= all(other.state == "running" for other in self._children.values())
                    self._publish_roster()
            case Terminated(host):
                self._loop.call_later(
                    _SIGNAL_SKEW_S, self._restart_terminated, host, self._children[host].incarnation
                )
            case Drained():
                self._flush_tiers()

    def _flush_tiers(self) -> None:
        """The gateway is drained first, and then each offloader whose blocks a later server can use."""
        if self._num_flushing is None:
            self._num_flushing = len(self._flushers)
            for scheduler in self._flushers:
                self._links.send(self._topology.actors[scheduler].host, scheduler, Drain())
            self._loop.call_later(_FLUSH_S, self._stop)
        else:
            self._num_flushing -= 1
        if not self._num_flushing:
            self._stop()

    def _restart_terminated(self, host: str, incarnation: int) -> None:
        if not self._draining and self._children[host].incarnation == incarnation:
            self._kill(self._children[host], "was told to terminate")

    def _link_broke(self, host: str) -> None:
        self._kill(self._children[host], "lost a message")

    def _publish_roster(self) -> None:
        hosts = {
            name: HostStatus(
                c.incarnation, c.state, c.process.pid if c.process else None, max(0, c.incarnation - 1)
            )
            for name, c in self._children.items()
        }
        for name, child in self._children.items():
            if child.state == "running":
                self._links.send(name, name, Roster(hosts))

    def _signalled(self) -> None:
        if self._first_signal_at is None:
            self._first_signal_at = time.monotonic()
            self._drain()
        # A wrapper such as `timeout` signals its child and then the whole group, which is one request.
        elif time.monotonic() - self._first_signal_at > _SIGNAL_SKEW_S:
            self._stop()

    def _drain(self) -> None:
        if self._children[self._gateway_host].state != "running":
            self._stop()
            return
        log.info("Finishing the open requests. Signal again to stop at once.")
        self._draining = True
        self._links.send(self._gateway_host, self._topology.gateway, Drain())
        self._loop.call_later(self._limits.drain_timeout_s + _GRACE_S, self._stop)

    def _stop(self) -> None:
        if not self._done.done():
            self._done.set_result(None)
        for child in self._children.values():
            self._kill(child, "was stopped")
