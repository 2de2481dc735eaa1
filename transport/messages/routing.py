"""What a router knows of its engines, and what operators see of that."""

from typing import Literal

from greenroom.spec.topology import Role
from greenroom.transport.messages.base import Message, Record
from greenroom.transport.messages.engine import CacheInfo


class EngineStatus(Message, frozen=True):
    """An engine describes itself, so that one can join which the router's topology does not name."""

    scheduler: str
    name: str
    role: Role
    link_cost_s: float
    cache: CacheInfo
    max_sequences: int
    lends: bool = False  # and borrows
    offloader: str | None = None
    is_leaving: bool = False


class EngineRefused(Message, frozen=True):
    """So that the engine's own node logs it too."""

    reason: str


class ListBlocks(Message, frozen=True):
    """Asks a scheduler or an offloader for all that it holds, and from then on for each change."""


class BlockChange(Record, frozen=True):
    place: str  # "device", or a tier's name
    is_stored: bool  # or removed
    keys: bytes  # the first bytes of each, as kv.feed.hints joins them


class BlockEvents(Message, frozen=True):
    holder: str  # the actor
    number: int  # 0 replaces all that was known
    changes: list[BlockChange]


class Isolate(Message, frozen=True):
    """Only this sequence may run, which may be yet to come. With none, all may again."""

    sequence_id: int | None


class Isolated(Message, frozen=True):
    """No step of another sequence is in flight."""

    scheduler: str
    sequence_id: int


class AskEngines(Message, frozen=True):
    """From the gateway. The router first drains or resumes the engine named, if it has it."""

    number: int
    engine: str | None = None
    drain: bool = False


class EngineRow(Record, frozen=True):
    name: str
    role: Role
    state: Literal["serving", "draining", "drained", "refused", "down"]
    numerics: str
    sequences: int  # that the router has placed on it
    placed: int  # ever
    kv_usage: float
    leases: int
    known_blocks: dict[str, int]  # in the router's index, by place


class EngineRows(Message, frozen=True):
    number: int
    rows: list[EngineRow]
