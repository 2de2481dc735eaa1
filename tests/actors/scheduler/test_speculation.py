import itertools
import math
import random
from types import SimpleNamespace

import pytest

from greenroom.actors.scheduler.budget import better_drafts, choose
from greenroom.actors.scheduler.draft_sources import DrafterSource
from greenroom.actors.scheduler.speculation import DraftDeadline, Speculation
from greenroom.actors.scheduler.step_cost import StepCost
from greenroom.transport.messages import Draft, Drafts
from support.invented import Rig


def train(cost, seconds, streams, steps=1500):
    rng = random.Random(0)
    for step in range(steps):
        rows, drift = streams + rng.choice([0, 0, 1, 3, 7, 15, 31]), 1 + step / 500
        cost.observe(streams, rows, seconds(rows) * drift * rng.uniform(0.95, 1.05))


class Rounds:
    """Speculation over streams that are decoding, with a clock that the test moves."""

    def __init__(self, streams, prompt=(1, 2), has_model=False):
        self.rig = Rig(num_blocks=10_000, max_num_seqs=streams, max_num_batched_tokens=1024)
        for _ in range(streams):
            self.rig.submit(prompt, max_tokens=100)
        while not self.rig.scheduler.streams():
            self.rig.step()
        self.now, self.sent, self.posted = 0.0, [], []
        runtime = SimpleNamespace(
            send=lambda to, message: self.sent.append(message),
            post=lambda *posted: self.posted.append(posted),
        )
        self.speculation = Speculation(runtime, lambda: self.now)
        self.speculation.drafter = DrafterSource("drafter", has_model, is_on_this_host=True)

    def ask(self):
        self.speculation.ask(self.rig.scheduler)
        return self.sent.pop() if self.sent else None

    def close(self, message):
        assert self.speculation.hear(message)
        return self.speculation.close(self.rig.scheduler)


def test_the_knee_between_memory_and_arithmetic_is_learned_through_noise_and_drift():
    cost = StepCost()
    train(cost, lambda rows: max(rows, 8), streams=1)
    assert max(map(cost.exponent, (1, 2, 4))) < 0.1 and min(map(cost.exponent, (8, 16))) > 0.9
    assert [cost.seconds(rows) / 4 for rows in (1, 8, 32)] == pytest.approx([8, 8, 32], rel=0.2)


def test_when_rows_cost_their_full_price_no_guess_is_verified_and_the_drafter_rests():
    rounds = Rounds(16)
    train(rounds.speculation.cost, float, streams=16)
    assert rounds.close(Drafts(rounds.ask().round, [Draft(1, [5, 6], [0.8, 0.7])])) == {}
    assert [rounds.ask() for _ in range(15)] == [None] * 15
    assert len(rounds.ask().streams) == 16


def test_one_cheap_row_does_not_set_the_price_for_a_batch():
    rounds = Rounds(7)
    train(rounds.speculation.cost, lambda rows: max(rows, 8), streams=7)
    assert rounds.ask().prices.min_confidence == pytest.approx(14 / 8 - 1, abs=0.15)


def test_before_any_measurement_a_gpu_tries_guesses_in_a_batch_that_a_cpu_would_not():
    drafts = [Draft(id, [5], [0.6]) for id in range(32)]
    assert [len(choose(StepCost(is_on_gpu), 32, drafts).guesses) for is_on_gpu in (False, True)] == [0, 32]


@pytest.mark.parametrize("seed", range(30))
def test_the_choice_is_the_best_of_all_choices(seed):
    rng, cost = random.Random(seed), StepCost()
    knee, drafting = rng.choice([2, 4, 8]), rng.choice([0, 0.2, 1])
    train(cost, lambda rows: math.hypot(rows, knee), streams=3, steps=200)
    drafts = [
        Draft(id, [1, 2, 3, 4], sorted((rng.random() for _ in range(4)), reverse=True)) for id in range(3)
    ]

    def rate(lengths):
        tokens = 3 + sum(sum(draft.confidences[:n]) for draft, n in zip(drafts, lengths, strict=True))
        return tokens / (drafting + cost.seconds(3 + sum(lengths)) / cost.seconds(3))

    chosen, gain = choose(cost, 3, drafts, drafting)
    best = max(map(rate, itertools.product(range(5), repeat=3)))
    assert [rate([len(chosen.get(id, [])) for id in range(3)]), 3 * gain] == pytest.approx([best] * 2, 0.01)


def test_each_sequence_gets_the_draft_that_is_worth_more_at_the_price_of_a_row():
    sure, long = Draft(1, [5], [0.9], "suffix"), Draft(1, [5, 6, 7], [0.5, 0.4, 0.4], "model")
    other = Draft(2, [8], [0.3], "model")
    assert better_drafts([sure, long, other], 0.1) == [long, other]
    assert better_drafts([sure, long, other], 0.3) == [sure, other]


def test_a_late_drafter_is_not_waited_for_nor_asked_again_until_it_answers():
    rounds = Rounds(1, has_model=True)
    rounds.speculation.cost.observe(1, 1, 0.1)
    request = rounds.ask()
    assert rounds.posted == [(DraftDeadline(request.round), pytest.approx(0.15, abs=0.01))]
    assert rounds.close(DraftDeadline(request.round)) == {}
    assert rounds.ask() is None and not rounds.speculation.is_waiting
    assert not rounds.speculation.hear(Drafts(request.round, [Draft(0, [5], [0.9])]))
    assert rounds.close(Drafts(rounds.ask().round, [Draft(0, [6], [0.9])])) == {0: [6]}


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("delay", [0.05, 0.25, 2.0])
def test_a_drafter_that_only_takes_time_costs_about_a_hundredth_of_it(streams, delay):
    rounds, steps = Rounds(streams, has_model=True), 6000
    rounds.speculation.cost.observe(streams, streams, 1.0)
    for _ in range(steps):
        if request := rounds.ask():
            rounds.now += min(delay, 1.5)
            rounds.close(DraftDeadline(request.round) if delay > 1.5 else Drafts(request.round, []))
            rounds.speculation.hear(Drafts(request.round, []))
    assert 0 < rounds.now < 0.015 * steps


def test_guesses_past_the_end_of_an_answer_count_for_nothing():
    rounds = Rounds(1)
    while len(rounds.rig.tokens[0]) < 98:
        rounds.rig.step()
    long, sure = Draft(0, [5] * 9, [0.5] * 9, "suffix"), Draft(0, [6], [0.7], "model")
    assert rounds.close(Drafts(rounds.ask().round, [long, sure])) == {0: [6]}


@pytest.mark.parametrize(("drafting_s", "rests"), [(0.0, False), (1.0, True)])
def test_the_time_that_drafts_take_counts_against_them(drafting_s, rests):
    rounds = Rounds(2, has_model=True)
    rounds.speculation.cost.observe(2, 2, 1.0)
    request = rounds.ask()
    rounds.now += drafting_s
    assert rounds.close(Drafts(request.round, [Draft(0, [5], [0.9])])) == {0: [5]}
    assert (rounds.ask() is None) == rests


def test_suffix_decoding_gets_the_end_of_long_prompts_and_a_model_gets_all_in_turns():
    prompt = list(range(561))
    rounds = Rounds(32, prompt)
    for context in rounds.ask().streams:
        answer = rounds.rig.tokens[context.sequence_id]
        assert (context.token_ids, context.num_generated) == ((prompt + answer)[-512:], len(answer))
    rounds, sent = Rounds(32, prompt, has_model=True), []
    while len(sent) < 32:
        if request := rounds.ask():
            new = [context.token_ids[:561] for context in request.streams if context.sampling]
            assert 0 < len(new) < 32
            sent += new
            rounds.close(Drafts(request.round, []))
    assert sent == [prompt] * 32
