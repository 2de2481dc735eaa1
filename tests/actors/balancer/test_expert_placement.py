import random
from collections import Counter

import pytest

from greenroom.actors.balancer.placement import TOLERANCE, place


def busiest(loads, owners):
    return max(
        sum(load for load, owner in zip(loads, owners, strict=True) if owner == each) for each in owners
    )


@pytest.mark.parametrize("seed", range(200))
def test_any_placement_is_even_stable_and_no_worse(seed):
    rng = random.Random(seed)
    workers, count = list("abcde"[: rng.randint(1, 5)]), rng.choice([3, 8, 32])
    loads = [rng.paretovariate(1.5) for _ in range(count)]
    owners = place([1.0] * count, rng.choices([None, *"abcdef"], k=count), workers)
    balanced = place(loads, owners, workers)
    for each in (owners, balanced):
        counts = [Counter(each)[worker] for worker in workers]
        assert sum(counts) == count and max(counts) - min(counts) <= 1
    assert busiest(loads, balanced) <= busiest(loads, owners)
    assert place(loads, balanced, workers) == balanced


def test_a_new_worker_takes_its_share_and_nothing_else_moves():
    before = place([1.0] * 32, [None] * 32, ["a", "b", "c"])
    after = place([1.0] * 32, before, ["a", "b", "c", "d"])
    assert [new for old, new in zip(before, after, strict=True) if old != new] == ["d"] * 8


def test_a_skewed_load_is_spread():
    loads = [10.0] * 16 + [1.0] * 16
    assert busiest(loads, place(loads, ["a"] * 16 + ["b"] * 16, ["a", "b"])) <= (1 + TOLERANCE) * 88
