"""Between a scheduler and an offloader. A chain is the keys of a sequence's blocks, from its first on."""

from typing import NamedTuple

from greenroom.transport.messages.base import Message
from greenroom.transport.messages.engine import StagingInfo
from greenroom.transport.messages.requests import Scope, Session


class OpenTiers(Message, frozen=True):
    scheduler: str
    staging: StagingInfo
    model_key: bytes
    epoch: int = 0  # grows with each opening. What a lower one still writes must not land


class Fetch(Message, frozen=True):
    """Asks for these consecutive blocks in these slots, as far as the first that no tier gives."""

    scheduler: str
    number: int
    keys: list[bytes]
    slots: list[int]
    recompute_s: float | None  # for a block, once it has been measured


class Fetched(Message, frozen=True):
    number: int
    count: int
    tiers: list[str] = []  # that gave each block


class Offer(Message, frozen=True):
    scheduler: str
    number: int
    chain: list[bytes]
    first: int  # the sequence has offered those before it already
    scope: Scope
    session: Session | None


class Wanted(Message, frozen=True):
    number: int
    first: int  # some tier lacks the chain from here on


class ChainLink(NamedTuple):
    key: bytes
    parent: bytes | None
    depth: int


class Store(Message, frozen=True):
    scheduler: str
    number: int
    links: list[ChainLink]
    slots: list[int]


class Stored(Message, frozen=True):
    """The slots are free again."""

    number: int


class FlushTiers(Message, frozen=True):
    """Answered with `Drained`, once all that was stored has been written."""

    scheduler: str


class TierChange(Message, frozen=True):
    tier: str
    stored: list[bytes]
    removed: list[bytes]


class TierReport(Message, frozen=True):
    """To the gateway, for its metrics."""

    model: str
    tier: str
    used_bytes: int | None
    counts: dict[str, float]  # since the last report
    offloader: str = ""
