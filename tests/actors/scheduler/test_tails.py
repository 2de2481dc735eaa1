"""Windows and states: sequences hold only their tails, and prefixes are reused wherever one is left."""

import pytest

from support.cluster import Cluster
from support.invented import BLOCK, STATE, WINDOWS, Rig, plain_run

pytestmark = pytest.mark.parametrize("tails", [WINDOWS, STATE], ids=["windows", "state"])


def cached(rig, prompt, max_tokens=1, **fields):
    id = rig.submit(prompt, max_tokens, **fields)
    rig.run()
    assert rig.tokens[id] == plain_run(rig.submits[id])
    return rig.cached[id]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_sequence_runs_in_a_pool_with_room_for_its_tail_alone(tails, steps_in_flight):
    rig = Rig(50, steps_in_flight, tails)
    assert rig.scheduler.pool.num_blocks <= 50 + 8
    cached(rig, range(150), 50)
    assert rig.model.rows_computed == 199 and not rig.scheduler.take_stats().preemptions


def test_a_stream_gives_back_what_only_its_prompt_needed(tails):
    rig = Rig(tails=tails)
    rig.submit(range(41), 9)
    rig.step()
    assert rig.scheduler.pool.num_used == 11 + sum(length + 1 for length in tails.lengths)


def test_with_room_to_spare_any_prefix_is_reused(tails):
    rig = Rig(tails=tails)
    cached(rig, range(100))
    assert [cached(rig, [*range(length), 999]) for length in (9, 50, 100)] == [8, 48, 100]


def test_under_pressure_the_tails_that_are_likely_to_be_wanted_stay(tails):
    rig = Rig(120, tails=tails, max_num_batched_tokens=2 * BLOCK)
    cached(rig, range(161), 40)
    cached(rig, range(1, 81))
    assert cached(rig, [*range(161), *rig.tokens[0]]) == 200
    assert cached(rig, range(161)) == 160
    assert [cached(rig, [*range(20), *[own] * 120]) for own in (998, 999)] == [0, 20]


@pytest.mark.parametrize("slots", [2, 40])
def test_a_decoder_gets_the_tail_with_its_blocks_and_lends_it_back(tails, slots):
    engines = {"p": "prefill", "d": "decode"}
    cluster = Cluster(engines, slots=slots, routing={"disaggregate": "always"}, tails=tails)
    first = cluster.submit(range(41), 12)
    cluster.run()
    second = cluster.submit([*range(41), *cluster.tokens[first], *range(20)], 3)
    cluster.run()
    cluster.assert_answered([first, second])
    assert (cluster.counts["transferred_tokens"], cluster.counts["failed_transfers"]) == (40 + 12 + 20, 0)
    assert cluster.actors["d.worker"].model.rows_computed == 12 + 3
    assert cluster.actors["p.worker"].model.rows_computed == 41 + 21
    cluster.assert_at_rest()
