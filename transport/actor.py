"""An actor is private state and a `handle`. It sends to names and never waits for a reply."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class PeerUp:
    """Another actor can now be sent to. It may be a new incarnation that remembers nothing."""

    name: str


@dataclass(frozen=True)
class PeerDown:
    """Another actor is gone, with its state and any message on the way to it."""

    name: str


class Runtime(Protocol):
    """What a host does for one of its actors."""

    name: str

    def send(self, to: str, message: object) -> None:
        """Messages to one actor arrive in order, and are dropped if it is down. Never change one."""

    def send_from_job(self, to: str, message: object) -> None:
        """`send`, for a job's thread, which may then run the handlers itself."""

    def post(self, message: object, delay_s: float = 0.0) -> None:
        """Sends to the actor itself: after the delay, and after every message already waiting."""

    def run_job(self, job: Callable[[], object], reply_to: str | None = None) -> None:
        """Runs jobs in order on the actor's own thread. A result other than None is sent on."""

    def run_side_job(self, job: Callable[[], object], thread: str = "side") -> None:
        """The same on another thread, of this name, for what must not hold up the jobs. It is not watched."""

    def run_waiting_job(self, job: Callable[[], object]) -> None:
        """The same on another thread, for a wait on a device that jobs go on feeding. It is watched."""

    def ready(self) -> None:
        """Says that the actor has started. It hears of no peer before this."""

    def listener(self) -> socket.socket:
        """The server's port. The launcher holds it, so it stays open across a restart."""


class Actor:
    needs_event_loop = False  # true if `handle` touches asyncio objects, and so must run on the loop's thread

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.send = runtime.send
        self.post = runtime.post
        self.run_job = runtime.run_job
        self.ready = runtime.ready

    async def start(self) -> None:
        self.ready()

    def handle(self, message: object) -> None:
        """Must return quickly, since a host runs one handler at a time.

        An exception ends the host, and the supervisor starts it afresh.
        """
        raise NotImplementedError

    def progress(self) -> int | None:
        """A count that grows while a job is healthy, or None if jobs are not to be watched."""
        return None
