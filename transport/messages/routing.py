"""What a router knows of its engines, and what operators see of that."""

from typing import Literal

from greenroom.spec.topology import Role
from greenroom.transport.messages.base import Message, Record
from greenroom.transport.messages.engine import CacheInfo

EngineState = Literal["serving", "draining", "drained", "refused", "down", "standby"]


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
    generation: int = 0  # of its weights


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
    gateway: str = ""  # the one that asks, unless it is the first


class EngineRow(Record, frozen=True):
    name: str
    role: Role
    state: EngineState
    numerics: str
    sequences: int  # that the router has placed on it
    placed: int  # ever
    kv_usage: float
    leases: int
    known_blocks: dict[str, int]  # in the router's index, by place


class PoolRow(Record, frozen=True):
    """What the planner has made of the engines of one role."""

    role: Role
    serving: int
    starting: int
    draining: int
    wanted: int
    min: int
    max: int
    demand: float  # the engines that the forecast load would keep wholly busy
    ttft_s: float | None  # the 90th percentiles of the last interval
    itl_s: float | None
    added: int
    removed: int
    last_change: str


class EngineRows(Message, frozen=True):
    number: int
    rows: list[EngineRow]
    pools: list[PoolRow] = []


class AskLoad(Message, frozen=True):
    """From the planner. The router answers with a `LoadReport`, and starts to measure afresh."""


class PoolLoad(Record, frozen=True):
    """What the engines of one role did in an interval. Means are over time, and summed over the engines."""

    busy: float = 0.0  # the mean number that were in a step
    steps_per_s: float = 0.0
    quickest_step_s: float | None = None  # of those that gave a stream its next token
    sequences: float = 0.0  # the mean number, running or waiting
    room: float = 0.0  # the engines whose slots or KV blocks those would fill
    backlog_s: float = 0.0  # of prompts not yet computed, at the interval's end
    ttft_s: float | None = None  # 90th percentiles. A first token counts where its prompt was computed
    itl_s: float | None = None
    first_tokens: list[tuple[float, float]] = []  # a sample: the wait behind other prompts, and the rest


class LoadReport(Message, frozen=True):
    pools: dict[Role, PoolLoad]
    engines: dict[str, tuple[Role, EngineState]]  # by name


class Steer(Message, frozen=True):
    """From the planner: all the engines that are to be given nothing, and what operators are to see."""

    retired: list[str]
    pools: list[PoolRow]


class AskGateway(Message, frozen=True):
    """A call of a function that another gateway offers. gateway/peers.py has both ends."""

    sender: str
    number: int
    function: str
    arguments: bytes  # as JSON


class GatewayAnswer(Message, frozen=True):
    number: int
    result: bytes  # as JSON
    error: tuple[str, str | None, int] | None = None  # a message, the field at fault, and a status
