"""Keeps restart groups running: starts their hosts' processes, and starts them again when one ends."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from greenroom.actors.groups import Child, Group
from greenroom.actors.process import HostProcess
from greenroom.actors.restarts import is_expendable
from greenroom.actors.shutdown import Shutdown
from greenroom.spec.errors import SetupError
from greenroom.spec.topology import Topology
from greenroom.transport.links import Links, inbox_path

log = logging.getLogger(__name__)

_START_UP_CURE = "See the log above. If the system killed it, it may need more memory."


@dataclass(frozen=True)
class Failure:
    problem: str
    setup_error: str  # the host's own words, if it had any
    had_started: bool


class Keeper:
    def __init__(
        self,
        topology: Topology,
        folder: Path,
        listener: socket.socket | None,
        links: Links,
        shutdown: Shutdown,
        done: asyncio.Future[None],
        on_change: Callable[[], None],
        on_failure: Callable[[list[str], str], None],
    ) -> None:
        """`on_change` follows changes of hosts' states. `on_failure` gets a group's hosts and the cause."""
        self.is_draining = False
        self.pids: set[int] = set()  # of the hosts whose exit status is still to be taken
        self._topology = topology
        self._folder = folder
        self._listener = listener
        self._links = links
        self._shutdown = shutdown
        self._done = done
        self._on_change = on_change
        self._on_failure = on_failure

    async def keep(self, group: Group) -> None:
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
            if self._done.done() or (self.is_draining and not is_needed):
                break
            if not (has_ever_started := has_ever_started or failure.had_started) and not group.is_extra:
                raise SetupError(
                    failure.setup_error or f"{failure.problem} during start-up.\n{_START_UP_CURE}"
                )
            self._on_failure(hosts, failure.setup_error or f"{failure.problem}.")
            was_on_trial, group.is_on_trial = group.is_on_trial and not failure.had_started, False
            restarts.count_failure(failure.had_started)
            problem, when, pause_s = failure.problem, "", restarts.pause_s
            if restarts.are_used_up:
                problem += f", and max_restarts ({self._topology.supervision.max_restarts}) is used up"
                if was_on_trial:  # the same weights would fail again, for good, before a slow steward's order
                    pause_s = max(pause_s, self._topology.supervision.hang_timeout_s)
                when = f" in {pause_s:g} s"
                if not (group.is_extra or was_on_trial or is_expendable(self._topology, hosts)):
                    raise SetupError(f"{problem}.", failure.setup_error or "See the log above for the cause.")
            line = f"{problem}; restarting {' and '.join(hosts)}{when}. {failure.setup_error}"
            log.warning("%s", line.rstrip())
            await self._pause(group, pause_s)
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
                    await self._wait(process)
            self._on_change()
            return Failure(f"Host {children[0].name} could not start", str(error), False)
        exits = {asyncio.create_task(self._wait(process)): child for process, child in processes.items()}
        self._on_change()
        ended, _ = await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
        culprit = exits[first := ended.pop()]
        ending, setup_error = first.result()
        problem = f"Host {culprit.name} {culprit.killed_because or ending}"
        had_started = all(child.state == "running" for child in children)
        for child in children:
            self._end(group, child)
        self._on_change()
        self._shutdown.hosts_changed()
        await asyncio.wait(exits)
        for child in children:
            inbox_path(self._folder, child.name, child.incarnation).unlink(missing_ok=True)
        return Failure(problem, setup_error, had_started)

    async def _wait(self, process: HostProcess) -> tuple[str, str]:
        ending = await process.wait()
        self.pids.discard(process.pid)
        return ending

    def _end(self, group: Group, child: Child) -> HostProcess | None:
        child.kill("belongs to a failed group")
        self._links.disconnect(child.name)
        child.state = group.state_once_stopped if group.was_stopped else "restarting"
        process, child.process = child.process, None
        return process

    def _start(self, child: Child) -> HostProcess:
        child.incarnation += 1
        child.unhealthy_s, child.frozen_s, child.killed_because = 0.0, 0.0, None
        listener = self._listener if any(each.kind == "gateway" for each in child.actors.values()) else None
        child.process = HostProcess(self._folder, child.name, child.incarnation, listener)
        self.pids.add(child.process.pid)
        self._links.connect(child.name, child.incarnation)
        return child.process
