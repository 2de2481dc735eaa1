"""Simulated time, and the `Runtime` that actors get in it. Messages and handlers take none."""

import heapq
import itertools
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

Handler = Callable[[Any], None]


class World:
    def __init__(self) -> None:
        self.now = 0.0
        self.is_over = False
        self.handlers: dict[str, Handler] = {}  # of the actors that are up
        self._mailbox: deque[tuple[str, object]] = deque()
        self._timers: list[tuple[float, int, Handler, object]] = []
        self._order = itertools.count()

    def send(self, to: str, message: object) -> None:
        self._mailbox.append((to, message))

    def at(self, time: float, handler: Handler, message: object = None) -> None:
        heapq.heappush(self._timers, (time, next(self._order), handler, message))

    def run(self) -> None:
        """Until it is over, or nothing more can happen."""
        mailbox, timers, handlers = self._mailbox, self._timers, self.handlers
        while True:
            while mailbox:
                to, message = mailbox.popleft()
                if handler := handlers.get(to):
                    handler(message)
            if self.is_over or not timers:
                return
            self.now, _, handler, message = heapq.heappop(timers)
            handler(message)


class SimulatedRuntime:
    """transport.actor.Runtime says what each method does."""

    def __init__(self, world: World, name: str) -> None:
        self.name = name
        self.send = self.send_from_job = world.send
        self.is_up = True  # its timers end with it, since another may come by its name
        self._world = world

    def post(self, message: object, delay_s: float = 0.0) -> None:
        if delay_s:
            self._world.at(self._world.now + delay_s, self.deliver, message)
        else:
            self.send(self.name, message)

    def run_job(self, job: Callable[[], object], reply_to: str | None = None) -> None:
        if (result := job()) is not None:
            self.send(reply_to or self.name, result)

    def run_side_job(self, job: Callable[[], object], thread: str = "side") -> None:
        self.run_job(job)

    def run_waiting_job(self, job: Callable[[], object]) -> None:
        self.run_job(job)

    def ready(self) -> None:
        """The cluster announces an actor as it makes it."""

    def listener(self) -> socket.socket:
        raise OSError("a simulation has no port")

    def deliver(self, message: object) -> None:
        if self.is_up:
            self.send(self.name, message)
