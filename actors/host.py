"""A host: one process's actors, their mailbox, and their links to the other hosts."""

import asyncio
import queue
import socket
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from greenroom.actors.registry import create_actor
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.actor import Actor, PeerDown, PeerUp
from greenroom.transport.links import Links
from greenroom.transport.messages import Heartbeat, HostStatus, Relay, Roster


class JobThread:
    """Runs jobs in order. The thread starts with the first."""

    def __init__(self, host: "Host", name: str) -> None:
        self.in_job = False
        self.num_done = 0
        self._host = host
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], str]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)

    def put(self, job: Callable[[], object], reply_to: str) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((job, reply_to))

    def _work(self) -> None:
        while True:
            job, reply_to = self._jobs.get()
            self.in_job = True
            try:
                result = job()
            except BaseException as error:
                self._host.fail(error)
                return
            self.in_job = False
            self.num_done += 1
            if result is not None:
                self._host.deliver_result(reply_to, result)
            del job, result  # or what they hold would stay until the next


class ActorRuntime:
    """One actor's view of its host. transport.actor.Runtime says what each method does."""

    def __init__(self, host: "Host", name: str) -> None:
        self.name = name
        self.send = host.send
        self.send_from_job = host.deliver_result
        self.is_ready = False
        self._host = host
        self._jobs = JobThread(host, name)
        self._side_jobs: dict[str, JobThread] = {}
        self._waiting_jobs = JobThread(host, f"{name}-waiting")
        self._last_progress: int | None = None

    def post(self, message: object, delay_s: float = 0.0) -> None:
        if delay_s:
            loop = self._host.loop
            loop.call_soon_threadsafe(loop.call_later, delay_s, self.send, self.name, message)
        else:
            self.send(self.name, message)

    def run_job(self, job: Callable[[], object], reply_to: str | None = None) -> None:
        self._jobs.put(job, reply_to or self.name)

    def run_side_job(self, job: Callable[[], object], thread: str = "side") -> None:
        if thread not in self._side_jobs:
            self._side_jobs[thread] = JobThread(self._host, f"{self.name}-{thread}")
        self._side_jobs[thread].put(job, self.name)

    def run_waiting_job(self, job: Callable[[], object]) -> None:
        self._waiting_jobs.put(job, self.name)

    def ready(self) -> None:
        self.is_ready = True
        self._host.beat()

    def listener(self) -> socket.socket:
        assert self._host.listener is not None
        return self._host.listener

    def check_progress(self, count: int | None) -> bool:
        """False if a watched job has got no further since the last check."""
        count = None if count is None else count + self._jobs.num_done
        last, self._last_progress = self._last_progress, count
        return not (self._jobs.in_job or self._waiting_jobs.in_job) or count is None or count != last


class Host:
    def __init__(
        self,
        deployment: Deployment,
        folder: Path,
        name: str,
        incarnation: int,
        listener: socket.socket | None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.listener = listener
        self._deployment = deployment
        self._topology = topology = deployment.topology
        self._name = name
        self._host_of = {SUPERVISOR: SUPERVISOR}  # and of each actor that is up, as the roster says
        self._runtimes = {actor: ActorRuntime(self, actor) for actor in topology.actors_on(name)}
        self._actors: dict[str, Actor] = {}
        self._mailbox: deque[tuple[str, object]] = deque()
        self._turn = threading.RLock()  # held by whichever thread runs handlers or uses the links
        self._dispatching = False
        self._failed = False
        self._running_hosts: dict[str, HostStatus] = {}
        self._failure: asyncio.Future[None] = self.loop.create_future()
        self._links = Links(folder, name, incarnation, self._receive, self._link_broke)
        self._links.connect(SUPERVISOR, 0)

    async def run(self) -> None:
        """Ends only by raising what stopped an actor."""
        for name, runtime in self._runtimes.items():
            self._actors[name] = create_actor(runtime, self._deployment)
        for actor in self._actors.values():
            await actor.start()
        while not self._failure.done():
            await asyncio.wait([self._failure], timeout=self._topology.supervision.heartbeat_s)
            self.beat()
        await self._failure

    def fail(self, error: BaseException) -> None:
        """From any thread."""
        with self._turn:
            if not self._failed:
                self._failed = True
                self.loop.call_soon_threadsafe(self._failure.set_exception, error)

    def beat(self) -> None:
        runtimes = self._runtimes
        with self._turn:
            checks = [runtimes[name].check_progress(actor.progress()) for name, actor in self._actors.items()]
            ready = all(runtime.is_ready for runtime in runtimes.values())
            self.send(SUPERVISOR, Heartbeat(self._name, ready, all(checks)))

    def send(self, to: str, message: object) -> None:
        """Messages for other hosts wait in the mailbox too, so that all leave in the order sent."""
        with self._turn:
            self._mailbox.append((to, message))
            if not self._dispatching:
                self._dispatching = True
                self.loop.call_soon(self._dispatch)

    def deliver_result(self, to: str, message: object) -> None:
        """From a job's thread, which runs the handlers itself where it may.

        A step's result then leads to the next step without waking another thread and being woken.
        """
        if any(actor.needs_event_loop for actor in self._actors.values()):
            self.loop.call_soon_threadsafe(self.send, to, message)
            return
        with self._turn:
            self._mailbox.append((to, message))
            self._dispatch()

    def _dispatch(self) -> None:
        with self._turn:
            self._dispatching = True
            mailbox, actors = self._mailbox, self._actors
            try:
                while mailbox and not self._failed:
                    to, message = mailbox.popleft()
                    if to in actors:
                        actors[to].handle(message)
                    elif to in self._host_of:
                        self._send_out(self._host_of[to], to, message)
            except Exception as error:
                self.fail(error)
            self._dispatching = False

    def _send_out(self, host: str, to: str, message: object) -> None:
        status = self._running_hosts.get(host)
        if status is None or status.node == self._deployment.node:
            self._links.send(host, to, message)
        else:
            body = msgspec.Raw(msgspec.msgpack.encode(message))
            self._links.send(SUPERVISOR, SUPERVISOR, Relay(host, status.incarnation, to, body))

    def _receive(self, sender: str, to: str, message: object) -> None:
        if isinstance(message, Roster):
            with self._turn:
                self._apply_roster(message)
        elif to in self._actors:
            self.send(to, message)

    def _apply_roster(self, roster: Roster) -> None:
        # What came before is handled first, or a message meant for a dead host could reach its successor.
        self._dispatch()
        running = {host: status for host, status in roster.hosts.items() if status.state == "running"}
        # All that are gone go first, since an actor's name may have passed to another host.
        for host, known in list(self._running_hosts.items()):
            if host not in running or running[host].incarnation != known.incarnation:
                self._peer_down(host)
        for host, status in running.items():
            if host not in self._running_hosts:
                self._peer_up(host, status)
        self._tell_actors(roster)
        # Only now may a new host's early messages follow, behind the news that it is up.
        for host, status in running.items():
            if host != self._name and status.node == self._deployment.node:
                self._links.connect(host, status.incarnation)

    def _peer_down(self, host: str) -> None:
        self._links.disconnect(host)
        for peer in self._running_hosts.pop(host).actors:
            del self._host_of[peer]
            self._tell_actors(PeerDown(peer))

    def _peer_up(self, host: str, status: HostStatus) -> None:
        self._running_hosts[host] = status
        for peer in status.actors:
            self._host_of[peer] = host
            self._tell_actors(PeerUp(peer))

    def _tell_actors(self, message: object) -> None:
        for name in self._actors:
            self.send(name, message)

    def _link_broke(self, host: str) -> None:
        self.fail(ConnectionError(f"a message from host {host} was lost"))
