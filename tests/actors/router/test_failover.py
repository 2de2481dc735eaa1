"""Engines that die, leave and join, under the real router and schedulers."""

import random

import pytest

from greenroom.transport.messages import Availability, Drained, Leave, Pardon
from support.cluster import POISON, Cluster
from support.invented import BLOCK, STOP

FLEETS = [
    {"a": "both"},
    {"a": "both", "b": "both"},
    {"p": "prefill", "d": "decode"},
    {"p": "prefill", "q": "prefill", "d": "decode", "b": "both"},
    {"d": "decode", "e": "decode", "b": "both"},
]


@pytest.mark.parametrize("seed", range(150))
def test_any_order_and_any_fault_give_the_plain_answers_and_leak_nothing(seed):
    rng = random.Random(seed)
    cluster = Cluster(
        FLEETS[seed % len(FLEETS)],
        seed,
        num_blocks=rng.choice([16, 24, 200]),
        slots=rng.choice([2, 6, 40]),
        routing={
            "disaggregate": rng.choice(["auto", "always", "always"]),
            "policy": rng.choice(["cache-aware", "cache-aware", "round-robin"]),
        },
        max_num_seqs=rng.randint(1, 5),
        max_num_batched_tokens=rng.choice([5, 16, 64]),
    )
    cluster.pull_failures, death_rate = rng.choice([0, 0.1]), rng.choice([0, 0.002, 0.01])
    stems, aborted = [rng.choices(range(23), k=40) for _ in range(3)], set()
    for _ in range(1000):
        if rng.random() < 0.03:
            prompt = rng.choice(stems)[: rng.randint(1, 40)] + rng.choices(range(23), k=rng.choice([0, 9]))
            scores = {"logprobs": 0, "prompt_logprobs": 0} if rng.random() < 0.15 else {}
            cluster.submit(prompt, rng.randint(0, 12), rng.randint(0, 1), stop_token_ids=(STOP,), **scores)
        if cluster.submits and rng.random() < 0.02:
            id, action = rng.choice(list(cluster.submits)), rng.choice(["abort", "hold", "resume", "resume"])
            cluster.control(id, action)
            aborted.update([id] * (action == "abort"))
        name = rng.choice(cluster.engines)
        if name not in cluster.alive:
            if rng.random() < 0.05:
                cluster.start(name)
        elif rng.random() < death_rate:
            cluster.kill(name)
        elif rng.random() < 0.01:
            cluster.fire_timers(name)
        cluster.deliver()
    for id in cluster.submits:
        cluster.control(id, "resume")
    cluster.run_restarting()

    # Chance can convict a request, but only with four deaths in a row.
    convicted = {id for id, status in cluster.ends.items() if status == 500}
    assert len(convicted) <= cluster.deaths // 4
    cluster.assert_answered(answered := set(cluster.submits) - aborted - convicted)
    for id in answered:
        submit = cluster.submits[id]
        assert cluster.cached[id] < len(submit.token_ids)
        if submit.sampling.prompt_logprobs is not None:
            assert cluster.scored[id] == list(range(len(submit.token_ids) - 1 + len(cluster.tokens[id])))
    cluster.assert_at_rest()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("fleet", FLEETS)
def test_a_request_that_kills_engines_fails_alone_and_is_pardoned_for(fleet, seed):
    cluster = Cluster(fleet, seed)
    bystanders = [cluster.submit(range(own, own + 9), 30) for own in range(3)]
    poison = cluster.submit([*range(20), POISON])
    bystanders += [cluster.submit(range(own, own + 9), 30) for own in range(3, 6)]
    cluster.run_restarting()
    assert cluster.ends[poison] == 500
    cluster.assert_answered(bystanders)
    cluster.assert_at_rest()
    assert sum(each.count for each in cluster.told["supervisor"] if isinstance(each, Pardon)) == 4
    assert cluster.deaths <= 5  # the fifth is an engine that it was prefilled on


def test_progress_clears_the_count_however_often_an_engine_dies():
    cluster = Cluster({"a": "both"})
    id = cluster.submit(range(9), 60)
    for tokens in range(5, 55, 5):
        cluster.run(until=lambda tokens=tokens: len(cluster.tokens[id]) > tokens)
        cluster.kill("a")
        cluster.start("a")
    cluster.run()
    cluster.assert_answered([id])
    assert cluster.counts["replays"] == 10


def test_requests_wait_for_an_engine_until_the_timeout():
    cluster = Cluster({"a": "both"})
    cluster.kill("a")
    cluster.run()
    assert cluster.told["tokenizer"][-1].cache and not cluster.told["tokenizer"][-1].has_engine
    late = cluster.submit(range(9))
    assert cluster.stats.num_waiting == 1
    cluster.fire_timers("router")
    in_time = cluster.submit(range(9))
    cluster.run_restarting()
    assert cluster.ends[late] == 503
    cluster.assert_answered([in_time])


@pytest.mark.parametrize(
    ("cache", "words"),
    [
        ({"model_key": b"other", "weights_key": b"other"}, "other weights"),
        ({"model_key": b"other", "numerics": "gpu"}, "mixed_numerics"),
    ],
)
def test_an_engine_that_would_answer_otherwise_is_refused(cache, words, caplog):
    cluster = Cluster({"a": "both", "b": "both"})
    cluster.kill("b")
    cluster.start("b", **cache)
    cluster.run()
    ids = [cluster.submit(range(own, own + 9)) for own in range(4)]
    cluster.run()
    cluster.assert_answered(ids)
    assert (cluster.rows()["b"].state, cluster.placed()["b"]) == ("refused", 0)
    assert "Refused the engine 'b'" in caplog.text and words in caplog.text


def test_an_answer_never_goes_on_under_other_weights():
    cluster = Cluster({"a": "both"})
    begun = cluster.submit(range(9), 30)
    cluster.run(until=lambda: cluster.tokens[begun])
    cluster.kill("a")
    cluster.start("a", model_key=b"other")
    new = cluster.submit(range(9), 30)
    cluster.run()
    cluster.fire_timers("router")
    cluster.run()
    assert (cluster.ends[begun], cluster.ends[new]) == (503, 200)


def test_the_context_is_the_shortest_of_those_that_serve():
    cluster = Cluster({"a": "both", "b": "both"})
    cluster.kill("b")
    cluster.start("b", max_model_len=8 * BLOCK)
    cluster.run()
    [*_, latest] = [each for each in cluster.told["tokenizer"] if isinstance(each, Availability)]
    assert latest.cache.max_model_len == 8 * BLOCK
    for own in range(4):  # as if they were encoded before that
        cluster.submit(range(own, own + 8 * BLOCK))
    assert cluster.placed() == {"a": 4, "b": 0}


def test_a_drained_engine_finishes_its_streams_and_gets_no_more_until_resumed():
    cluster = Cluster({"a": "both", "b": "both"})
    ids = [cluster.submit(range(own, own + 9), 9) for own in range(2)]
    assert cluster.rows("a", drain=True)["a"].state == "draining"
    ids += [cluster.submit(range(own, own + 9), 9) for own in range(2, 5)]
    cluster.run()
    cluster.assert_answered(ids)
    assert (cluster.rows()["a"].state, cluster.placed()) == ("drained", {"a": 1, "b": 4})
    assert cluster.rows("a", drain=False)["a"].state == "serving"


@pytest.mark.parametrize("leaver", ["p", "d"])
def test_an_engine_leaves_once_nothing_needs_it(leaver):
    cluster = Cluster({"p": "prefill", "d": "decode"}, routing={"disaggregate": "always"})
    id = cluster.submit(range(40), 9)
    cluster.links[leaver, leaver].append(Leave())
    cluster.run(until=lambda: cluster.told["supervisor"])
    assert cluster.told["supervisor"] == [Drained()]
    assert len(cluster.tokens[id]) >= (9 if leaver == "d" else 1)
    cluster.kill(leaver)
    cluster.run()
    cluster.assert_answered([id])
    assert cluster.counts["replays"] == cluster.counts["failed_transfers"] == 0
