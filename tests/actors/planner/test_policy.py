"""The policy against engines that are stepped one token at a time, and against arbitrary observations."""

import itertools
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.actors.planner.policy import Goal, Memory, Observation, decide
from greenroom.transport.messages import PoolLoad

INTERVAL_S, MOST = 10.0, 64
GOAL = Goal("decode", 2.0, 0.05, 1, INTERVAL_S, 60.0, 0.85)
STEP_S, ROW_S, ANSWER = 0.02, 0.002, 100


def ninetieth(samples):
    return sorted(samples)[int(0.9 * len(samples))] if samples else None


class Decoders:
    """Each arrival goes to the emptiest engine. A step gives each of an engine's streams a token."""

    def __init__(self):
        self.engines, self.rng = [], random.Random(1)

    def run(self, size, rate):
        self.engines = self.engines[:size] + [[] for _ in range(size - len(self.engines))]
        clocks, steps, arrival = [0.0] * size, [], self.rng.expovariate(rate)
        while (now := min(clocks)) < INTERVAL_S:
            while arrival <= now:
                min(self.engines, key=len).append(self.rng.randint(1, 2 * ANSWER))
                arrival += self.rng.expovariate(rate)
            if streams := self.engines[index := clocks.index(now)]:
                steps.append((STEP_S + ROW_S * len(streams), len(streams)))
                streams[:] = [left - 1 for left in streams if left > 1]
                clocks[index] += steps[-1][0]
            else:
                clocks[index] = arrival
        times, sequences = [s for s, _ in steps], sum(s * rows for s, rows in steps) / INTERVAL_S
        busy, quickest = sum(times) / INTERVAL_S, min(times, default=None)
        return PoolLoad(
            busy, len(steps) / INTERVAL_S, quickest, sequences, sequences / 128, itl_s=ninetieth(times)
        )


class Prefillers:
    """Each computes one prompt at a time, in 0.1 to 0.7 s."""

    def __init__(self):
        self.free_at, self.rng = [], random.Random(2)

    def run(self, size, rate):
        self.free_at = self.free_at[:size] + [0.0] * (size - len(self.free_at))
        now, waits, work_s = 0.0, [], sum(self.free_at)
        while (now := now + self.rng.expovariate(rate)) < INTERVAL_S:
            index, seconds = self.free_at.index(min(self.free_at)), self.rng.uniform(0.1, 0.7)
            self.free_at[index] = max(now, self.free_at[index]) + seconds
            waits.append((self.free_at[index] - now - seconds, seconds))
            work_s += seconds
        self.free_at = [max(0.0, at - INTERVAL_S) for at in self.free_at]
        backlog_s = sum(self.free_at)
        return PoolLoad(
            (work_s - backlog_s) / INTERVAL_S,
            backlog_s=backlog_s,
            ttft_s=ninetieth(list(map(sum, waits))),
            first_tokens=waits,
        )


def follow(engines, goal, rates):
    """Each interval's size and load. An engine takes an interval to start."""
    memory, serving, size, history = Memory(), 1, 1, []
    for number, rate in enumerate(rates):
        load = engines.run(serving, rate)
        history.append((serving, load))
        seen = Observation(number * INTERVAL_S, load, size, 0, MOST, INTERVAL_S)
        decision, memory = decide(goal, memory, seen)
        serving, size = min(size, decision.size), decision.size
    return history


@pytest.mark.parametrize(
    ("engines", "role", "rate", "enough"),
    # A decoder gives 15 streams a token in 0.05 s, so 300 tokens a second. A prompt takes 0.4 s.
    [(Decoders, "decode", 15.0, 15 * ANSWER / 300), (Prefillers, "prefill", 20.0, 20 * 0.4)],
)
def test_a_pool_follows_a_step_up_and_down_without_swinging(engines, role, rate, enough):
    history = follow(engines(), replace(GOAL, role=role), [0.3] * 5 + [rate] * 50 + [0.3] * 40)
    sizes, steady = [size for size, _ in history], history[35:55]
    assert set(sizes[:5]) == {1} and sizes[-1] == 1 and max(sizes) <= 3 * enough
    assert all(enough <= size <= 2 * enough for size, _ in steady)
    assert sum((load.itl_s or 0) > 0.05 or (load.ttft_s or 0) > 2.0 for _, load in steady) <= 1
    assert sum(one != other for one, other in itertools.pairwise(sizes[35:55])) <= 3


def test_a_target_that_no_number_of_engines_could_meet_adds_none_for_one_stream():
    lone, memory = PoolLoad(1.0, 4.0, 0.2, 1.0, 0.01, itl_s=0.25), Memory()
    for number in range(20):
        decision, memory = decide(GOAL, memory, Observation(number * INTERVAL_S, lone, 1, 0, MOST, 1.0))
        assert decision.size == 1


@pytest.mark.parametrize(
    ("wait_s", "own_s", "grows"), [(3.0, 0.5, True), (0.5, 0.5, False), (0.0, 9.0, False)]
)
def test_late_first_tokens_add_engines_only_if_they_waited(wait_s, own_s, grows):
    load = PoolLoad(2.0, ttft_s=wait_s + own_s, first_tokens=[(wait_s, own_s)] * 50)
    decision, _ = decide(replace(GOAL, role="prefill"), Memory(), Observation(0.0, load, 4, 0, MOST, 1.0))
    assert (decision.size > 4) == grows


def test_a_rising_load_is_met_before_it_comes():
    def size_at(busy_by_interval):
        memory = Memory()
        for number, busy in enumerate(busy_by_interval):
            seen = Observation(number * INTERVAL_S, PoolLoad(busy), 10, 0, MOST, 30.0)
            decision, memory = decide(replace(GOAL, role="prefill"), memory, seen)
        return decision.size

    assert size_at([8] * 25) == 10 < size_at([2 + number / 4 for number in range(25)])


amounts = st.floats(0, 1e4)
latencies = st.none() | st.floats(1e-6, 1e3)
first_tokens = st.lists(st.tuples(amounts, st.floats(0, 4)), max_size=30)
loads = st.builds(
    PoolLoad, amounts, amounts, latencies, amounts, amounts, amounts, latencies, latencies, first_tokens
)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    st.lists(loads | st.just(PoolLoad()), max_size=30),
    st.integers(1, 8),
    st.sampled_from(["both", "prefill"]),
)
def test_sizes_keep_their_bounds_and_never_fall_soon_after_a_rise(history, least, role):
    goal, memory, size, rose_at = replace(GOAL, least=least, role=role), Memory(), least, 0
    for number, load in enumerate([*history, *[PoolLoad()] * 90]):
        seen = Observation(now := number * INTERVAL_S, load, size, 0, MOST, 5.0)
        assert decide(goal, memory, seen) == decide(goal, memory, seen)
        decision, memory = decide(goal, memory, seen)
        assert max(least, size * 3 // 4) <= decision.size <= min(MOST, 2 * size)
        assert bool(decision.reason) == (decision.size != size)
        assert decision.size >= size or now - rose_at >= goal.scale_down_after_s
        size, rose_at = decision.size, now if decision.size > size else rose_at
    assert size == least
