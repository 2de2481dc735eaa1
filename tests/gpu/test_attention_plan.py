"""Whatever the spans, a plan's tasks cover each row's keys exactly once."""

import random
from collections import defaultdict

import numpy as np
import pytest

from greenroom.kernels.triton.attention_plan import NO_WINDOW, SEGMENT, WHOLE, Spans, Splitter


@pytest.mark.parametrize("seed", range(100))
def test_tasks_cover_every_row_once_and_parts_merge_in_order(seed):
    rng = random.Random(seed)
    counts = np.array([rng.choice([1, 1, 1, 5, 33, 200]) for _ in range(rng.randint(0, 8))], np.int64)
    starts = np.array([rng.choice([0, 255, 256, rng.randrange(9000)]) for _ in counts], np.int64)
    spans = Spans(np.cumsum(counts) - counts, starts, counts, 1000 + np.arange(len(counts)))
    window, exact = rng.choice([NO_WINDOW, 1, 300, 4096]), rng.random() < 0.5
    first_part, room = rng.choice([0, 7]), rng.choice([7, 40, 4096])
    plan = Splitter(rng.choice([1, 4, 32]), window, rng.choice([1, 8, 132]), exact).cut(
        spans, first_part, room
    )

    pieces, parts = defaultdict(list), []
    for first_row, rows, position, table, begin, end, part in plan.tasks.tolist():
        assert begin < end and (part == WHOLE or not exact or begin // SEGMENT == (end - 1) // SEGMENT)
        for row in range(rows):
            pieces[first_row + row, position + row, table].append(
                (begin, end, part if part == WHOLE else part + row)
            )
        parts += [] if part == WHOLE else range(part, part + rows)
    assert sorted(parts) == list(range(first_part, plan.end_of_parts)) and plan.end_of_parts <= room
    assert sorted(pieces) == [
        (first + i, start + i, table)
        for first, start, count, table in zip(*spans, strict=True)
        for i in range(count)
    ]
    merges = {
        row: range(first, first + step * count, step) for row, first, step, count in plan.merges.tolist()
    }
    for (row, position, _), own in pieces.items():
        begins, ends, own_parts = zip(*sorted(own), strict=True)
        assert begins[0] <= max(0, position + 1 - window) and ends[-1] > position
        assert begins[1:] == ends[:-1] and all(edge % SEGMENT == 0 for edge in begins[1:])
        assert list(own_parts) == list(merges.pop(row, [WHOLE]))
    assert not merges


def test_a_lone_long_context_is_spread_over_the_device_and_a_full_batch_is_not():
    splitter = Splitter(4, NO_WINDOW, 132, exact=False)
    for batch, tasks in ((1, 32), (132, 132)):
        rows = np.arange(batch)
        assert len(splitter.cut(Spans(rows, rows * 0 + 8191, rows * 0 + 1, rows), 0, 4096).tasks) == tasks
