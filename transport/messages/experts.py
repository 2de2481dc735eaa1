"""Between expert workers, the workers and ranks that call them, and the balancer that places experts.

An expert worker says what it holds before it answers anything that depends on that. So a caller that is
turned away already knows better.
"""

from typing import Literal

from greenroom.transport.messages.base import Message, Record

Held = dict[int, list[int]]  # by layer: experts


class Holding(Message, frozen=True):
    """The first to each peer has every layer of experts. Later ones have those that changed."""

    worker: str
    numerics: str
    weights_key: bytes  # empty where it reads the same files as all its callers
    held: Held
    is_leaving: bool = False  # its node is stopping


class Hold(Message, frozen=True):
    """From the balancer: all that the expert worker is to have."""

    wanted: Held


class ExpertCall(Message, frozen=True):
    caller: str
    number: int
    layer: int
    gating: tuple[float, float, float, float]
    rows: bytes  # float32 [row][column]
    chosen: bytes  # int32 [row][choice]: an expert, or -1


class ExpertResults(Message, frozen=True):
    number: int
    rows: bytes | None  # float32, by expert and then by row. None if an expert has moved away


class ExpertLoads(Message, frozen=True):
    """To the balancer: each expert's work since the last report, by layer."""

    loads: dict[int, list[float]]


class AskExperts(Message, frozen=True):
    """From the gateway. With a size, the balancer first sets out to have that many expert workers."""

    gateway: str
    number: int
    size: int | None = None


class ExpertRow(Record, frozen=True):
    name: str
    state: Literal["serving", "moving", "leaving", "standby", "down", "refused"]
    experts: int  # that it holds, over all layers
    load: float  # its share of the recent work


class ExpertRows(Message, frozen=True):
    number: int
    rows: list[ExpertRow]
    problem: str | None = None
