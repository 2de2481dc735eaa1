"""A draft model's drafter over an invented model, which fails on any stale or misplaced key."""

import math
import random
import threading
from array import array
from types import SimpleNamespace

import pytest

from greenroom.kernels.backend import SequenceState
from greenroom.kernels.noise import gumbel_noise, noise_key
from greenroom.spec.options import DraftOptions
from greenroom.spec.sampling import SamplingParams, TokenScores
from greenroom.transport.messages import Draft, DraftContext, Prices, Propose, Scope
from greenroom.workers.drafting.chain import Chain, Guess
from greenroom.workers.drafting.draft_cache import DraftCache
from greenroom.workers.drafting.drafting import Drafting
from greenroom.workers.drafting.model_drafter import BATCH, ModelDrafter
from greenroom.workers.drafting.odds import Odds, rivals
from support.invented import PLAIN, WINDOWS, InventedModel, cache_info, next_token

VOCAB_SIZE = 23
GENEROUS = Prices(0.1, token_s=1000.0, patience_s=1000.0)  # so that no real time matters


def continuation(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(tokens) - count :]


class UnsureModel(InventedModel):
    """The token after its own is its second choice."""

    passes = 0

    def run(self, spans):
        self.passes += 1
        tokens, _ = super().run(spans)
        odds = [math.log(0.7), math.log(0.25)]
        return tokens, [TokenScores(odds[0], 1, [each, (each + 1) % VOCAB_SIZE], odds) for each in tokens]


class Rig:
    def __init__(self, works_ahead=False, num_blocks=1000, tails=PLAIN):
        self.model, info = UnsureModel(BATCH, tails), cache_info(num_blocks, tails)
        self.cache = DraftCache(info, reuses_prefixes=True)
        options = DraftOptions(model=SimpleNamespace(config=SimpleNamespace(vocab_size=VOCAB_SIZE)))
        runner = SimpleNamespace(backend=self.model, executor=self.model)
        self.drafter = ModelDrafter(runner, self.cache, info, options, VOCAB_SIZE, works_ahead)
        self.tokens, self._sent, self._salts = {}, {}, {}

    def add(self, prompt, salt=0):
        id = len(self._salts)
        self.tokens[id], self._salts[id] = list(prompt), salt
        return id

    def propose(self, ids, most=6, hints=(), ended=()):
        streams, gone = ([self._context(id, most) for id in each] for each in (ids, ended))
        for id in ended:
            del self.tokens[id]
        self.reply = self.drafter.propose(Propose(0, GENEROUS, streams, gone), list(hints))
        return {draft.sequence_id: draft for draft in self.reply.drafts if draft.guesser == "model"}

    def _context(self, id, most):
        sent, self._sent[id] = self._sent.get(id), len(self.tokens[id])
        # The salt doubles as the seed, so that the model notices a block from another scope.
        params = SamplingParams(seed=self._salts[id], temperature=0) if sent is None else None
        return DraftContext(
            id, Scope(salt=str(self._salts[id])), 1, True, self.tokens[id][sent:], most, 99, params
        )


class Interruption:
    """An event that is set after some looks at it."""

    def __init__(self, looks):
        self._looks = looks

    def is_set(self):
        self._looks -= 1
        return self._looks < 0


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("works_ahead", [False, True])
def test_every_draft_is_what_the_draft_model_would_say_and_no_block_leaks(seed, works_ahead):
    rng, offered = random.Random(seed), 0
    rig = Rig(works_ahead, rng.choice([60, 1000]), rng.choice([PLAIN, WINDOWS]))
    stem, asked = rng.choices(range(VOCAB_SIZE), k=50), set()
    for _ in range(40):
        if not rig.tokens or (len(rig.tokens) < 5 and rng.random() < 0.2):
            rig.add([*stem[: rng.randrange(50)], rng.randrange(VOCAB_SIZE)], salt=rng.randrange(2))
        ended = [id for id in rig.tokens if id in asked and rng.random() < 0.05]
        ids = [id for id in rig.tokens if id not in ended and rng.random() < 0.9]
        asked.update(ids)
        hints = [
            Draft(id, [*continuation(rig.tokens[id], rng.randrange(4)), 1, 2, 3][:3], [0.6, 0.5, 0.4])
            for id in ids
            if rng.random() < 0.3
        ]
        drafts = rig.propose(ids, most := rng.randrange(9), hints, ended)
        for id, draft in drafts.items():
            assert draft.token_ids == continuation(rig.tokens[id], len(draft.token_ids))
            assert 0 < len(draft.confidences) == len(draft.token_ids) <= most
            assert draft.confidences == sorted(draft.confidences, reverse=True)
            offered += 1
        if works_ahead:
            rig.drafter.work_ahead(Interruption(rng.choice([0, 3, 10, 40])))
        for tokens in rig.tokens.values():
            while rng.random() < 0.65:
                tokens.append(next_token(tokens))
            tokens.append((next_token(tokens) + rng.choice([0, 1, 1, 2])) % VOCAB_SIZE)
    rig.drafter.forget_streams()
    assert offered > 5 and rig.cache.pool.num_used == 0


def test_right_guesses_and_known_prefixes_are_not_computed_again():
    rig, prompt = Rig(), list(range(20)) * 4 + [1]
    first = rig.add(prompt)
    draft = rig.propose([first], most=3)[first].token_ids
    assert rig.model.rows_computed == 81 + 2
    rig.tokens[first] += [*draft, 5]
    rig.propose([first], most=1)
    assert rig.model.rows_computed == 81 + 4
    for salt, rows in ((0, 1), (1, 81)):
        before = rig.model.rows_computed
        assert rig.propose([rig.add(prompt, salt)], most=1)
        assert rig.model.rows_computed - before == rows


def test_right_hints_save_the_draft_model_its_passes():
    rig, expected = Rig(), continuation([1, 2, 3], 4)
    id = rig.add([1, 2, 3])
    assert rig.propose([id], 4, [Draft(id, expected[:3], [0.5] * 3)])[id].token_ids == expected
    assert rig.model.passes == 1


@pytest.mark.parametrize("accepted", range(4))
@pytest.mark.parametrize("choice", ["second", "unlikely"])
def test_a_likely_outcome_has_its_draft_ready(accepted, choice):
    rig = Rig(works_ahead=True)
    tokens = rig.tokens[id := rig.add([1, 2, 3])]
    tokens += rig.propose([id], most=3)[id].token_ids[:accepted]
    rig.drafter.work_ahead(threading.Event())
    tokens.append((next_token(tokens) + (1 if choice == "second" else 2)) % VOCAB_SIZE)
    passes = rig.model.passes
    assert rig.propose([id], most=3)[id].token_ids == continuation(tokens, 3)
    assert (rig.reply.foreseen, rig.model.passes == passes) == (
        ((1, 1), True) if choice == "second" else ((0, 1), False)
    )


def test_drafting_ahead_neither_starves_a_new_sequence_nor_works_for_one_that_has_paused():
    rig = Rig(works_ahead=True)
    old, new = rig.add([1, 2, 3]), rig.add(list(range(20)) * 4)
    for _ in range(3):
        drafts = rig.propose([old, new])
        rig.drafter.work_ahead(Interruption(4))
        rig.tokens[old].append(5)
        rig.tokens[new].append(5)
    assert drafts.keys() == {old, new}
    rig.propose([])
    passes = rig.model.passes
    rig.drafter.work_ahead(threading.Event())
    assert rig.model.passes == passes


class TimedGuesser:
    """A pass takes a second, and its guesses have a fixed chance."""

    most_chains = 8

    def __init__(self, chance):
        self.now, self.chance = 0.0, chance

    def extend(self, chains):
        self.now += 1
        for chain in chains:
            chain.add(Guess(1, None, self.chance))


def new_chain():
    return Chain(SequenceState(array("i", [0]), [], None), 1, 24, 24, params=SamplingParams(temperature=0))


@pytest.mark.parametrize(
    ("token_s", "patience_s", "length"), [(0.5, 99, 0), (2.5, 99, 1), (10, 99, 5), (10, 3, 3), (999, 99, 9)]
)
def test_a_guesser_goes_on_while_a_pass_repays_its_time(token_s, patience_s, length):
    """Guess n is right with a chance of 0.73^n. It is worth that, less 0.05 for its row."""
    guesser = TimedGuesser(0.8)
    drafting, prices = Drafting(guesser, lambda: guesser.now), Prices(0.05, token_s, patience_s)
    for _ in range(100):
        drafting.grow([new_chain()], GENEROUS, guesser.now)
    chain = new_chain()
    if drafting.gain(1, prices):
        drafting.grow([chain], prices, guesser.now)
    assert len(chain.guesses) == pytest.approx(length, abs=length > 0)


def test_a_slow_first_pass_is_soon_forgiven_and_a_guesser_that_stays_slow_is_seldom_tried():
    guesser, prices, tries = TimedGuesser(0.8), Prices(0.05, token_s=0.5, patience_s=0.5), []
    drafting = Drafting(guesser, lambda: guesser.now)
    while guesser.now < 5000:
        if drafting.gain(1, prices):
            tries.append(guesser.now)
            drafting.grow([new_chain()], prices, guesser.now)
        guesser.now += prices.token_s
    assert tries[1] < 5 and 2 <= sum(at > 2000 for at in tries) <= 3


def test_a_guesser_that_was_useless_is_taken_up_again_when_the_text_changes():
    guesser, prices, drafted = TimedGuesser(0.0), Prices(0.2, token_s=100, patience_s=1), []
    drafting = Drafting(guesser, lambda: guesser.now)
    for round in range(3000):
        guesser.chance = 0.9 * (round >= 2000)
        drafted.append(drafting.gain(1, prices) > 0)
        if drafted[-1]:
            drafting.grow([new_chain()], prices, guesser.now)
    assert sum(drafted[1000:2000]) < 500 and all(drafted[2500:])


@pytest.mark.parametrize("truth", [0.2, 0.95])
def test_confidence_follows_how_guesses_fared_and_not_what_the_guesser_claims(truth):
    rng, odds = random.Random(0), Odds()
    for _ in range(600):
        (chain := new_chain()).add(Guess(1, None, 0.6))
        odds.rate(chain)
        odds.judge(chain, [0, int(rng.random() < truth)])
    assert chain.confidence == pytest.approx(truth, abs=0.06)


def test_with_sampling_the_likeliest_rival_is_the_one_that_the_noise_favours():
    params, logprobs = SamplingParams(seed=3, temperature=0.7), [math.log(p) for p in (0.4, 0.3, 0.2, 0.1)]
    winners = set()
    for position in range(40):
        noise = gumbel_noise(noise_key(params.seed, params.choice), position, 4)
        winner = max(range(4), key=lambda token: logprobs[token] / 0.7 + noise[token])
        chances = rivals(
            Guess(winner, TokenScores(logprobs[winner], 1, [0, 1, 2, 3], logprobs)), params, position
        )
        assert max(chances, key=chances.get) == winner and sum(chances.values()) == pytest.approx(1)
        winners.add(winner)
    assert len(winners) > 2
