"""Keeps each wanted placement group running, on whichever machines Ray has."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from greenroom.actors.restarts import Restarts, is_expendable
from greenroom.cli.parts import actors_in
from greenroom.cli.ray_launcher.groups import Group
from greenroom.cli.ray_launcher.job import Job
from greenroom.cli.ray_launcher.placement import Failure, Placement
from greenroom.spec.errors import SetupError
from greenroom.transport.messages import HostStatus

log = logging.getLogger(__name__)

_SILENT_TIMEOUTS = 3  # a link that broke comes back by itself, and the caches with it


class RayPlacer:
    """The supervisor's `Placer`. `roster` is to be set before the first order."""

    roster: Callable[[], dict[str, HostStatus]]

    def __init__(self, groups: list[Group], template: Job) -> None:
        self.hosts = {host: group for group in groups for host in group.hosts}
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._groups = groups
        self._template = template
        self._topology = template.topology
        self._wanted: set[str] = set()
        self._tasks: dict[str, asyncio.Task[None]] = {}  # each group's latest

    def set_hosts(self, hosts: list[str], running: bool) -> None:
        for group in {self.hosts[host].name: self.hosts[host] for host in hosts}.values():
            if running and group.name not in self._wanted:
                self._wanted.add(group.name)
                self._tasks[group.name] = task = asyncio.create_task(
                    self._keep(group, self._tasks.get(group.name))
                )
                task.add_done_callback(self._ended)
            elif not running and group.name in self._wanted:
                log.info("Giving the room of %s back to Ray.", group.name)
                self._stop(group)

    async def close(self) -> None:
        """Engines go first, since they flush their tiers through the offloaders."""
        engines = [group for group in self._groups if actors_in(self._topology, group.hosts, "scheduler")]
        for groups in (engines, self._groups):
            for group in groups:
                self._stop(group)
            if tasks := [self._tasks[group.name] for group in groups if group.name in self._tasks]:
                await asyncio.wait(tasks)

    def _stop(self, group: Group) -> None:
        if group.name in self._wanted:
            self._wanted.remove(group.name)
            self._tasks[group.name].cancel()

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)

    async def _keep(self, group: Group, earlier: asyncio.Task[None] | None) -> None:
        if earlier:  # its nodes have the same names
            await asyncio.wait([earlier])
        restarts = Restarts(self._topology.supervision)
        # The server has run without such a group, so its failures cannot stop that.
        is_extra = bool(earlier) or any(map(self._topology.is_standby, group.hosts))
        has_ever_started = False
        while True:
            failure, had_started = await self._live(group)
            has_ever_started |= had_started
            if failure.setup_error and not has_ever_started and not is_extra:
                raise SetupError(f"On Ray, {group.name} {failure.problem}: {failure.setup_error}")
            restarts.count_failure(had_started)
            if restarts.are_used_up and not is_extra and not is_expendable(self._topology, group.hosts):
                raise SetupError(
                    f"On Ray, {group.name} {failure.problem}, and max_restarts is used up.",
                    failure.setup_error,
                )
            line = f"{group.name} {failure.problem}; asking Ray for a replacement. {failure.setup_error}"
            log.warning("Node %s", line.rstrip())
            await asyncio.sleep(restarts.pause_s)

    async def _live(self, group: Group) -> tuple[Failure, bool]:
        """How one placement ended, and whether all its hosts had run."""
        limits, placement = self._topology.supervision, Placement(group, self._template)
        running, has_failed = asyncio.create_task(placement.run()), False
        had_started, silent_s = False, 0.0
        try:
            while not running.done() and silent_s <= _SILENT_TIMEOUTS * limits.hang_timeout_s:
                await asyncio.wait([running], timeout=limits.heartbeat_s)
                hosts = [self.roster()[host] for host in group.hosts]
                had_started |= all(host.state == "running" for host in hosts)
                # A frozen supervisor looks well to Ray. Only a node that is linked has incarnations.
                is_silent = had_started and not all(host.incarnation for host in hosts)
                silent_s = silent_s + limits.heartbeat_s if is_silent else 0.0
            has_failed = True
            return running.result() if running.done() else Failure(
                "has been out of reach for too long"
            ), had_started
        finally:
            running.cancel()
            removal = asyncio.create_task(placement.remove(gently=not has_failed))
            try:
                await asyncio.shield(removal)
            finally:  # an order to stop must not leave the room taken
                with contextlib.suppress(asyncio.CancelledError):
                    await removal
