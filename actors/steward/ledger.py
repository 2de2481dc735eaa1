"""What has been ordered of a model. It is a file in the run folder, so it outlives every actor.

Writing it is what commits a change: a new steward brings all else into line with it.
"""

from pathlib import Path
from typing import Literal

import msgspec

from greenroom.spec.errors import RequestError
from greenroom.spec.options import NamedAdapter
from greenroom.transport.messages import FIRST_VERSION, CacheInfo

_FILE = "ledger.msgpack"


class Fallback(msgspec.Struct, frozen=True):
    """The ledger's fields of these names, as they were when the engines last ran."""

    folder: str
    generation: int
    weight_version: str
    weights_key: bytes


class Ledger(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    revision: int = 0
    folder: str  # of the weights
    generation: int = 0
    weight_version: str = FIRST_VERSION
    num_updates: int = 0
    weights_key: bytes = b""  # once an engine has served this generation
    cache: CacheInfo | None = None  # so that requests are taken in while no engine runs
    pause: Literal["wait", "keep"] | None = None
    asleep: tuple[str, ...] = ()  # the tags that are yet to be woken
    adapters: dict[str, NamedAdapter] = {}
    fallback: Fallback | None = None  # while the weights came in sleep, and no engine has started on them

    @property
    def folders(self) -> set[str]:
        """All that it needs."""
        return {each.folder for each in (self, self.fallback, *self.adapters.values()) if each}


def read_ledger(home: Path) -> Ledger | None:
    try:
        return msgspec.msgpack.decode((home / _FILE).read_bytes(), type=Ledger)
    except FileNotFoundError:
        return None


def write_ledger(home: Path, ledger: Ledger) -> None:
    try:
        home.mkdir(exist_ok=True)
        (draft := home / f"{_FILE}.new").write_bytes(msgspec.msgpack.encode(ledger))
        draft.replace(home / _FILE)
    except OSError as error:
        raise RequestError(f"Cannot write in {home}: {error.strerror}.", status=507) from None
