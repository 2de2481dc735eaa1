import contextlib
import errno
import fcntl
import os
import random
import resource
import shutil
import signal
import stat
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
from blake3 import blake3

from greenroom.kv.tiers import disk_catalog
from greenroom.kv.tiers.disk import DiskTier, check_folder
from greenroom.kv.tiers.tier import Block, TierError
from greenroom.spec.errors import SetupError
from support.blocks import keys, read
from support.disk_cache import (
    PAGE,
    SIZE,
    block_files,
    chain,
    flip,
    inner,
    path_of,
    stranded,
    writer,
    written_by_writer,
)

ROOMY = 10**9


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def tier(folder):
    return DiskTier(folder, ROOMY)


def on_disk(folder):
    return sum(path.stat().st_size for path in block_files(folder))


@contextlib.contextmanager
def holding_lock(folder):
    with (inner(folder) / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def test_blocks_come_back_after_a_restart(folder, tier, caplog):
    blocks = chain("a", 150)  # more than are opened ahead
    assert read(tier, blocks) == 0 and not folder.exists()
    descriptors = psutil.Process().num_fds()
    assert tier.write(blocks[:100]) == keys(blocks[:100])
    assert tier.write(blocks[:140]) == keys(blocks[100:140])
    again = DiskTier(folder, ROOMY)
    assert read(again, blocks) == again.use(keys(blocks), 0) == 140
    assert again.used_bytes == on_disk(folder) == 140 * PAGE
    assert not caplog.records
    flip(path_of(folder, blocks[3]), -1)
    assert read(again, blocks) == 3
    assert psutil.Process().num_fds() == descriptors


def test_a_target_may_be_an_array(tier):
    (block,) = chain("a", 1)
    tier.write([block])
    target = np.empty((2, SIZE // 4), np.float16)
    assert tier.read([block.key], [memoryview(target)]) == 1
    assert target.tobytes() == block.data


def test_it_takes_no_orphan_and_nothing_too_large(folder):
    tier = DiskTier(folder, 3 * PAGE)
    blocks = chain("a", 5)
    assert tier.write(blocks[1:]) == []
    assert tier.write(blocks) == keys(blocks[:3])
    assert tier.write(chain("b", 2, 3 * PAGE)) == []
    assert read(tier, blocks) == 3


def test_children_are_evicted_first(folder):
    tier = DiskTier(folder, 6 * PAGE)
    blocks = chain("a", 6)
    tier.write(blocks)
    tier.write(chain("b", 1, SIZE + PAGE))
    assert tier.take_removed() == keys(blocks[:3:-1])
    assert tier.take_removed() == []
    assert read(tier, blocks) == 4 and on_disk(folder) == 6 * PAGE


def test_a_smaller_bound_holds_from_the_first_use(folder, tier):
    tier.write(chain("a", 6))
    assert DiskTier(folder, 2 * PAGE).use(keys(chain("a", 6)), 0) == 2
    assert on_disk(folder) == 2 * PAGE


@pytest.mark.parametrize("compacted", [False, True])
def test_use_counts_survive_a_restart(folder, tier, monkeypatch, compacted):
    if compacted:
        monkeypatch.setattr(disk_catalog, "_JOURNAL_SLACK_BYTES", 0)
    popular, other = chain("a", 1), chain("b", 1)
    tier.write(popular)
    for _ in range(100):
        tier.use(keys(popular), 0)
    tier.write(other)
    assert ((inner(folder) / "journal").stat().st_size < 1000) == compacted
    (restarted := DiskTier(folder, ROOMY)).use([], 0)
    uses = {key: count for key, *_, count in restarted._catalog.index.entries()}
    assert uses == {popular[0].key: 101, other[0].key: 1}


def test_kept_blocks_stay_kept_when_another_process_rewrites_the_journal(folder):
    tier = DiskTier(folder, 4 * PAGE)
    kept = chain("kept", 2)
    tier.retain(keys(kept), [])
    tier.write(kept)
    (inner(folder) / "journal").unlink()
    DiskTier(folder, ROOMY).use([], 0)
    for name in range(10):
        tier.write(chain(name, 2))
    assert read(tier, kept) == 2
    tier.retain([], keys(kept))
    tier.write(chain("last", 4))
    assert read(tier, kept) == 0


def test_version_1_as_documented(folder, tier, tmp_path):
    first, second = b"\x11" * 32, b"\x22" * 32
    files = {}
    for key, parent, cost, data in (
        (first, bytes(32), "000000000000f03f", b"hello"),
        (second, first, "0000000000000440", b"world"),
    ):
        head = b"GRKVBLCK" + b"\1\0\0\0" + key + parent + b"\5\0\0\0\0\0\0\0" + bytes.fromhex(cost)
        head += zlib.crc32(head).to_bytes(4, "little")
        files[key.hex()] = head + blake3(head + data).digest() + data
    # Added, Added, Used and Removed, in MessagePack; the last of a block that is not there.
    one, two, page = b"\xc4\x20" + first, b"\xc4\x20" + second, b"\xcd\x10\x00"
    body = b"\x94\x96\x00" + one + b"\xc0" + page + bytes.fromhex("cb3ff0000000000000") + b"\x01"
    body += b"\x96\x00" + two + one + page + bytes.fromhex("cb4004000000000000") + b"\x07"
    body += b"\x93\x02\x91" + one + b"\x00" + b"\x92\x01\xc4\x20" + bytes(32)
    frame = len(body).to_bytes(4, "little") + zlib.crc32(body).to_bytes(4, "little") + body
    journal = b"GRKVJRN1" + bytes(16) + frame
    folder.mkdir(0o700)
    inner(folder).mkdir(0o700)
    for name, data in (files | {"journal": journal, "models.json": b'[{"key":"ab","name":"old"}]'}).items():
        (inner(folder) / name).write_bytes(data)

    blocks = [Block(first, None, b"hello"), Block(second, first, b"world", 2.5)]
    assert read(tier, blocks) == tier.use(keys(blocks), 2) == 2
    assert tier.note_model(b"new", "new") == ["old"]
    assert (inner(folder) / "journal").read_bytes() == journal  # so it was found sound and complete
    DiskTier(tmp_path / "written", ROOMY).write(blocks)
    assert {path.name: path.read_bytes() for path in block_files(tmp_path / "written")} == files


FIELDS = {"magic": 0, "version": 8, "key": 12, "parent": 44, "size": 82, "cost": 91, "crc": 92, "digest": 96}
FAULTS = {
    name: lambda path, at=at: flip(path, at) for name, at in (FIELDS | {"data": 128, "end": -1}).items()
}
FAULTS |= {f"length {n}": lambda path, n=n: os.truncate(path, n) for n in (0, 50, 128, PAGE - 1, PAGE + 1)}
FAULTS["zeros"] = lambda path: path.write_bytes(bytes(PAGE))
FAULTS["renamed"] = lambda path: path.with_name(chain("a", 4)[3].key.hex()).rename(path)
FAULTS["pipe"] = lambda path: (path.unlink(), os.mkfifo(path))
FAULTS["link"] = lambda path: path.symlink_to(path.rename(path.with_name("moved")))


@pytest.mark.parametrize("fault", FAULTS)
def test_damage_is_a_logged_miss_and_heals(folder, tier, caplog, fault):
    blocks = chain("a", 4)
    tier.write(blocks)
    FAULTS[fault](path_of(folder, blocks[1]))
    assert read(tier, blocks) == 1
    assert "is damaged" in caplog.text
    assert set(tier.take_removed()) == set(keys(blocks[1:]))
    assert block_files(folder) == [path_of(folder, blocks[0])]
    assert tier.write(blocks) == keys(blocks[1:])
    assert read(tier, blocks) == 4


@pytest.mark.parametrize("field", ["parent", "size", "cost"])
def test_a_rebuild_trusts_no_damaged_header(folder, tier, field):
    blocks = chain("a", 3)
    tier.write(blocks)
    flip(path_of(folder, blocks[1]), FIELDS[field])
    (inner(folder) / "journal").unlink()
    assert DiskTier(folder, ROOMY).use(keys(blocks), 0) == len(block_files(folder)) == 1


def test_a_block_of_the_wrong_size_is_removed(tier, caplog):
    (block,) = chain("a", 1)
    tier.write([block])
    assert tier.read([block.key], [memoryview(bytearray(SIZE - 1))]) == 0
    assert "are wanted" in caplog.text
    assert tier.use([block.key], 0) == 0


def test_a_block_that_another_process_healed_is_kept(folder, tier):
    blocks, other = chain("a", 2), DiskTier(folder, ROOMY)
    tier.write(blocks)
    flip(path_of(folder, blocks[0]), -1)
    assert read(tier, blocks) == read(other, blocks) == 0
    other.write(blocks)
    assert tier.use(keys(blocks), 0) == read(tier, blocks) == 2
    assert tier.take_removed() == []


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("fault", ["missing", "empty", "magic", "flipped", "torn", "junk", "stale"])
def test_the_journal_is_rebuilt(folder, tier, fault, restart):
    journal, blocks = inner(folder) / "journal", chain("a", 5)
    tier.write(blocks[:2])
    old = journal.read_bytes()
    DiskTier(folder, ROOMY).write(blocks[2:4])
    if fault == "stale":
        tier.use([], 0)
    {
        "missing": journal.unlink,
        "empty": lambda: journal.write_bytes(b""),
        "magic": lambda: flip(journal, 0),
        "flipped": lambda: flip(journal, -20),
        "torn": lambda: os.truncate(journal, journal.stat().st_size - 3),
        "junk": lambda: journal.write_bytes(old + bytes(100)),
        "stale": lambda: journal.write_bytes(old),
    }[fault]()
    tier = DiskTier(folder, ROOMY) if restart else tier
    assert tier.write(blocks) == keys(blocks[4:])
    assert tier.used_bytes == 5 * PAGE
    assert DiskTier(folder, ROOMY).use(keys(blocks), 0) == 5


@pytest.mark.parametrize("deleted", ["folder", "subfolder", "blocks", "one block"])
def test_it_recovers_from_deletion(folder, tier, caplog, deleted):
    blocks = chain("a", 3)
    tier.write(blocks)
    if deleted.endswith("folder"):
        shutil.rmtree(folder if deleted == "folder" else inner(folder))
    else:
        for block in blocks if deleted == "blocks" else blocks[:1]:
            path_of(folder, block).unlink()
    assert read(tier, blocks) == tier.use(keys(blocks), 0) == 0
    assert "had gone" in caplog.text
    assert set(tier.take_removed()) == set(keys(blocks))
    assert tier.write(blocks) == keys(blocks)
    assert read(tier, blocks) == 3


def test_no_child_is_written_below_a_deleted_file(folder, tier):
    blocks = chain("a", 2)
    tier.write(blocks[:1])
    path_of(folder, blocks[0]).unlink()
    assert tier.write(blocks[1:]) == []


def test_writers_killed_at_random_moments(folder, caplog):
    capacity, chance = 60 * PAGE, random.Random(0)
    survivor = DiskTier(folder, capacity)
    survivor.use([], 0)
    for seed in range(12):
        with writer(folder, capacity, seed * 1000):
            time.sleep(chance.uniform(0, 0.02))
        assert not stranded(folder) and on_disk(folder) <= capacity
        for number in range(100):
            blocks = written_by_writer(number)
            assert read(survivor, blocks) == survivor.use(keys(blocks), len(blocks))
        assert survivor.used_bytes == on_disk(folder)
        assert not (inner(folder) / "incoming").exists()
    assert "is damaged" not in caplog.text


def test_a_crash_before_the_journal_is_written_is_noticed(folder, tier, caplog):
    blocks = chain("a", 3)
    tier.write(blocks[:1])
    code = f"""
import os, pathlib
from support.disk_cache import DiskTier, chain
renames = [os.rename, lambda *_, **__: os.kill(os.getpid(), 9)]
os.rename = lambda *names, **folders: renames.pop(0)(*names, **folders)
DiskTier(pathlib.Path({str(folder)!r}), 10**9).write(chain("a", 3))
"""
    died = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    assert died.returncode == -signal.SIGKILL and (inner(folder) / "incoming").exists()
    assert tier.use(keys(blocks), 0) == read(tier, blocks) == 2
    assert "did not finish" in caplog.text
    assert not (inner(folder) / "incoming").exists()


def test_two_processes_share_one_bound(folder, caplog):
    capacity = 60 * PAGE
    tier, seen = DiskTier(folder, capacity), set()
    with writer(folder, capacity, 0), writer(folder, capacity, 500):
        for number in range(12_000):  # which only writers that are stuck would use up
            if number >= 40 and len(seen) > 60:
                break
            time.sleep(0.01)
            read(tier, written_by_writer(number))
            with holding_lock(folder):
                assert on_disk(folder) <= capacity and not stranded(folder)
                seen.update(block_files(folder))
    assert len(seen) > 60 and "is damaged" not in caplog.text


def test_processes_hear_of_each_others_evictions(folder):
    one, two = DiskTier(folder, 2 * PAGE), DiskTier(folder, 2 * PAGE)
    one.write(chain("a", 2))
    two.write(chain("b", 2))
    assert one.use(keys(chain("b", 2)), 0) == 2
    assert set(one.take_removed()) == set(keys(chain("a", 2)))


def test_a_frozen_lock_holder_blocks_no_read(folder, tier):
    blocks = chain("a", 2)
    tier.write(blocks)
    with writer(folder, ROOMY, 0) as process, (inner(folder) / "lock").open() as lock:
        with pytest.raises(BlockingIOError):
            while True:
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(lock, fcntl.LOCK_UN)
                process.send_signal(signal.SIGCONT)
                time.sleep(0.001)
        check_folder(folder)
        other = DiskTier(folder, ROOMY, lock_wait_s=0.05)
        assert read(other, blocks) == 2
        with pytest.raises(TierError, match="another process has held"):
            other.write(chain("b", 1))
    assert other.write(chain("b", 1))


@pytest.fixture
def small_disk(tmp_path):
    if not shutil.which("mount"):
        pytest.skip("no mount command")
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m,mode=700", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_some_of_the_disk_is_left_free(small_disk, folder, tier, caplog):
    for name in range(60):
        assert len(tier.write(chain(name, 5))) == 5
    assert shutil.disk_usage(small_disk).free > 30_000
    assert caplog.text.count("nearly full") == 1


def test_a_full_disk(small_disk, folder, tier):
    blocks, large = chain("a", 3), chain("b", 1, 10 * PAGE)
    tier.write(blocks)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(2**20))
    with pytest.raises(TierError, match="is full"):
        tier.write(large)
    assert read(tier, blocks) == 3
    (inner(folder) / "journal").rename(small_disk / "moved")  # now there is no room for a journal either
    with pytest.raises(TierError, match="No space"):
        tier.use([], 0)
    assert not (inner(folder) / "incoming").exists()
    (small_disk / "filler").unlink()
    assert tier.write(blocks + large) == keys(large)


def test_a_write_that_stops_half_way_leaves_nothing(folder, tier):
    small, large = chain("a", 2), chain("b", 1, 10 * PAGE)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * PAGE, limits[1]))
    try:
        with pytest.raises(TierError, match="too large"):
            tier.write(small + large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (inner(folder) / "incoming").exists()
    assert tier.used_bytes == on_disk(folder) == 2 * PAGE
    assert tier.write(small + large) == keys(large)


def test_a_journal_that_cannot_grow_loses_no_block(folder, tier, monkeypatch):
    def full(fd, data):
        os.write(fd, data[:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    blocks, other = chain("a", 3), DiskTier(folder, ROOMY)
    other.write(blocks[:1])
    with monkeypatch.context() as patch, pytest.raises(TierError, match="No space"):
        patch.setattr("greenroom.kv.tiers.disk_journal.write_all", full)
        tier.write(blocks)
    assert other.use(keys(blocks), 0) == tier.use(keys(blocks), 0) == 3


def test_everything_is_private_whatever_the_umask(folder, tier):
    umask = os.umask(0)
    try:
        check_folder(folder)
        tier.write(chain("a", 1))
        tier.note_model(b"k", "name")
    finally:
        os.umask(umask)
    for path in (folder, *folder.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("writable", "Other users can write to"),
        ("readable", "Other users can look into"),
        ("owner", "belongs to another user"),
        ("link", "symbolic link"),
        ("file", "Not a directory"),
    ],
)
def test_a_folder_that_is_not_private_is_refused(folder, tier, monkeypatch, fault, cause):
    blocks = chain("a", 1)
    tier.write(blocks)
    {
        "writable": lambda: folder.chmod(0o770),
        "readable": lambda: inner(folder).chmod(0o755),
        "owner": lambda: monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1),
        "link": lambda: inner(folder).symlink_to(inner(folder).rename(folder / "elsewhere")),
        "file": lambda: (shutil.rmtree(folder), folder.touch()),
    }[fault]()
    with pytest.raises(SetupError, match=cause + ".*\n."):
        check_folder(folder)
    with pytest.raises(TierError, match=cause):
        read(tier, blocks)
    with pytest.raises(TierError, match=cause):
        tier.write(blocks)


def test_what_is_not_ours_is_left_alone(folder):
    check_folder(folder)
    folder.chmod(0o755)
    (folder / "greenroom-kv-v2").mkdir()
    name = "ab" * 32
    foreign = [folder / name, folder / "greenroom-kv-v2" / name, inner(folder) / "notes.txt"]
    for path in foreign:
        path.write_text("mine")
    check_folder(folder)
    tier = DiskTier(folder, PAGE)
    tier.write(chain("a", 1) + chain("b", 1))
    assert [path.read_text() for path in foreign] == ["mine"] * 3
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755


def test_models_are_noted(folder, tier):
    assert tier.note_model(b"1", "smol") == tier.note_model(b"1", "smol") == []
    assert DiskTier(folder, ROOMY).note_model(b"2", "smol") == ["smol"]
    for number in range(50):
        earlier = tier.note_model(bytes([number]), f"{number}\x1b\udc80")
    assert len(earlier) == 32 and earlier[-1] == "48\\x1b\\udc80"
    (inner(folder) / "models.json").write_bytes(b'[{"key": "\xff"')
    assert tier.note_model(b"1", "smol") == []
