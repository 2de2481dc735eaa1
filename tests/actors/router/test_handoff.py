"""Blocks that pass between engines: which, when, and what happens when they do not come."""

import pytest

from greenroom.transport.messages import Lent
from support.cluster import Cluster

PD = {"p": "prefill", "d": "decode"}


def always(**options):
    return Cluster(PD, routing={"disaggregate": "always"}, **options)


def rows_computed(cluster):
    return {name: cluster.actors[f"{name}.worker"].model.rows_computed for name in cluster.engines}


def test_the_decoder_computes_only_the_tail_and_counts_nothing_as_cached():
    cluster = always()
    id = cluster.submit(range(42), 1)
    cluster.run()
    cluster.assert_answered([id])
    assert rows_computed(cluster) == {"p": 41, "d": 2}
    assert (cluster.cached[id], cluster.counts["transferred_tokens"], cluster.counts["disaggregated"]) == (
        0,
        40,
        1,
    )


def test_chunks_travel_while_the_rest_is_computed():
    cluster = always(max_num_batched_tokens=8)
    cluster.submit(range(200), 1)
    cluster.run(until=lambda: cluster.counts["transferred_tokens"])
    assert 0 < rows_computed(cluster)["p"] < 100


def test_a_later_turn_moves_only_what_each_side_lacks_and_computes_nothing_twice():
    cluster = always()
    first = cluster.submit(range(40), 21)
    cluster.run()
    before, moved = rows_computed(cluster), cluster.counts["transferred_tokens"]
    second = cluster.submit([*range(40), *cluster.tokens[first], *range(20)], 1)
    cluster.run()
    cluster.assert_answered([second])
    assert cluster.cached[second] == 60
    assert rows_computed(cluster) == {"p": before["p"] + 21, "d": before["d"] + 1}
    assert (
        cluster.counts["transferred_tokens"] - moved == (60 - 36) + 20
    )  # the answer there, the new text back


@pytest.mark.parametrize("seed", range(10))
def test_requests_that_share_a_prefix_wait_for_one_transfer(seed):
    cluster = always(seed=seed)
    ids = [cluster.submit([*range(40), own], 1) for own in range(4)]
    cluster.run()
    cluster.assert_answered(ids)
    assert rows_computed(cluster) == {"p": 41, "d": 4}
    assert [cluster.cached[id] for id in ids] == [0, 40, 40, 40]


def test_streams_go_on_while_a_prompt_waits_for_its_blocks():
    cluster = always()
    waiting, stream = cluster.submit(range(40), 1), cluster.submit([1, 2], 20)
    cluster.run(but=["p"])
    assert list(cluster.ends) == [stream]
    cluster.run()
    cluster.assert_answered([waiting, stream])


def test_the_decoder_keeps_what_came_before_the_prefill_engine_died():
    cluster = always(max_num_batched_tokens=8)
    id = cluster.submit(range(200), 1)
    cluster.run(until=lambda: cluster.counts["transferred_tokens"] >= 40)
    cluster.kill("p")
    cluster.run()
    cluster.assert_answered([id])
    assert cluster.actors["d.worker"].model.rows_computed == 200 - cluster.counts["transferred_tokens"]
    assert (cluster.counts["failed_transfers"], cluster.counts["replays"]) == (1, 0)


def test_a_lease_runs_out_on_a_frozen_borrower_whose_late_copy_is_not_used():
    cluster = always()
    id = cluster.submit(range(40), 1)
    cluster.run(until=lambda: any(isinstance(each, Lent) for each in cluster.links["p", "d"]))
    cluster.run(but=["d"])
    cluster.fire_timers("p")
    cluster.run(but=["d"])
    assert (cluster.rows()["p"].leases, cluster.rows()["p"].kv_usage) == (0, 0)
    cluster.actors["p.worker"].staging.clear()  # as another loan would overwrite it
    cluster.run()
    cluster.assert_answered([id])
    assert (cluster.counts["expired_leases"], cluster.counts["transferred_tokens"]) == (1, 0)


def test_an_abort_stops_the_prefill_engine_too():
    cluster = always(max_num_batched_tokens=8)
    id = cluster.submit(range(1000), 1)
    cluster.run(until=lambda: cluster.counts["transferred_tokens"])
    cluster.control(id, "abort")
    cluster.run()
    assert rows_computed(cluster)["p"] < 200
    cluster.assert_at_rest()
