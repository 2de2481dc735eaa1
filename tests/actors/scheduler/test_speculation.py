import itertools
import math
import random

import pytest

from greenroom.actors.scheduler.sequence import Sequence
from greenroom.actors.scheduler.speculation import Speculation
from greenroom.actors.scheduler.step_cost import StepCost
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Draft, Scope


def train(cost, seconds, streams, steps=1500):
    rng = random.Random(0)
    for step in range(steps):
        rows, drift = streams + rng.choice([0, 0, 1, 3, 7, 15, 31]), 1 + step / 500
        cost.observe(streams, rows, seconds(rows) * drift * rng.uniform(0.95, 1.05))


def test_the_knee_between_memory_and_arithmetic_is_learned_through_noise_and_drift():
    cost = StepCost()
    train(cost, lambda rows: max(rows, 8), streams=1)
    assert max(map(cost.exponent, (1, 2, 4))) < 0.1 and min(map(cost.exponent, (8, 16))) > 0.9


def test_when_rows_cost_their_full_price_no_guess_is_verified_and_the_drafter_rests():
    speculation = Speculation()
    train(speculation.cost, float, streams=16)
    assert speculation.choose(16, [Draft(1, [5, 6], [0.8, 0.7])]) == {}
    streams = [Sequence(id, [1, 2], 1, SamplingParams(), 9, (0, id), Scope(), b"", 0) for id in range(16)]
    assert [speculation.ask(streams, range(16)) for _ in range(15)] == [None] * 15
    assert [context.token_ids for context in speculation.ask(streams, range(16)).streams] == [[1, 2]] * 16


@pytest.mark.parametrize("seed", range(30))
def test_the_choice_is_the_best_of_all_choices(seed):
    rng, speculation = random.Random(seed), Speculation()
    knee = rng.choice([2, 4, 8])
    train(speculation.cost, lambda rows: math.hypot(rows, knee), streams=3, steps=200)
    drafts = [
        Draft(id, [1, 2, 3, 4], sorted((rng.random() for _ in range(4)), reverse=True)) for id in range(3)
    ]

    def rate(lengths):
        tokens = 3 + sum(sum(draft.confidences[:n]) for draft, n in zip(drafts, lengths, strict=True))
        return tokens / math.prod(speculation.cost.growth(rows) for rows in range(3, 3 + sum(lengths)))

    chosen = speculation.choose(3, drafts)
    best = max(map(rate, itertools.product(range(5), repeat=3)))
    assert rate([len(chosen.get(id, [])) for id in range(3)]) == pytest.approx(best)


def test_the_drafter_gets_only_the_end_of_long_prompts():
    prompt = list(range(50_000))
    streams = [
        Sequence(id, prompt, 49_999, SamplingParams(), 9, (0, id), Scope(), b"", 0) for id in range(128)
    ]
    for context in Speculation().ask(streams, range(128)).streams:
        assert (context.token_ids, context.num_generated) == (prompt[-512:], 1)
