"""Where the router puts a sequence, and what it knows to decide by."""

import random
from types import SimpleNamespace

import pytest

from greenroom.actors.router import actor
from greenroom.actors.router.index import BlockIndex
from greenroom.kv.feed import BlockFeed, hints
from greenroom.kv.keys import chain, scope_key
from greenroom.spec.topology import EngineSpec
from greenroom.transport.messages import BlockChange, BlockEvents, EngineStats, ListBlocks, Session
from support.cluster import Cluster
from support.invented import BLOCK

REPLICAS, PD = {"a": "both", "b": "both"}, {"p": "prefill", "d": "decode"}


def text(seed, length):
    return random.Random(seed).choices(range(23), k=length)


def computed_beyond_need(policy):
    cluster = Cluster(REPLICAS, routing={"policy": policy})
    talks, needed = [text(seed, 80) for seed in range(5)], 5 * 80
    for _ in range(4):
        ids = [cluster.submit(talk, 8) for talk in talks]
        cluster.run()
        cluster.assert_answered(ids)
        talks = [[*talk, *cluster.tokens[id], *text(id, 8)] for talk, id in zip(talks, ids, strict=True)]
    assert min(cluster.placed().values()) >= 8
    return cluster.counts["computed_tokens"] - needed - 3 * 5 * (8 + BLOCK)


def test_each_turn_goes_where_its_conversation_is_unless_round_robin_is_asked_for():
    assert computed_beyond_need("cache-aware") == 0
    assert computed_beyond_need("round-robin") > 5 * 80


@pytest.mark.parametrize("is_warm", [True, False])
def test_a_hot_prefix_spreads_over_the_engines_and_is_still_computed_once(is_warm):
    cluster, prefix = Cluster(REPLICAS), text(0, 400)
    if is_warm:
        cluster.submit([*prefix, 22], 1)
        cluster.run()
    ids = [cluster.submit([*prefix, own], 30) for own in range(20)]
    assert min(cluster.placed().values()) >= 7
    cluster.run()
    cluster.assert_answered(ids)
    assert cluster.counts["computed_tokens"] <= 400 + 22
    assert cluster.counts["transferred_tokens"] == 400


@pytest.mark.parametrize(("session", "placed"), [(Session("s"), [0, 3]), (None, [1, 2])])
def test_a_session_stays_on_its_engine_with_no_prefix_to_hold_it(session, placed):
    cluster = Cluster(REPLICAS)
    for turn in range(3):
        cluster.submit(text(turn, 20), session=session)
        cluster.run()
    assert sorted(cluster.placed().values()) == placed


def test_a_far_replica_gets_only_what_the_near_one_has_no_time_for():
    cluster = Cluster({"far": EngineSpec(link_cost_ms=300), "near": "both"})
    for own in range(3):
        cluster.submit(text(own, 20), 60)
    assert cluster.placed() == {"far": 0, "near": 3}
    for own in range(3, 10):
        cluster.submit(text(own, 20), 60)
    assert cluster.placed() == {"far": 4, "near": 6}


def test_an_engine_that_was_never_measured_is_tried_before_the_quickest_gets_more():
    cluster = Cluster(REPLICAS | {"new": "both"})
    fleet = cluster.actors["router"]._fleet
    for name, token_s in (("a", 0.001), ("b", 0.1)):
        fleet.heard(fleet.get(name), EngineStats(0, 0, 0.0, token_s=token_s))
    for own in range(4):
        cluster.submit(text(own, 20), 60)
    assert cluster.placed() == {"a": 2, "b": 0, "new": 2}


def test_a_few_slow_steps_do_not_send_a_burst_to_the_other_engine(monkeypatch):
    cluster = Cluster(REPLICAS)
    for own in range(43):
        if own == 40:
            monkeypatch.setattr("support.cluster.TOKEN_S", 0.002)
        cluster.submit(text(own, 64), 1, session=Session("s") if own >= 40 else None)
        cluster.run()
    before = cluster.placed()
    for own in range(100, 140):
        cluster.submit(text(own, 64), 1)
    assert all(18 <= count - before[name] <= 22 for name, count in cluster.placed().items())


def test_the_choices_of_one_request_stay_together():
    cluster = Cluster(REPLICAS, routing={"policy": "round-robin"})
    for choice in range(4):
        cluster.submit(text(0, 20), choice=choice)
    assert sorted(cluster.placed().values()) == [0, 4]


@pytest.mark.parametrize(
    ("on_a", "on_b", "chosen"), [("disk", "ram", "b"), ("ram", "device", "b"), ("remote", None, "a")]
)
def test_a_prefix_counts_for_more_in_a_nearer_tier(on_a, on_b, chosen):
    cluster, prompt = Cluster(REPLICAS), text(0, 200)
    keys, router = hints(chain(scope_key(b"key", "", ""), prompt, BLOCK)), cluster.actors["router"]
    for holder, place in (("a", on_a), ("b", on_b)):
        router.handle(BlockEvents(holder, 0, [BlockChange(place, True, keys)] if place else []))
    cluster.submit(prompt)
    assert cluster.placed()[chosen] == 1


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(actor.clock, "now", lambda: clock.now)
    return clock


def with_streams(count, clock, step_s=0.03, **routing):
    cluster = Cluster(PD, num_blocks=4000, routing=routing)
    ids = [cluster.submit([own], 500) for own in range(count)]
    for tokens in range(5 * bool(count)):
        clock.now += step_s
        cluster.run(until=lambda tokens=tokens: len(cluster.tokens[ids[-1]]) > tokens)
    return cluster


def hands_over(cluster, prompt):
    cluster.submit(prompt, 60)
    return cluster.actors["router"]._traffic._promised.popitem()[1].is_disaggregated


@pytest.mark.parametrize(
    ("mode", "streams", "length", "expected"),
    [
        ("auto", 2, 1000, True),
        ("auto", 2, 20, False),  # the handoff would take longer than the stall
        ("auto", 0, 1000, False),  # nobody would be stalled
        ("always", 0, 20, True),
        ("never", 2, 1000, False),
    ],
)
def test_a_prompt_is_handed_over_when_that_pays(clock, mode, streams, length, expected):
    assert hands_over(with_streams(streams, clock, disaggregate=mode), text(0, length)) == expected


def test_only_the_uncached_part_of_a_prompt_counts(clock):
    cluster = with_streams(2, clock)
    id = cluster.submit(text(0, 1000), 1)
    cluster.run(until=lambda: id in cluster.ends)
    assert not hands_over(cluster, [*text(0, 1000), *text(1, 8)])


@pytest.mark.parametrize(
    ("itl_target_s", "wait_s", "handed_over"), [(0.1, 0, 3), (0.01, 0, 6), (0.01, 11, 3)]
)
def test_a_queue_for_prefill_is_borne_for_longer_while_streams_miss_their_target(
    clock, itl_target_s, wait_s, handed_over
):
    cluster = with_streams(3, clock, itl_target_s=itl_target_s)
    clock.now += wait_s
    choices = [hands_over(cluster, text(own, 500)) for own in range(6)]
    assert [*choices, False].index(False) == handed_over


@pytest.mark.parametrize("seed", range(40))
def test_the_index_recovers_from_lost_events(seed):
    rng, held, to_feed, to_index = random.Random(seed), set(), [], []
    index, feed = BlockIndex(lambda _, message: to_feed.append(message)), BlockFeed("a", to_index.append)
    index.follow("a")
    for turn in range(200):
        key = bytes([rng.randrange(20)]) * 8
        (feed.removed if key in held else feed.stored)("device", [key])
        held ^= {key}
        feed.flush()
        while to_feed and (turn > 190 or rng.random() < 0.3):
            assert to_feed.pop() == ListBlocks()
            feed.start({"device": held})
        while to_index and (turn > 190 or rng.random() < 0.6):
            events = to_index.pop(0)
            if turn > 150 or not events.number or rng.random() < 0.9:
                index.apply(events)
    assert index.places("a")["device"] == held
