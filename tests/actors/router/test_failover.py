"""Engines that die, leave and join, under the real router and schedulers."""

import random

import pytest

from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import Availability, Drained, Isolate, Leave, Pardon
from support.cluster import POISON, Cluster, InventedWorker
from support.invented import BLOCK, PLAIN, STATE, STOP, WINDOWS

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
        tails=[PLAIN, WINDOWS, STATE][seed % 3],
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


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("fleet", FLEETS[:3])
def test_many_bad_requests_are_each_convicted_within_a_few_deaths(fleet, seed):
    cluster = Cluster(fleet, seed)
    if seed == 0:  # an engine then acts on each message before the next has come
        cluster.rng.choice = min
    bad, bystanders = [], []
    for own in range(8):  # some come while others are already suspects
        bad.append(cluster.submit([own, POISON]))
        bystanders.append(cluster.submit(range(own, own + 9)))
        cluster.run()
        if own % 4 == 0:
            cluster.restart_dead()
    while len(cluster.ends) < 16:
        deaths, ends = cluster.deaths, len(cluster.ends)
        while len(cluster.ends) == ends:
            cluster.restart_dead()
            assert cluster.deaths - deaths <= 4 + len(fleet)
    assert {cluster.ends[id] for id in bad} == {500}
    cluster.assert_answered(bystanders)


def test_a_request_that_kills_an_engine_only_by_decoding_is_convicted(monkeypatch):
    handle = InventedWorker.handle

    def die_of_decoding(worker, step):
        return handle(worker, step) if step.admissions else worker.cluster.kill(worker.name)

    monkeypatch.setattr(InventedWorker, "handle", die_of_decoding)
    cluster = Cluster({"a": "both"})
    cluster.rng.random = lambda: 1  # each first token leaves before the engine dies
    id = cluster.submit(range(9), 20)
    cluster.run_restarting()
    assert (cluster.ends[id], cluster.deaths, len(cluster.tokens[id])) == (500, 4, 4)


def test_deaths_are_pardoned_if_the_client_leaves_before_the_verdict():
    cluster = Cluster({"a": "both"})
    id = cluster.submit([POISON])
    while cluster.deaths < 3:
        cluster.restart_dead()
    cluster.control(id, "abort")
    cluster.run_restarting()
    assert cluster.told["supervisor"] == [Pardon("a", 3)]


def test_a_trial_ends_with_the_router_that_ordered_it():
    cluster = Cluster({"p": "prefill", "d": "decode"}, routing={"disaggregate": "always"})
    for message in (Isolate(7), PeerDown("router"), PeerUp("router")):
        cluster.actors["p"].handle(message)
    id = cluster.submit(range(41))
    cluster.run()
    cluster.assert_answered([id])
    assert cluster.counts["transferred_tokens"] == 40


def test_no_block_is_taken_from_a_lender_that_restarted_with_other_numerics():
    cluster = Cluster({"p": "prefill", "d": "decode"}, routing={"disaggregate": "always"}, max_num_seqs=1)
    ids = [cluster.submit([1, 2], 30), cluster.submit(range(40), 1)]  # the second waits for a slot
    cluster.run(but=["d.worker"])
    cluster.kill("p")
    cluster.start("p", model_key=b"other", numerics="gpu")
    cluster.run(but=["d.worker"])
    cluster.run()
    cluster.assert_answered(ids)
    assert (cluster.counts["transferred_tokens"], cluster.counts["failed_transfers"]) == (0, 1)


def test_an_urgent_request_does_not_wait_for_a_transfer_of_low_priority():
    cluster = Cluster({"p": "prefill", "d": "decode"}, routing={"disaggregate": "always"})
    low = cluster.submit([*range(40), 1], 1, priority=5)
    cluster.run(but=["p.worker"])
    urgent = cluster.submit([*range(40), 2], 1, priority=-5)
    cluster.run(but=["p.worker"])
    cluster.assert_answered([urgent])
    cluster.run()
    cluster.assert_answered([low])
    cluster.assert_at_rest()


def test_a_stream_goes_on_in_a_shorter_context_and_past_it_once_there_is_a_longer():
    cluster = Cluster({"a": "both"})
    id = cluster.submit(range(9), 60)
    cluster.run(until=lambda: cluster.tokens[id])
    cluster.kill("a")
    cluster.start("a", max_model_len=10 * BLOCK)
    cluster.run()
    assert len(cluster.tokens[id]) == 10 * BLOCK - 9 and id not in cluster.ends
    cluster.kill("a")
    cluster.run_restarting()
    cluster.assert_answered([id])
    cluster.assert_at_rest()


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
    assert "The router gives no work to the engine 'b', which differs from 'a'" in caplog.text


def states(cluster):
    return {name: row.state for name, row in cluster.rows().items()}


@pytest.mark.parametrize("order", ["aj", "ja"])
def test_a_declared_engine_prevails_over_one_that_joins_until_it_has_long_been_gone(order):
    cluster = Cluster({"a": "both", "j": "both"}, joiners=["j"], absent=["a", "j"])
    for name in order:
        cluster.start(name, model_key=name.encode())
        cluster.run()
    assert states(cluster) == {"a": "serving", "j": "refused"}
    cluster.kill("a")
    cluster.run()
    assert states(cluster) == {"a": "down", "j": "refused"}
    cluster.fire_timers("router")
    cluster.run()
    assert states(cluster) == {"a": "down", "j": "serving"}


def test_an_engine_that_joined_and_went_leaves_no_trace():
    cluster = Cluster({"a": "both", "j": "both"}, joiners=["j"], absent=["j"])
    cluster.start("j", max_model_len=8 * BLOCK)
    cluster.run()
    assert cluster.told["tokenizer"][-1].cache.num_blocks == 2 * cluster.num_blocks
    for name in ("j", "a"):
        cluster.kill(name)
        cluster.run()
    assert cluster.told["tokenizer"][-1].cache.max_model_len == cluster.num_blocks * BLOCK
    cluster.fire_timers("router")
    cluster.run()
    assert states(cluster) == {"a": "down"}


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
