"""The scheduler's side of the tiers, with an invented offloader that is slow, forgetful and mortal."""

import random
from collections import deque

import pytest

from greenroom.actors.scheduler.tiers import Tiers
from greenroom.actors.scheduler.transfers import TierLink, numbers
from greenroom.spec.block_layout import BlockLayout, LayerLayout
from greenroom.transport.messages import (
    BlocksMoved,
    Drained,
    Fetch,
    Fetched,
    FlushTiers,
    Offer,
    OpenTiers,
    Session,
    StagingInfo,
    Store,
    Stored,
    Wanted,
)
from support.invented import BLOCK, PLAIN, STATE, WINDOWS, Rig, each_kind_of_cache, plain_run

LAYOUT = BlockLayout("rows", "float16", BLOCK, (LayerLayout(1, 16, 256),))


class TieredRig(Rig):
    def __init__(self, slots=16, stored=None, **options):
        super().__init__(**options)
        self.stored, self.staging = {} if stored is None else stored, {}
        self.to_worker, self.to_offloader, self.answers, self.deadlines = deque(), deque(), deque(), deque()
        link = TierLink(
            "scheduler",
            self.to_worker.append,
            self.to_offloader.append,
            lambda each, _: self.deadlines.append(each),
            self.scheduler.tally,
            numbers(),
        )
        opening = OpenTiers("scheduler", StagingInfo("", "", slots, LAYOUT), b"")
        self.tiers = self.scheduler.tiers = Tiers(link, self.scheduler.cache, opening, range(slots), 1.0)
        self.tiers.offloader_up()

    def before_launch(self):
        while self.to_worker:
            move, cache = self.to_worker.popleft(), self.model.cache
            for block, slot in zip(move.blocks, move.slots, strict=True):
                if move.to_cache:
                    cache |= {(block, offset): value for offset, value in enumerate(self.staging[slot])}
                else:
                    self.staging[slot] = [cache[block, offset] for offset in range(BLOCK)]
            self.answers.append(BlocksMoved(move.number))

    def held(self, keys):
        return next((index for index, key in enumerate(keys) if key not in self.stored), len(keys))

    def offload(self):
        match self.to_offloader.popleft():
            case Fetch(_, number, keys, slots):
                count = self.held(keys)
                self.staging |= dict.fromkeys(slots, "garbage")
                self.staging |= {
                    slot: self.stored[key] for key, slot in zip(keys[:count], slots, strict=False)
                }
                self.answers.append(Fetched(number, count))
            case Offer(_, number, chain):
                self.answers.append(Wanted(number, self.held(chain)))
            case Store(_, number, links, slots):
                for link, slot in zip(links, slots, strict=True):
                    assert self.stored.setdefault(link.key, self.staging[slot])[-1] == self.staging[slot][-1]
                self.answers.append(Stored(number))
            case FlushTiers():
                self.answers.append(Drained())

    def settle(self):
        """Everything that is under way happens, in good time."""
        while self.to_worker or self.to_offloader or self.answers:
            self.before_launch()
            while self.to_offloader:
                self.offload()
            while self.answers:
                self.tiers.handle(self.answers.popleft())

    def run(self):
        for _ in range(5000):
            self.settle()
            if not self.step() and not self.to_offloader:
                return
        raise AssertionError("the scheduler never finished")


@pytest.mark.parametrize("seed", range(150))
def test_any_timing_and_any_failure_give_the_plain_answers_and_leak_nothing(seed):
    rng = random.Random(seed)
    slots = rng.choice([2, 6, 40])
    rig = TieredRig(
        slots,
        num_blocks=rng.choice([15, 20, 40]),
        steps_in_flight=1 + seed % 2,
        tails=[PLAIN, WINDOWS, STATE][seed % 3],
        max_num_seqs=rng.randint(1, 5),
        max_num_batched_tokens=rng.choice([3, 16, 64]),
    )
    stems, aborted = [rng.choices(range(23), k=36) for _ in range(4)], set()

    def disturb():
        if rng.random() < 0.15 and len(rig.submits) < 30:
            prompt = rng.choice(stems)[: rng.randint(1, 36)] + rng.choices(range(23), k=rng.choice([0, 5]))
            session = rng.choice([None, Session("a"), Session("b", 0.0)])
            rig.submit(prompt, rng.randint(0, 12), rng.randint(0, 1), rng.random() < 0.1, session)
        if rig.submits and rng.random() < 0.08:
            id, action = rng.choice(list(rig.submits)), rng.choice(["abort", "hold", "resume", "resume"])
            rig.scheduler.control(id, action)
            aborted.update([id] * (action == "abort"))
        for _ in range(rng.randint(0, 6)):
            if rig.to_offloader and rig.tiers.link.is_up and rng.random() < 0.7:
                rig.offload()
            if rng.random() < 0.5:
                rig.before_launch()
            if rig.answers and rng.random() < 0.7:
                rig.tiers.handle(rig.answers.popleft())
        if rig.deadlines and rng.random() < 0.05:
            rig.tiers.handle(rig.deadlines.pop())
        if rig.stored and rng.random() < 0.05:
            del rig.stored[rng.choice(list(rig.stored))]
        if rng.random() < (0.01 if rig.tiers.link.is_up else 0.2):
            rig.to_offloader.clear()
            (rig.tiers.offloader_down if rig.tiers.link.is_up else rig.tiers.offloader_up)()

    for _ in range(200):
        disturb()
        drafts = {id: [*plain_run(own)[len(rig.tokens[id]) :][:2], 1] for id, own in rig.submits.items()}
        rig.step(drafts if rng.random() < 0.2 else None, meanwhile=disturb)
    if not rig.tiers.link.is_up:
        rig.tiers.offloader_up()
    for id in rig.submits:
        rig.scheduler.control(id, "resume")
    rig.run()

    assert set(rig.submits) - aborted <= set(rig.finished)
    assert all(rig.tokens[id] == plain_run(rig.submits[id]) for id in rig.finished)
    assert rig.scheduler.pool.num_used == 0 and rig.tiers.saver.is_idle
    assert rig.tiers.fetcher._slots.num_free + rig.tiers.saver._slots.num_free == slots


def filled(prompt, max_tokens=9, tails=PLAIN):
    rig = TieredRig(tails=tails)
    id = rig.submit(prompt, max_tokens)
    rig.run()
    return rig.stored, [*prompt, *rig.tokens[id]]


@pytest.mark.parametrize("slots", [2, 64])
@each_kind_of_cache
def test_a_new_engine_computes_neither_the_prompt_nor_the_answer_again(slots, tails):
    stored, conversation = filled(range(40), tails=tails)
    rig = TieredRig(slots, stored, tails=tails)
    ids = [rig.submit(conversation, 1) for _ in range(3)]
    rig.run()
    assert [rig.cached[id] for id in ids] == [48] * 3 and rig.model.rows_computed == 3


@pytest.mark.parametrize("tails", [WINDOWS, STATE])
def test_tiers_get_the_tails_at_a_prompts_end_an_answers_end_and_a_branch(tails):
    stored, conversation = filled(range(80), 40, tails)
    assert len(stored) == 29 + 2 * sum(tails.lengths)

    def cached(prompt):
        rig = TieredRig(16, stored, tails=tails)
        id = rig.submit(prompt, 1)
        rig.run()
        assert rig.tokens[id] == plain_run(rig.submits[id])
        return rig.cached[id]

    assert cached([*conversation[:90], 99]) == 76
    assert [cached([*range(40), *[own] * 9]) for own in (98, 99)] == [0, 40]


def test_another_scope_gets_nothing():
    rig = TieredRig(stored=filled(range(40))[0])
    id = rig.submit(range(40), 1, salt=1)
    rig.run()
    assert rig.cached[id] == 0


def test_reads_begin_while_a_request_waits_for_a_slot_and_streams_go_on():
    rig = TieredRig(stored=filled(range(40))[0], max_num_seqs=1)
    stream, waiting = rig.submit([1], 30), rig.submit(range(40), 1)
    for _ in range(3):
        rig.step()
    assert len(rig.tokens[stream]) == 3 and any(isinstance(each, Fetch) for each in rig.to_offloader)
    rig.settle()
    assert len(rig.scheduler.cache.find(rig.scheduler._sequences[waiting])) == 9


def test_after_one_missed_deadline_no_request_waits_for_a_frozen_offloader():
    rig = TieredRig(stored=filled(range(40))[0])
    first = rig.submit(range(40), 1)
    assert not rig.step()
    assert rig.tiers.handle(rig.deadlines.pop())
    second = rig.submit(range(1, 40), 1)
    assert rig.step() and rig.finished == [first, second]
    assert rig.scheduler.take_stats().tier_timeouts == 1


def test_blocks_that_are_evicted_before_their_turn_are_dropped_and_counted():
    rig = TieredRig(num_blocks=10)
    rig.tiers.fetcher.is_late = True
    for start in range(3):
        rig.submit(range(start, start + 37), 1)
        rig.step()
    rig.settle()
    assert (len(rig.stored), rig.scheduler.take_stats().unsaved_blocks) == (9, 18)


def test_a_drain_reaches_the_offloader_after_the_last_block():
    rig = TieredRig(slots=2)
    rig.tiers.fetcher.is_late = True
    rig.submit(range(40), 1)
    rig.step()
    stored_by_then = []
    rig.tiers.flush(then=lambda: stored_by_then.append(len(rig.stored)))
    assert not any(isinstance(each, FlushTiers) for each in rig.to_offloader)
    rig.settle()
    assert stored_by_then == [10]


def test_a_flush_does_not_wait_for_an_offloader_that_is_gone():
    rig, calls = TieredRig(), []
    rig.tiers.flush(then=lambda: calls.append("died meanwhile"))
    rig.tiers.offloader_down()
    rig.tiers.flush(then=lambda: calls.append("was dead"))
    assert calls == ["died meanwhile", "was dead"]


@pytest.mark.parametrize(("session", "cached"), [(None, 0), (Session("a", 0.0), 0), (Session("a"), 20)])
def test_a_session_outlasts_other_traffic_within_its_quota_and_its_time(session, cached):
    rig = Rig(num_blocks=20)
    rig.submit(range(30), 1, session=session)
    rig.run()
    for start in range(1, 5):
        rig.submit(range(start, start + 40), 1)
        rig.run()
    again = rig.submit(range(30), 1)
    rig.run()
    assert rig.cached[again] == cached


def test_a_session_never_keeps_a_request_from_running():
    rig = Rig(num_blocks=20)
    rig.submit(range(30), 1, session=Session("a"))
    rig.run()
    id = rig.submit(range(1, 80), 1)
    rig.run()
    assert id in rig.finished
