"""Between a supervisor and its hosts."""

from typing import Literal

import msgspec

from greenroom.spec.topology import ActorSpec
from greenroom.transport.messages.base import Message, Record

HostState = Literal["starting", "running", "restarting", "unreachable", "standby", "asleep"]


class HostStatus(Record, frozen=True):
    incarnation: int
    state: HostState
    pid: int | None
    restarts: int
    node: str = ""
    actors: dict[str, ActorSpec] = {}  # a node that joined later may be in no topology but its own


class Roster(Message, frozen=True):
    hosts: dict[str, HostStatus]


class Relay(Message, frozen=True):
    """A message for an actor on another node, which the supervisors carry there."""

    host: str
    incarnation: int  # as in the sender's roster
    to: str
    body: msgspec.Raw


class SetHosts(Message, frozen=True):
    """From any actor to SUPERVISOR: starts or stops these hosts, on any node, with their restart groups.

    A stop is a kill, so the sender first moves the work away. The `Roster` shows what has come of it.
    """

    hosts: list[str]
    running: bool


class Heartbeat(Message, frozen=True):
    host: str
    ready: bool
    progressing: bool


class Terminated(Message, frozen=True):
    """A host got SIGTERM. Only the supervisor knows whether the whole server is stopping."""

    host: str


class Pardon(Message, frozen=True):
    """A request that has since been failed caused this many of the engine's failures."""

    scheduler: str
    count: int


class Leave(Message, frozen=True):
    """To a scheduler whose node is stopping. It answers `Drained` once the router needs it no more.

    A rank passes it on to its scheduler, and an expert worker answers once its experts have moved.
    """

    rank: str = ""  # that is to have the answer, in place of the supervisor


class Drain(Message, frozen=True):
    """To the gateway, or to a scheduler, which flushes its tiers. Each answers `Drained`."""


class Drained(Message, frozen=True):
    pass
