"""What the kernels know of a step. It all goes to the device in one copy, and nothing is kept there.

A graph holds addresses, so the columns for each row have fixed places. Block tables and attention's
tasks follow, packed, and are found through listings. Sending whole tables costs 4 bytes for a block
of which the step reads hundreds of kilobytes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from greenroom.kernels.backend import STEPS_IN_FLIGHT, Capacity, Span
from greenroom.kernels.triton.attention import Attention, Counts
from greenroom.kernels.triton.attention_plan import Spans, ragged
from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.staging import Stage
from greenroom.kernels.weights import Array
from greenroom.spec.cache_shape import Store, Stripe
from greenroom.spec.sizes import ceil_div, round_up

_ALIGNMENT = 4  # words. Triton compiles a kernel again for a pointer that is aligned differently


@dataclass(frozen=True)
class Sizes:
    """A step's true sizes, for the launches that are in no graph."""

    rows: int
    output_rows: int
    longest_span: int
    is_whole: bool = False  # every launch has the same rows, so one graph can hold them all
    tasks: dict[Attention, Counts] = field(default_factory=dict)


def for_each_row(spans: list[Span], values: list[int]) -> Array:
    """Each span's value, in all of its rows."""
    return np.repeat(values, [count for _, _, count, _ in spans])


def span_starts(spans: list[Span]) -> Array:
    return for_each_row(spans, [start for _, start, _, _ in spans])


class Column:
    """Words at a fixed place. Launches may read `on_device` once the inputs are laid out."""

    on_device: torch.Tensor

    def __init__(self, start: int, size: int, padding: int) -> None:
        self.place = slice(start, start + size)
        self.padding = padding


class StepInputs:
    def __init__(self, device: Device, capacity: Capacity) -> None:
        self._device = device
        self._capacity = capacity
        self._columns: list[Column] = []
        self._slots: dict[int, Column] = {}  # by cache group
        self._stripe: Store | None = None  # all of a rank's are alike, and in group 0
        self._listings: dict[tuple[Attention, int], Column] = {}  # for each cache group that it reads
        self._table_starts: dict[int, Column] = {}
        self._by_row: dict[Callable[[list[Span]], Array], Column] = {}
        self._num_sent = 0
        self.most_spans = capacity.num_slots
        self.num_rows, self.num_output_rows = self._column(1), self._column(1)
        self.tokens, self.positions = self._column(capacity.max_rows), self._column(capacity.max_rows)
        self.output_rows = self._column(capacity.max_output_rows)
        self._segments: Column | None = None

    def segments(self) -> Column:
        self._segments = self._segments or self._column(self._capacity.max_rows)
        return self._segments

    def slots(self, group: int) -> Column:
        """Where in the cache each row goes: block * block_size + token."""
        if group not in self._slots:
            self._slots[group] = self._column(self._capacity.max_rows, padding=-1)
        return self._slots[group]

    def places(self, store: Store, group: int) -> tuple[Column, Column]:
        """`slots` and `positions`. Kernels take a stripe for a whole store of shorter sequences."""
        slots = self.slots(group)
        if not isinstance(store, Stripe):
            return slots, self.positions
        if self._stripe is None:
            rows = self._capacity.max_rows
            self._stripe, self._in_stripe = store, (self._column(rows, padding=-1), self._column(rows))
        return self._in_stripe

    def table_starts(self, group: int) -> Column:
        """Where in `words` the block table of each row's sequence begins."""
        if group not in self._table_starts:
            self.slots(group)
            self._table_starts[group] = self._column(self._capacity.max_rows, padding=-1)
        return self._table_starts[group]

    def by_row(self, describe: Callable[[list[Span]], Array], padding: int = 0) -> Column:
        """A column that `describe` fills for each step, with one number for each row, or for each span."""
        if describe not in self._by_row:
            self._by_row[describe] = self._column(self._capacity.max_rows, padding)
        return self._by_row[describe]

    def listing(self, attention: Attention, group: int) -> Column:
        if (attention, group) not in self._listings:
            self._listings[attention, group] = self._column(Attention.LISTING_WORDS)
        return self._listings[attention, group]

    def lay_out(self, has_output_rows: bool) -> None:
        """Call this once the model is recorded. The device then holds a step that is all padding."""
        capacity = self._capacity
        self.most_output_rows = capacity.max_output_rows if has_output_rows else 0
        self._blank = np.zeros(self._columns[-1].place.stop, np.int32)
        size = len(self._blank) + sum(each.most_words(capacity.max_rows) for each, _ in self._listings)
        if self._slots:
            blocks = (
                ceil_div(capacity.max_length, capacity.block_size)
                if capacity.max_length
                else capacity.num_blocks
            )
            size += len(self._slots) * self.most_spans * blocks
        self._stage = Stage(self._device, size, STEPS_IN_FLIGHT)
        self.words = self._stage.words
        for column in self._columns:
            column.on_device = self.words[column.place]
            self._blank[column.place] = column.padding
        self.words[: len(self._blank)].copy_(torch.from_numpy(self._blank))

    def for_warm_up(self, rows: int, output_rows: int) -> Sizes:
        """Sizes with which every kernel is launched. Over padding, none finds a task."""
        return Sizes(rows, output_rows, 1, tasks={each: Counts(1, 1, 1) for each, _ in self._listings})

    def stage(self, spans: list[Span], num_blocks: int) -> Sizes:
        if self._num_sent % STEPS_IN_FLIGHT == 0:
            self._stage.recycle()
        starts, counts, outputs = np.array([span[1:] for span in spans], np.int64).T
        first_rows = np.cumsum(counts) - counts
        owners, indices = ragged(counts)
        positions = starts[owners] + indices
        output_owners, output_indices = ragged(outputs)
        rows, output_rows = len(owners), len(output_owners)
        if rows > self._capacity.max_rows or output_rows > self.most_output_rows:
            raise ValueError("the step is larger than the executor's capacity")
        is_whole = rows == output_rows or not self.most_output_rows
        tables = {group: self._tables(spans, group, num_blocks) for group in self._slots}

        fixed = self._stage.take(len(self._blank))
        fixed[:] = self._blank

        def fill(column: Column, values: Array | list[int]) -> None:
            fixed[column.place][: len(values)] = values

        fill(self.num_rows, [rows])
        fill(self.num_output_rows, [output_rows])
        tokens = b"".join([state.tokens[start : start + count] for state, start, count, _ in spans])
        fill(self.tokens, np.frombuffer(tokens, np.int32))
        fill(self.positions, positions)
        fill(self.output_rows, (first_rows + counts - outputs)[output_owners] + output_indices)
        if self._segments:
            seconds = [
                count if state.second_segment is None else state.second_segment
                for state, _, count, _ in spans
            ]
            fill(self._segments, positions >= np.array(seconds)[owners])

        block_size, places = self._capacity.block_size, {}
        for group, (blocks, table_starts) in tables.items():
            own_blocks = blocks[table_starts[owners] + positions // block_size]
            fill(self._slots[group], own_blocks * block_size + positions % block_size)
            places[group] = self._stage.put(blocks) + table_starts
        if stripe := self._stripe:
            slots = fixed[self._slots[0].place][:rows]
            is_own = (positions + 1 + stripe.shift) % stripe.every == 0
            fill(self._in_stripe[0], np.where(is_own, slots // stripe.every, -1))
            fill(self._in_stripe[1], (positions + 1 + stripe.shift) // stripe.every - 1)
        for group, column in self._table_starts.items():
            fill(column, places[group][owners])
        for describe, column in self._by_row.items():
            fill(column, describe(spans))
        tasks = {}
        for (attention, group), listing in self._listings.items():
            own = counts
            if attention.sparing.prompts_only:
                own = np.clip([span[0].sampler.prompt_length for span in spans] - starts, 0, counts)
            lists = attention.plan(Spans(first_rows, starts, own, places[group]), is_whole)
            fill(listing, [word for each in lists for word in (self._stage.put(each), len(each), 0, 0)])
            tasks[attention] = Counts(*map(len, lists))
        return Sizes(rows, output_rows, int(counts.max()), is_whole, tasks)

    def send(self) -> None:
        self._num_sent += 1
        self._stage.send()

    def _tables(self, spans: list[Span], group: int, num_blocks: int) -> tuple[Array, Array]:
        """The spans' block tables end to end, and where each starts. No kernel checks them again."""
        needed = [ceil_div(start + count, self._capacity.block_size) for _, start, count, _ in spans]
        tables = [span[0].block_tables[group][:length] for span, length in zip(spans, needed, strict=True)]
        blocks = np.frombuffer(b"".join(tables), np.int32)
        if len(blocks) != sum(needed) or blocks.view(np.uint32).max() >= num_blocks:
            raise IndexError("a block table is too short, or points outside the cache")
        return blocks, np.cumsum(needed) - needed

    def _column(self, size: int, padding: int = 0) -> Column:
        start = self._columns[-1].place.stop if self._columns else 0
        self._columns.append(Column(start, round_up(size, _ALIGNMENT), padding))
        return self._columns[-1]
