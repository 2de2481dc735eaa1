"""Pausing, sleeping, weight updates and adapters. A model's steward takes the orders, and directs the rest.

    gateway --AskSteward--> steward --Directive--> router --HoldAdapters--> scheduler --> worker --> ranks
                            steward --Relaunch--> supervisor
                            steward --JoinTrainer, ReceiveTensors--> receiver

A generation is one set of weights, and an engine runs one for life. The command line's is 0.
"""

from typing import Literal

from greenroom.transport.messages.base import Message, Record
from greenroom.transport.messages.engine import CacheInfo

FIRST_VERSION = "default"  # as in vLLM and SGLang
SLEEP_TAGS = ("weights", "kv_cache")  # vLLM wakes these apart. Here the engines start with the last

PauseMode = Literal["abort", "wait", "keep"]
Activity = Literal["serving", "paused", "asleep", "loading"]
# Which sequences run: all, only those that have begun, or none.
Flow = Literal["open", "wait", "keep"]


class Edition(Record, frozen=True):
    """What a model serves, as its gateways know it."""

    weight_version: str = FIRST_VERSION
    generation: int = 0  # engines of any other are given nothing. Unlike a name, it is never reused
    adapters: dict[str, str] = {}  # the id of each one's content, by its name
    activity: Activity = "serving"
    revision: int = 0  # grows with each change that was ordered


# A gateway's orders


class Pause(Record, frozen=True, tag=True):
    mode: PauseMode
    clears_cache: bool


class Resume(Record, frozen=True, tag=True):
    pass


class Sleep(Record, frozen=True, tag=True):
    level: int
    mode: PauseMode


class WakeUp(Record, frozen=True, tag=True):
    tags: list[str]


class ResetCache(Record, frozen=True, tag=True):
    of_running: bool  # their blocks too, which they then compute again


class NameVersion(Record, frozen=True, tag=True):
    version: str


class UpdateFromFolder(Record, frozen=True, tag=True):
    path: str
    version: str | None


class Trainer(Record, frozen=True, tag=True):
    """Where a trainer keeps the store of the group that the server is to join."""

    address: str
    port: int
    rank: int
    world_size: int
    backend: Literal["gloo", "nccl"]
    timeout_s: float  # for joining, and for each tensor


class StartUpdate(Record, frozen=True, tag=True):
    pass


class Announced(Record, frozen=True):
    name: str
    dtype: str  # as torch names it
    shape: tuple[int, ...]


class Broadcast(Record, frozen=True, tag=True):
    tensors: list[Announced]  # in the order of their coming
    source: int  # the rank


class FinishUpdate(Record, frozen=True, tag=True):
    version: str | None


class LoadAdapter(Record, frozen=True, tag=True):
    name: str
    path: str
    may_replace: bool


class UnloadAdapter(Record, frozen=True, tag=True):
    name: str


Order = (
    Pause
    | Resume
    | Sleep
    | WakeUp
    | ResetCache
    | NameVersion
    | UpdateFromFolder
    | Trainer
    | StartUpdate
    | Broadcast
    | FinishUpdate
    | LoadAdapter
    | UnloadAdapter
)


class AskSteward(Message, frozen=True):
    gateway: str
    number: int
    order: Order | None = None


class StewardAnswer(Message, frozen=True):
    """Once the order has been carried out, or has failed."""

    number: int
    edition: Edition
    is_paused: bool
    is_sleeping: bool
    error: tuple[str, str | None, int] | None = None  # a message, the field at fault, and a status


# Between the steward and its router


class Directive(Message, frozen=True):
    """All that the router is to hold to. The two share a host, so neither outlives the other."""

    number: int
    edition: Edition
    flow: Flow
    adapter_folders: dict[str, str] = {}  # by id: what every engine is to hold
    retiring: list[str] = []  # of those, the ones that no new sequence may use
    cache: CacheInfo | None = None  # it stands in until an engine is up
    weights_key: bytes = b""  # the generation's, once an engine has served it


class Interrupt(Message, frozen=True):
    """Is done once, where a directive lasts."""

    aborts: bool = False
    reset: ResetCache | None = None


class AdaptersHeld(Message, frozen=True):
    """From a worker or rank to its scheduler, and for the whole engine from that to the router."""

    sender: str
    number: int
    ids: list[str]
    errors: dict[str, str] = {}  # by id


class FleetReport(Message, frozen=True):
    directive: int  # the number of the latest
    generations: dict[str, int]  # of the engines that are up, by scheduler
    cache: CacheInfo | None  # if any engine of the directive's generation serves
    is_quiet: bool  # no sequence is under way
    adapters_in_use: list[str]
    adapters: dict[str, AdaptersHeld]  # by scheduler, if it has answered the latest order


# To engines


class HoldAdapters(Message, frozen=True):
    """These and no others. No sequence that the router has placed uses any other."""

    number: int
    folders: dict[str, str]  # by id
    names: dict[str, str] = {}  # by id, for KV events. One that is on its way in or out has none


class ClearCache(Message, frozen=True):
    """Forgets the blocks that no sequence is using."""


# Between the steward and the supervisor


class Relaunch(Message, frozen=True):
    """What a model's engines are to run. Unless they do, all their hosts end at once, and start on that."""

    model: str
    generation: int
    folder: str
    is_asleep: bool  # then they do not start


class StartFailed(Message, frozen=True):
    """The supervisor goes on trying."""

    generation: int
    hosts: list[str]
    reason: str


# Between the steward and the receiver, which answers each with `Received`


class JoinTrainer(Message, frozen=True):
    trainer: Trainer


class ReceiveTensors(Message, frozen=True):
    """Writes each over its namesake in the folder's checkpoint, if it has one."""

    folder: str
    broadcast: Broadcast


class Received(Message, frozen=True):
    error: str | None = None
