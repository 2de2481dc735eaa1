"""Experts in workers of their own give a single worker's bits, whatever happens to those workers."""

import random
from array import array

import pytest
from msgspec.structs import replace

from greenroom.cli.hub import find_checkpoint
from greenroom.kernels.backend import SequenceState
from greenroom.spec.errors import SetupError
from greenroom.spec.options import BatchOptions, WorkerOptions
from greenroom.transport.messages import ExpertLoads, Leave
from greenroom.workers.experts.bank import Bank
from greenroom.workers.experts.lanes import halves
from support.checkpoints import write_checkpoint
from support.engine import Engine
from support.experts import BALANCER, ExpertEngine
from support.family_checks import ALONE, requests
from support.tiny_families import TINY

DENSE = ("gemma3", "gemma3_text", "qwen3_5", "qwen3_5_text", "granite_hybrid_dense")
SMALL_STEPS = BatchOptions(max_num_batched_tokens=33)


@pytest.mark.parametrize("family", [family for family in TINY if family not in DENSE])
def test_every_family_keeps_every_bit(family, tmp_path):
    TINY[family](tmp_path)
    single, submits = Engine(tmp_path, ALONE, threads=1), requests(0, count=5, longest=150, new_tokens=12)
    expected, engine = single.generate(submits), ExpertEngine(single.checkpoint, 2, batch=SMALL_STEPS)
    assert engine.generate(submits, lambda id, done: [*expected[id][0][done:][: id % 3], 5]) == expected
    assert engine.most_errands == 2  # the micro-batches overlapped


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("moe"), "qwen3_moe", hidden_size=80)
    return find_checkpoint(str(folder))


@pytest.mark.parametrize(("least_rows", "most_errands"), [(0, 1), (33, 2), (34, 1)])
def test_only_steps_of_enough_rows_overlap(least_rows, most_errands, moe):
    submits = requests(0, count=3, longest=150, new_tokens=4)
    engine = ExpertEngine(moe, 1, batch=SMALL_STEPS, expert_overlap_rows=least_rows)
    assert engine.generate(submits) == Engine(moe.path, ALONE, threads=1).generate(submits)
    assert engine.most_errands == most_errands


@pytest.mark.parametrize("seed", range(12))
def test_resizing_and_crashes_change_no_bit_and_end_in_an_even_placement(seed, moe):
    rng, submits = random.Random(seed), requests(seed, count=4, longest=60, new_tokens=16)
    options = {"quantization": "q8_0"} if seed % 2 else {}
    engine = ExpertEngine(moe, 1, 4, seed, SMALL_STEPS, **options)

    def disturb():
        name = rng.choice([BALANCER, *engine.experts])
        if BALANCER not in engine.actors:
            engine.start(BALANCER)
        elif (chance := rng.random()) < 0.02:
            engine.ask(rng.randint(1, 4))
        elif chance < 0.04:
            engine.pass_time(long=chance < 0.03)
        elif chance < 0.05 and name in engine.actors:
            engine.kill(name)
        away = set(engine.experts) - engine.actors.keys() - engine.stopped
        if away and (rng.random() < 0.1 or not any(engine.links.values())):
            engine.start(min(away))

    engine.meanwhile = disturb
    assert engine.generate(submits) == Engine(moe.path, ALONE, threads=1, **options).generate(submits)

    engine.meanwhile = lambda: None
    for name in {BALANCER, *engine.experts} - engine.actors.keys() - engine.stopped:
        engine.start(name)
    engine.ask(3)
    rows = engine.rows()
    assert sorted(row.state for row in rows) == ["serving"] * 3 + ["standby"] and len(engine.stopped) == 1
    assert sum(row.experts for row in rows) == 2 * 7 and max(row.experts for row in rows) <= 2 * 3


def test_a_move_never_leaves_an_expert_without_a_worker(moe):
    engine, gaps = ExpertEngine(moe, 1, 3), []
    engine.meanwhile = lambda: gaps.append(not engine.caller.has_all)
    for size, counts in ((2, [8, 6, 0]), (3, [6, 4, 4]), (1, [14, 0, 0])):
        engine.ask(size)
        assert [row.experts for row in engine.rows()] == counts
    assert gaps and not any(gaps) and len(engine.stopped) == 2


def test_the_others_take_the_share_of_a_worker_that_stays_away(moe):
    engine = ExpertEngine(moe, 2)
    engine.kill(engine.experts[0])
    assert [(row.state, row.experts) for row in engine.rows()] == [("down", 0), ("serving", 6)]
    engine.pass_time(long=True)
    assert [(row.state, row.experts) for row in engine.rows()] == [("down", 0), ("serving", 14)]


def test_experts_are_rebalanced_by_their_load(moe):
    engine = ExpertEngine(moe, 2)
    hot = engine.actors[engine.experts[0]]._held[0][:2]
    engine.actors[BALANCER].handle(ExpertLoads({0: [5000.0 if id in hot else 100.0 for id in range(7)]}))
    assert [row.load for row in engine.rows()] == pytest.approx([0.5, 0.5], abs=0.02)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("difference", ["numerics", "weights_key"])
def test_a_worker_that_differs_is_refused_and_disturbs_nothing(seed, difference, moe, monkeypatch):
    engine, submits = ExpertEngine(moe, 1, 2, seed), requests(0, count=1, longest=20, new_tokens=4)
    expected, start = engine.generate(submits), Bank.__init__

    def start_oddly(bank, *arguments):
        start(bank, *arguments)
        setattr(bank, difference, getattr(bank, difference) * 2)

    monkeypatch.setattr(Bank, "__init__", start_oddly)
    engine.ask(2)
    for _ in range(2):
        assert [(row.state, row.experts) for row in engine.rows()] == [("serving", 14), ("refused", 0)]
        engine.kill(BALANCER)
        engine.start(BALANCER)
    assert engine.generate(submits) == expected


def test_a_worker_whose_node_stops_hands_over_its_experts_first(moe):
    engine = ExpertEngine(moe, 2)
    engine.meanwhile = lambda: engine.caller.has_all or pytest.fail("an expert has no worker")
    engine.actors[engine.experts[0]].handle(Leave())
    assert not engine.drained
    assert [row.experts for row in engine.rows()] == [0, 14] and engine.drained == [engine.experts[0]]


def test_a_missing_expert_is_found_at_the_start(moe):
    tensors = {name: each for name, each in moe.tensors.items() if "1.mlp.experts.6.up" not in name}
    with pytest.raises(SetupError, match=r"lacks the tensor model\.layers\.1\.mlp\.experts\.6\.up_proj"):
        Bank(replace(moe, tensors=tensors), WorkerOptions(threads=1))


def test_a_size_that_is_not_declared_is_refused(moe):
    engine = ExpertEngine(moe, 1, 2)
    engine.ask(3)
    engine.settle()
    assert "from 1 to 2" in engine.answers[-1].problem and len(engine.stopped) == 1


@pytest.mark.parametrize("seed", range(50))
def test_halves_keep_every_row_and_output_in_order(seed):
    rng, spans = random.Random(seed), []
    for _ in range(rng.randint(1, 5)):
        count = rng.choice([1, 1, 3, 40])
        guesses = rng.choice([0, count - 1])
        state = SequenceState(array("i"), [], None, num_guesses=guesses)
        spans.append((state, rng.randint(0, 9), count, count if guesses else rng.randint(0, count)))

    def rows(spans):
        return [
            (id(s), at + i, i >= n - outputs, s.num_guesses and n)
            for s, at, n, outputs in spans
            for i in range(n)
        ]

    first, second = halves(spans)
    assert first and rows(first + second) == rows(spans)
    assert abs(len(rows(first)) - len(rows(second))) <= max(count for _, _, count, _ in spans) + 1
