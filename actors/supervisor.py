"""The supervisor starts its node's hosts, restarts those that die or hang, and drains them at the end."""

import asyncio
import logging
import signal
import socket
import time
from pathlib import Path

from greenroom.actors.cluster import Cluster
from greenroom.actors.groups import groups_on
from greenroom.actors.keeper import Keeper
from greenroom.actors.launches import Launches
from greenroom.actors.orphans import Orphans
from greenroom.actors.placer import PlacedHosts, Placer
from greenroom.actors.shutdown import Shutdown
from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR, automatic_name
from greenroom.transport.links import Links
from greenroom.transport.messages import (
    Drained,
    Heartbeat,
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
        self._groups = groups_on(topology, self._node)
        self._children = {child.name: child for group in self._groups for child in group.children}
        self._placed = PlacedHosts(topology, placer) if placer else None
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
        self._keeper = Keeper(
            topology,
            folder,
            listener,
            self._links,
            self._shutdown,
            self._done,
            self._publish_roster,
            self._failed,
        )

    @property
    def is_draining(self) -> bool:
        return self._draining is not None

    def roster(self) -> dict[str, HostStatus]:
        """Every host that this node knows of."""
        placed = self._placed.statuses() if self._placed else {}
        return self._own_hosts() | placed | (self._cluster.hosts() if self._cluster else {})

    async def run(self) -> None:
        """Returns once the node has stopped, with no process left. Raises if it could not go on."""
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, self._signalled)
        orphans = Orphans()
        keepers = [asyncio.create_task(self._keeper.keep(group)) for group in self._groups]
        try:
            if self._placed:
                self._placed.start()
            self._publish_roster()
            while not self._done.done() and not any(keeper.done() for keeper in keepers):
                awaited = [self._done, *keepers]
                await asyncio.wait(
                    awaited, timeout=self._limits.heartbeat_s, return_when=asyncio.FIRST_COMPLETED
                )
                for child in self._children.values():
                    child.tick(self._limits)
                orphans.reap(self._keeper.pids)
        finally:
            self._stop()
            results = await asyncio.gather(*keepers, return_exceptions=True)
            if self._cluster:
                await self._cluster.close()
            self._links.close()
            await orphans.end()
        if error := next((result for result in results if isinstance(result, BaseException)), None):
            raise error

    def _is_running(self, host: str) -> bool:
        return host in self._children and self._children[host].state == "running"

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
                group.interrupt()
        self._publish_roster()

    def _relaunch(self, order: Relaunch) -> None:
        try:
            hosts = self._launches.apply(order)
        except SetupError as error:
            self._tell_steward(order, list(self._children), str(error))
            return
        for group in self._groups:
            if hosts.intersection(group.hosts):
                group.is_asleep, group.was_stopped, group.is_on_trial = order.is_asleep, True, True
                group.restarts.forget()  # what failed on other weights, or while a trainer had the memory
                group.interrupt()
        self._publish_roster()

    def _failed(self, hosts: list[str], reason: str) -> None:
        if launch := self._launches.of_host(hosts[0]):
            self._tell_steward(launch, hosts, reason)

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
            self._children[host].kill("was told to terminate")

    def _link_broke(self, host: str) -> None:
        self._children[host].kill("lost a message")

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
            self._first_signal_at, self._keeper.is_draining = time.monotonic(), True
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
                child.kill("was stopped")
