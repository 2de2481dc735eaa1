"""The recorder, with a real folder. Its jobs run when the test says so."""

import stat
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from greenroom.actors.recorder.actor import Recorder
from greenroom.actors.recorder.folder import Folder
from greenroom.actors.recorder.memory import Entry, Memory
from greenroom.spec.options import RecordOptions
from greenroom.spec.records import Answer, RequestRecord, parse_record, record_lines
from greenroom.transport.messages import AskRecords, KeepRecord, RecordKept


def line(number, tenant="ann", size=10, suffix=""):
    record = RequestRecord(
        version=1,
        id=f"cmpl-{number:032x}{suffix}",
        tenant=tenant,
        model="m",
        began=number,
        seconds=1.0,
        outcome="completed",
        answers=[Answer(text="x" * size)],
    )
    return msgspec.json.encode(record)


class Rig:
    name, post = "recorder", None

    @classmethod
    async def started(cls, **options):
        rig = cls()
        rig.sent, rig.jobs = [], []
        rig.actor = Recorder(rig, SimpleNamespace(records=RecordOptions(**options)))
        await rig.actor.start()
        rig.work()
        assert rig.is_ready
        return rig

    def ready(self):
        self.is_ready = True

    def send(self, to, message):
        self.sent.append(message)

    def run_job(self, job):
        self.jobs.append(job)

    def work(self):
        while self.jobs:
            self.actor.handle(self.jobs.pop(0)())

    def keep(self, *lines):
        for each in lines:
            self.actor.handle(KeepRecord("gateway", 7, each))

    def find(self, tenant=None, **query):
        self.actor.handle(AskRecords("gateway", 0, tenant, **{"limit": 100} | query))
        return [msgspec.json.decode(each) for each in self.sent.pop().found]

    def numbers(self, tenant=None, **query):
        return [each["began"] for each in self.find(tenant, **query)]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 3000)), max_size=40), st.integers(1, 12))
def test_the_memory_keeps_its_bounds_and_each_tenants_newest(added, most):
    memory, numbers = Memory(most, 8000), {tenant: [] for tenant in "abc"}
    for number, (tenant, size) in enumerate(added):
        assert memory.add(Entry.of(line(number, tenant, size), 2000))
        numbers[tenant].insert(0, number)
        held = memory.newest(None, 100)
        assert 1 <= len(held) <= most and sum(entry.size for entry in held) <= 8000
        for name, own in numbers.items():
            kept = [entry.began for entry in memory.newest(name, 100)]
            assert kept == own[: len(kept)]


async def test_a_busy_tenant_pushes_out_only_its_own():
    rig = await Rig.started(count=4)
    rig.keep(line(0, "bob"), *(line(number) for number in range(1, 50)))
    assert (rig.numbers("bob"), rig.numbers("ann"), rig.numbers("")) == ([0], [49, 48, 47], [])
    assert rig.numbers("ann", id=f"cmpl-{0:032x}") == [] and rig.numbers(id=f"cmpl-{0:032x}") == [0]


async def test_a_later_record_with_the_same_id_replaces_the_earlier():
    rig = await Rig.started(count=2)
    refusal, again = line(1), line(2).replace(b"%032x" % 2, b"%032x" % 1)
    rig.keep(line(0), refusal, again, refusal, again)
    assert rig.numbers() == [2, 0]


async def test_calls_are_found_with_their_request():
    rig = await Rig.started()
    rig.keep(line(1), line(1, suffix=".1"), line(1, suffix=".2"), line(2), line(1, "bob", suffix=".3"))
    found = rig.find("ann", related_to=f"cmpl-{1:032x}.2")
    assert sorted(each["id"][37:] for each in found) == ["", ".1", ".2"]
    assert rig.find("ann", related_to="cmpl-") == []


async def test_a_large_record_keeps_its_figures_in_memory_and_all_on_disk(tmp_path):
    rig = await Rig.started(memory_bytes=10_000, folder=str(tmp_path))
    rig.keep(large := line(1, size=5000))
    rig.work()
    assert rig.find(id=f"cmpl-{1:032x}")[0]["answers"] == []
    assert [each for _, each in record_lines(tmp_path)] == [large]


async def test_records_outlive_a_restart_and_a_torn_line(tmp_path, caplog):
    rig = await Rig.started(folder=str(folder := tmp_path / "new"))
    rig.keep(line(1), line(2), line(3))
    assert rig.numbers() == [3, 2, 1] and not rig.sent  # the disk holds up only the acknowledgements
    rig.work()
    assert rig.sent == [RecordKept(7)] * 3
    [file] = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
    file.write_bytes(line(0).replace(b'"version":1', b'"version":2') + b"\n\xff\n" + file.read_bytes()[:-20])

    rig = await Rig.started(folder=str(folder))
    assert rig.numbers() == [2, 1] and "Skipped 3 lines" in caplog.text
    rig.keep(line(2), line(4))
    rig.work()
    assert (await Rig.started(folder=str(folder))).numbers() == [4, 2, 1]
    assert [each for _, each in record_lines(folder)].count(line(2)) == 1


def test_the_folder_drops_its_oldest_and_touches_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for number in range(200):
        if number % 70 == 0:
            folder = Folder(tmp_path, 20_000)
        folder.append(line(number, size=number * 37 % 1500))
        assert sum(file.stat().st_size for file in tmp_path.glob("*.jsonl")) <= 20_000
    kept = [parse_record(each).began for _, each in record_lines(tmp_path)]
    assert kept == list(range(200 - len(kept), 200)) and len(kept) > 10
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(OSError, match="--record-dir-size"):
        folder.append(line(0, size=20_000))


async def test_a_failing_folder_is_reported_once_and_used_when_it_mends(tmp_path, caplog):
    rig = await Rig.started(folder=str(folder := tmp_path / "records"))
    folder.write_text("in the way")
    rig.keep(line(1), line(2))
    rig.work()
    assert caplog.text.count("Records are not reaching") == 1 and len(rig.sent) == 2
    folder.unlink()
    rig.keep(line(3))
    rig.work()
    assert rig.numbers() == [3, 2, 1] and [each for _, each in record_lines(folder)] == [line(3)]
