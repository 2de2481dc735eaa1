"""Cuts a step's attention into tasks, on the host.

A tile is a few consecutive rows of one sequence. Their queries that share a KV head are computed
together, so that each key is read once for them all. Where tiles are too few or too uneven to fill
the device, a tile's keys are split at multiples of SEGMENT, and each split is a task that leaves a
part to be merged.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from greenroom.kernels.weights import Array
from greenroom.spec.sizes import ceil_div, round_up

SEGMENT = 256
WHOLE = -1  # in place of a part: the task writes its rows' output itself
NO_WINDOW = 1 << 30


class Spans(NamedTuple):
    """A step's spans, as columns."""

    first_rows: Array
    starts: Array
    counts: Array
    tables: Array  # where each one's block table lies in the step's words

    def select(self, chosen: Array) -> "Spans":
        return Spans(*(column[chosen] for column in self))


class Tasks(NamedTuple):
    tasks: Array  # rows of (first row, rows, first position, table, first key, end of keys, first part)
    merges: Array  # rows of (row, first part, distance between its parts, parts)
    end_of_parts: int


TASK_WORDS, MERGE_WORDS = 7, 4


def ragged(counts: Array) -> tuple[Array, Array]:
    """For counts of (2, 3): the owners (0, 0, 1, 1, 1) and the indices (0, 1, 0, 1, 2)."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


@dataclass(frozen=True)
class Splitter:
    rows_per_tile: int
    window: int
    wanted_tasks: int
    # A split is then one segment, so that the parts are those that a whole task would merge itself.
    exact: bool
    sees_ahead: bool = False
    is_anchored: bool = False
    stripe: tuple[int, int] = (1, 0)  # the store's `every` and `shift`. Keys are counted in its entries

    def cut(self, spans: Spans, first_part: int, room: int) -> Tasks:
        """Parts are numbered from `first_part` to below `room`. A tile that finds none left stays whole."""
        span, index = ragged(-(-spans.counts // self.rows_per_tile))
        done = index * self.rows_per_tile
        first_rows, positions = spans.first_rows[span] + done, spans.starts[span] + done
        rows = np.minimum(self.rows_per_tile, spans.counts[span] - done)
        begins = np.maximum(0, (spans.starts[span] if self.is_anchored else positions) + 1 - self.window)
        ends = (spans.starts + spans.counts)[span] if self.sees_ahead else positions + rows
        ends = (ends + self.stripe[1]) // self.stripe[0]

        fair_share = round_up(max(1, ceil_div(int((ends - begins).sum()), self.wanted_tasks)), SEGMENT)
        length = SEGMENT if self.exact else fair_share
        splits = (ends - 1) // length - begins // length + 1
        is_split = ends - begins > fair_share
        part_ends = first_part + np.cumsum(splits * rows * is_split)
        is_split &= part_ends <= room
        parts = part_ends - splits * rows

        tile, split = ragged(np.where(is_split, splits, 1))
        cut = is_split[tile]
        edges = (begins[tile] // length + split) * length
        task_begins = np.maximum(begins[tile], edges)
        task_ends = np.where(cut, np.minimum(ends[tile], edges + length), ends[tile])
        task_parts = np.where(cut, parts[tile] + split * rows[tile], WHOLE)
        places = (first_rows[tile], rows[tile], positions[tile], spans.tables[span][tile])
        tasks = np.stack([*places, task_begins, task_ends, task_parts], axis=1)
        longest_first = np.argsort(task_begins - task_ends, kind="stable")

        tile, row = ragged(rows * is_split)
        merges = np.stack([first_rows[tile] + row, parts[tile] + row, rows[tile], splits[tile]], axis=1)
        return Tasks(tasks[longest_first], merges, int(part_ends[is_split].max(initial=first_part)))
