"""The offloader actor over real staging memory, with tiers whose threads run only when a test says."""

from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import pytest

from greenroom.actors.offloader import actor, fetching, level
from greenroom.actors.topologies import find_topology
from greenroom.kv.feed import HINT_BYTES
from greenroom.kv.tiers.disk import DiskTier
from greenroom.kv.tiers.ram import RamTier
from greenroom.kv.tiers.tier import Block, TierError
from greenroom.spec.block_layout import BlockLayout, LayerLayout
from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.options import Deployment, ServedModel, TierOptions
from greenroom.transport.actor import PeerDown
from greenroom.transport.messages import (
    BlockEvents,
    ChainLink,
    Drained,
    EndSession,
    Fetch,
    Fetched,
    FlushTiers,
    ListBlocks,
    Offer,
    OpenTiers,
    Scope,
    Session,
    Store,
    Stored,
    TierReport,
    Wanted,
)
from greenroom.transport.staging import Staging

SIZE = 1024


class Faulty(RamTier):
    failing = ()

    def __getattribute__(self, name):
        if name != "failing" and name in self.failing:
            return lambda *_: (_ for _ in ()).throw(TierError("it is broken"))
        return super().__getattribute__(name)


class Rig:
    def __init__(self, checkpoint, monkeypatch, ram_blocks, disk=None, **model):
        self.now, self.jobs, self.timers, self.sent, self.counts = (
            100.0,
            defaultdict(deque),
            [],
            [],
            Counter(),
        )
        self.events = []
        self.ram, self.disk = Faulty(ram_blocks * SIZE), disk or Faulty(100 * SIZE)
        clock = SimpleNamespace(monotonic=lambda: self.now, perf_counter=self.tick)
        for module in (actor, fetching, level):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(actor, "open_tiers", lambda _: {"ram": self.ram, "disk": self.disk})
        runtime = SimpleNamespace(
            name="_.offloader",
            send=self.send,
            post=lambda message, delay_s=0: self.timers.append(message),
            run_job=self.jobs["main"].append,
            run_side_job=lambda job, thread: self.jobs[thread].append(job),
            ready=None,
        )
        models = {"": ServedModel(checkpoint=checkpoint, names=(), **model)}
        self.actor = actor.Offloader(
            runtime, Deployment(topology=find_topology("default").with_offloader(""), models=models)
        )
        self.staging = Staging.create(BlockLayout("rows", "float16", 16, (LayerLayout(1, 16, SIZE),)), 8)
        self.stuck, self.job_s = set(), 0.0
        self.tell(OpenTiers("scheduler", self.staging.info, b""))

    def tick(self):
        self.now += self.job_s
        return self.now

    def send(self, to, message):
        if isinstance(message, TierReport):
            self.counts.update({(message.tier, name): count for name, count in message.counts.items()})
        elif isinstance(message, BlockEvents):
            self.events.append(message)
        else:
            self.sent.append(message)

    def tell(self, message=None):
        """The answer, once every thread that is not stuck is idle and every timer has fired."""
        self.actor.handle(message)
        while (
            jobs := [own for name, own in self.jobs.items() if own and name not in self.stuck]
        ) or self.timers:
            self.actor.handle(jobs[0].popleft()() if jobs else self.timers.pop())
        return self.sent.pop() if self.sent else None

    def save(self, chain, session=None):
        first = self.tell(Offer("scheduler", 1, chain, 0, Scope(), session)).first
        links = [ChainLink(key, chain[i - 1] if i else None, i) for i, key in enumerate(chain)][first:]
        for link, view in zip(links, self.staging.views(list(range(len(links)))), strict=True):
            view[:] = link.key.ljust(SIZE)
        assert self.tell(Store("scheduler", 2, links, list(range(len(links))))) == Stored(2)

    def fetch(self, chain, recompute_s=None):
        slots = list(range(len(chain)))[::-1]
        answer = self.tell(Fetch("scheduler", 3, chain, slots, recompute_s))
        assert isinstance(answer, Fetched)
        assert [bytes(view).rstrip() for view in self.staging.views(slots[: answer.count])] == chain[
            : answer.count
        ]
        return answer.count


def chain(name, length=4):
    return [f"{name}{index}".encode() for index in range(length)]


@pytest.fixture
def make(tiny, monkeypatch):
    return lambda ram_blocks=100, **more: Rig(read_checkpoint(tiny), monkeypatch, ram_blocks, **more)


def test_each_tier_goes_on_where_the_quicker_one_ends_and_is_sent_only_what_it_lacks(make):
    rig = make(ram_blocks=2)
    rig.save(chain("a"))
    assert rig.fetch(chain("a", 6)) == 4
    assert [rig.counts[tier, name] for tier in ("ram", "disk") for name in ("queries", "hits")] == [
        96,
        32,
        64,
        32,
    ]
    assert rig.tell(Offer("scheduler", 1, chain("a", 2), 0, Scope(), None)) == Wanted(1, 2)
    assert rig.counts["disk", "written_bytes"] == rig.counts["disk", "read_bytes"] * 2 == 4 * SIZE


def test_a_stuck_writer_loses_its_own_writes_and_holds_up_nothing(make, monkeypatch):
    monkeypatch.setattr(level, "MOST_QUEUED_JOBS", 3)
    rig = make()
    rig.save(chain("old"))
    rig.stuck.add("disk-writes")
    for name in range(20):
        rig.save(chain(name))
    assert rig.fetch(chain(19)) == 4
    assert len(rig.jobs["disk-writes"]) == 3 and rig.counts["disk", "dropped_blocks"] == 17 * 4
    rig.stuck.clear()
    rig.tell()
    assert rig.counts["disk", "dropped_blocks"] == 20 * 4
    rig.save(chain(19))
    assert rig.disk.use(chain(19), 0) == 4


def test_queued_writes_are_bounded_in_bytes(make, monkeypatch):
    monkeypatch.setattr(level, "MOST_QUEUED_BYTES", 3 * SIZE)
    rig = make()
    rig.tell(Offer("scheduler", 1, chain("a", 8), 0, Scope(), None))
    rig.stuck.add("disk-writes")
    for index, key in enumerate(chain("a", 8)):
        rig.tell(
            Store("scheduler", 2, [ChainLink(key, chain("a", 8)[index - 1] if index else None, index)], [0])
        )
    assert len(rig.jobs["disk-writes"]) == 3 and rig.counts["disk", "dropped_blocks"] == 5


def test_a_tier_that_cannot_be_written_is_still_read(make, caplog):
    rig = make(ram_blocks=1)
    rig.save(chain("a"))
    rig.disk.failing = ("write",)
    for name in "bcd":
        rig.save(chain(name))
    assert rig.fetch(chain("a")) == 4
    assert rig.counts["disk", "errors"] == caplog.text.count("The disk tier failed: it is broken") == 1


def test_a_dead_tier_is_not_read_until_a_job_behind_the_steps_has_worked(make):
    rig = make(ram_blocks=1)
    rig.save(chain("a"))
    rig.disk.failing = ("read", "use", "write")
    assert [rig.fetch(chain("a")) for _ in range(3)] == [1] * 3 and rig.counts["disk", "errors"] == 1
    rig.disk.failing = ()
    rig.now += 1
    assert rig.fetch(chain("a")) == 1
    rig.save(chain("a", 1))
    assert rig.fetch(chain("a")) == 4


def test_a_stuck_read_keeps_later_ones_from_that_tier_alone(make):
    rig = make(ram_blocks=1)
    rig.save(chain("a"))
    rig.stuck.add("disk-reads")
    assert rig.tell(Fetch("scheduler", 9, chain("b"), [4, 5, 6, 7], None)) is None
    rig.now += 2
    assert rig.fetch(chain("a")) == 1


def test_a_read_is_skipped_while_computing_is_measured_to_be_quicker(make):
    rig = make(ram_blocks=1)
    rig.save(chain("a"))
    rig.job_s = 0.03  # so 0.01 for each of the disk's three blocks
    assert rig.fetch(chain("a"), recompute_s=0.001) == 4
    assert rig.fetch(chain("a")[1:], recompute_s=0.02) == 3
    assert rig.fetch(chain("a")[1:], recompute_s=0.005) == 0 and rig.counts["disk", "skipped_reads"] == 1
    rig.now += 60
    assert rig.fetch(chain("a")[1:], recompute_s=0.005) == 3


@pytest.mark.parametrize(("wait_s", "held"), [(0, 4), (61, 0)])
def test_a_session_is_kept_in_a_tier_until_it_expires(make, wait_s, held):
    rig = make(ram_blocks=16)
    rig.save(chain("mine"), Session("s", 60))
    rig.now += wait_s
    for name in range(40):
        rig.save(chain(name))
        rig.save(chain(name))
    assert rig.ram.use(chain("mine"), 0) == held


@pytest.mark.parametrize(
    ("scope", "held"), [(Scope(), 0), (Scope(tenant="other"), 4), (Scope(salt="other"), 4)]
)
def test_a_session_that_is_ended_in_its_own_scope_is_kept_no_longer(make, scope, held):
    rig = make(ram_blocks=16)
    rig.save(chain("mine"), Session("s", 60))
    rig.tell(EndSession(scope, "s"))
    for name in range(40):
        rig.save(chain(name))
        rig.save(chain(name))
    assert rig.ram.use(chain("mine"), 0) == held


@pytest.mark.parametrize("method", ["read", "use", "write"])
def test_any_exception_in_a_tier_is_a_logged_miss(make, caplog, method):
    rig = make()
    setattr(rig.disk, method, lambda *_: 1 / 0)
    rig.save(chain("a"))
    assert rig.fetch(chain("a", 6)) == 4
    assert rig.counts["disk", "errors"] == 1 and "ZeroDivisionError" in caplog.text


def test_sessions_do_not_pile_up_behind_a_stuck_tier_and_reach_it_later(make, monkeypatch):
    monkeypatch.setattr(level, "MOST_QUEUED_JOBS", 3)
    rig = make()
    rig.stuck.add("disk-writes")
    for name in range(20):
        rig.save(chain(name), Session("s"))
    assert len(rig.jobs["disk-writes"]) == 3
    rig.stuck.clear()
    rig.tell()
    rig.save(chain("other"))
    assert rig.disk._index._kept == set(chain(19))


def test_keeping_a_session_does_not_pass_for_a_dead_tiers_answer(make):
    rig = make(ram_blocks=1)
    rig.save(chain("a"))
    rig.disk.failing = ("read", "use", "write")
    rig.fetch(chain("a"))
    rig.save(chain("b"), Session("s"))
    rig.fetch(chain("a"))
    assert rig.counts["disk", "errors"] == 1


def test_a_tier_that_is_slow_to_miss_is_skipped_but_not_for_one_hiccup(make):
    rig = make()
    rig.job_s = 0.5
    for name in "abcde":
        rig.fetch(chain(name), recompute_s=0.01)
    assert rig.counts["disk", "skipped_reads"] == 2


def test_the_round_trip_of_a_short_read_does_not_count_for_each_block_of_a_long_one(make):
    rig = make(ram_blocks=0)
    rig.save(chain("a", 8))
    rig.job_s = 0.002
    assert [rig.fetch(chain(name), recompute_s=0.001) for name in "bcd"] == [0] * 3
    assert rig.fetch(chain("a", 1), recompute_s=0.001) == 1
    assert rig.fetch(chain("a", 8), recompute_s=0.001) == 8


@pytest.mark.parametrize("failing", [(), ("read",)])
def test_a_tier_that_keeps_missing_the_deadline_is_skipped_for_a_while(make, failing):
    rig = make(ram_blocks=0)
    rig.save(chain("a"))
    rig.disk.failing = failing
    for _ in range(3):
        rig.job_s = 1.5
        rig.fetch(chain("a"))
        rig.job_s, rig.now = 0.0, rig.now + 1
        rig.save(chain("a"))
    assert rig.counts["disk", "skipped_reads"] == 1
    rig.disk.failing, rig.now = (), rig.now + 60
    assert rig.fetch(chain("a")) == 4


def test_one_slow_hit_is_taken_for_a_hiccup(make):
    rig = make(ram_blocks=1)
    rig.save(chain("a"))
    rig.job_s = 0.6
    assert rig.fetch(chain("a")[1:2], recompute_s=0.01) == 1
    rig.job_s = 0.0
    assert rig.fetch(chain("a")[1:], recompute_s=0.01) == 3


def test_a_tier_that_is_smaller_than_a_block_is_pointed_out(make, caplog):
    make(ram_blocks=0.5)
    assert "KV tier ram" in caplog.text and "holds no block" in caplog.text


def test_the_tiers_have_half_the_read_timeout_to_say_what_they_lack(make):
    rig, delays = make(tiers=TierOptions(read_timeout_s=60)), []
    rig.actor.runtime.post = lambda message, delay_s: delays.append(delay_s)
    assert rig.tell(Offer("scheduler", 1, chain("a"), 0, Scope(), None)) == Wanted(1, 0) and delays == [30]


def test_weights_that_an_update_brought_are_not_taken_for_a_changed_checkpoint(make, tiny, tmp_path, caplog):
    disk = DiskTier(tmp_path / "kv", 10**6)
    disk.write([Block(bytes(range(32)), None, bytes(SIZE))])
    rig = make(disk=disk)
    rig.tell(OpenTiers("scheduler", rig.staging.info, b"updated", epoch=1))
    make(disk=disk)  # the server starts again, on its command line's weights
    assert "other weights" not in caplog.text
    disk.note_model(b"overwritten", str(tiny))
    make(disk=disk, generation=7)  # an offloader that restarts after an update
    assert "other weights" not in caplog.text
    make(disk=disk)
    assert "other weights" in caplog.text


def as_the_router_knows(events):
    assert [each.number for each in events] == list(range(len(events)))
    held = defaultdict(set)
    for change in (change for each in events for change in each.changes):
        keys = {change.keys[at : at + HINT_BYTES] for at in range(0, len(change.keys), HINT_BYTES)}
        held[change.place] = held[change.place] | keys if change.is_stored else held[change.place] - keys
    return held


def test_the_router_hears_of_what_is_held_and_then_of_each_change_in_numbered_events(make):
    rig = make(ram_blocks=6)
    rig.save(chain("a-first"))
    assert rig.events == []
    rig.tell(ListBlocks())
    for name in ("b-later", "c-later"):
        assert as_the_router_knows(rig.events) == {"ram": set(rig.ram.keys()), "disk": set(rig.disk.keys())}
        rig.save(chain(name))
    known = as_the_router_knows(rig.events)
    assert known == {"ram": set(rig.ram.keys()), "disk": set(rig.disk.keys())}
    assert [len(keys) for keys in known.values()] == [6, 12]

    rig.events.clear()
    rig.tell(PeerDown("router"))
    rig.save(chain("d-later"))
    assert rig.events == []
    rig.tell(ListBlocks())
    assert len(as_the_router_knows(rig.events)["disk"]) == 16


def test_a_flush_is_answered_only_once_every_tier_has_written(make):
    rig = make()
    rig.tell(Offer("scheduler", 1, [b"a"], 0, Scope(), None))
    rig.stuck.add("disk-writes")
    rig.tell(Store("scheduler", 2, [ChainLink(b"a", None, 0)], [0]))
    assert rig.tell(FlushTiers("supervisor")) is None and not rig.disk.keys()
    rig.stuck.clear()
    assert rig.tell() == Drained() and rig.disk.keys() == [b"a"]


@pytest.mark.parametrize("reopens", [False, True])
def test_slots_that_were_read_as_their_engine_gave_them_up_are_not_stored(make, reopens):
    rig = make()
    rig.tell(Offer("scheduler", 1, [b"a"], 0, Scope(), None))
    rig.actor.handle(Store("scheduler", 2, [ChainLink(b"a", None, 0)], [0]))
    read = rig.jobs["window-scheduler"].popleft()()
    rig.tell(OpenTiers("scheduler", rig.staging.info, b"", 1) if reopens else PeerDown("scheduler"))
    rig.tell(read)
    assert rig.ram.keys() == rig.disk.keys() == [] and rig.counts["disk", "dropped_blocks"] == 1


def test_engines_find_each_others_blocks_and_a_stuck_one_holds_up_no_other(make):
    rig = make()
    other = Staging.create(rig.staging.info.layout, 8)
    rig.tell(OpenTiers("other", other.info, b""))
    rig.save(chain("a"))
    rig.stuck.add("window-other")
    assert rig.tell(Fetch("other", 9, chain("a"), [4, 5, 6, 7], None)) is None
    assert rig.fetch(chain("a")) == 4
    rig.stuck.clear()
    assert rig.tell() == Fetched(9, 4, ["ram"] * 4)
    assert [bytes(view).rstrip() for view in other.views([4, 5, 6, 7])] == chain("a")
