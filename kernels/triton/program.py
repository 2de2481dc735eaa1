"""A recorded model, and the graphs that replay it.

A graph fixes every size, so a step's rows are padded up to a tier. A step in which every row needs
logits, as in decoding and verification, is one graph, and so is a head's pass that gives none. Any
other is replayed in pieces, with attention between them launched for the step's true sizes. So is
every step of a model that is spread over processes.
"""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from greenroom.kernels.triton.device import Device, Work
from greenroom.kernels.triton.inputs import Sizes, StepInputs

Extent = Literal["rows", "output_rows"]

_TIERS = (
    1,
    2,
    4,
    8,
    16,
    *range(24, 64, 8),
    *range(64, 128, 16),
    *range(128, 256, 32),
    *range(256, 1025, 128),
)
_LEAST_PREFILL_TIER = 16  # fewer rows take no less time
# Beyond the last tier, a step is so long that launching its kernels one by one leaves no gap.


@dataclass(frozen=True)
class Launch:
    run: Callable[[int, Sizes | None], object]  # for this many rows, and with no true sizes inside a graph
    extent: Extent
    is_ragged: bool = False  # its best grid depends on more than the count of rows
    exchange: Literal["begin", "end"] | None = None  # between the two, another process is at work


class Piece(NamedTuple):
    launches: list[Launch]
    extent: Extent
    is_ragged: bool
    graphs: dict[int, Callable[[], None]]  # by tier


def tiers(most: int, least: int = 1) -> list[int]:
    most = min(most, _TIERS[-1])
    return [tier for tier in _TIERS if least <= tier < most] + [most]


class Program:
    def __init__(self, device: Device, launches: list[Launch], max_rows: int, max_output_rows: int) -> None:
        self._device = device
        self._launches = launches
        self._max_rows, self._max_output_rows = max_rows, max_output_rows
        self._whole: dict[int, Callable[[], None]] = {}
        runs = itertools.groupby(launches, lambda launch: (launch.extent, launch.is_ragged))
        self._pieces = [Piece(list(run), extent, is_ragged, {}) for (extent, is_ragged), run in runs]
        self._kernels = [launch for launch in launches if not launch.exchange]
        self._whole_tiers = tiers(max_output_rows or max_rows)
        self._tiers = {"rows": tiers(max_rows, _LEAST_PREFILL_TIER), "output_rows": self._whole_tiers}

    @property
    def num_graphs(self) -> int:
        return len(self._whole) + sum(len(piece.graphs) for piece in self._pieces)

    def prepare(self, inputs: StepInputs, graphs: bool, decodes: bool) -> None:
        """Compiles every kernel that a step can need, so that none stalls. The inputs must be padding."""
        device = self._device
        for rows in sorted({*self._tiers["rows"], *self._whole_tiers, self._max_rows}):
            sizes = inputs.for_warm_up(rows, min(rows, self._max_output_rows))
            device.warm_up([partial(each.run, getattr(sizes, each.extent), sizes) for each in self._kernels])
        if not graphs:
            return
        for tier in self._whole_tiers if decodes and self._kernels == self._launches else ():
            self._whole[tier] = device.capture(_bound(self._launches, tier))
        for piece in self._pieces if self._max_output_rows else ():
            for tier in () if piece.is_ragged else self._tiers[piece.extent]:
                piece.graphs[tier] = device.capture(_bound(piece.launches, tier))

    def submit(self, sizes: Sizes) -> None:
        for _ in self.submit_in_turns(sizes):
            pass

    def submit_in_turns(self, sizes: Sizes) -> Iterator[None]:
        """It pauses within each exchange."""
        if sizes.is_whole and (graph := self._whole.get(_tier(self._whole_tiers, sizes.rows))):
            graph()
            return
        for piece in self._pieces:
            if rows := getattr(sizes, piece.extent):
                if graph := piece.graphs.get(_tier(self._tiers[piece.extent], rows)):
                    graph()
                else:
                    for launch in piece.launches:
                        self._device.submit(partial(launch.run, rows, sizes))
                        if launch.exchange == "begin":
                            yield
                if piece.is_ragged:
                    self._device.mark_progress()


def _tier(own: list[int], rows: int) -> int:
    index = bisect_left(own, rows)
    return own[index] if index < len(own) else rows


def _bound(launches: list[Launch], rows: int) -> list[Work]:
    return [partial(launch.run, rows, None) for launch in launches]
