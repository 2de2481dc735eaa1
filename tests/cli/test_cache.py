import sys

import pytest

from greenroom.cli.main import main
from greenroom.kv.tiers.disk import DiskTier
from support.blocks import keys, read
from support.disk_cache import PAGE, block_files, chain, flip, inner, path_of, stranded, writer

LONG, SHORT = chain("a", 5), chain("b", 3)


@pytest.fixture
def cache(monkeypatch, capsys):
    """Runs the command. Gives its exit status or error message, and its output."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["greenroom", "cache", *map(str, words)])
        try:
            main()
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return run


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def tier(folder):
    tier = DiskTier(folder, 10**9)
    tier.write(LONG + SHORT)
    return tier


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def test_show(cache, folder, tier):
    tier.note_model(b"\xab" * 32, "smol\x1b[2J\n")
    (folder / "greenroom-kv-v2").mkdir()
    status, output = cache("show", folder)
    lines = output.splitlines()
    assert status == 0 and lines.pop(4).startswith("ages     newest ")
    assert lines == [
        "version  1",
        "blocks   8",
        "size     33 kB",
        "chains   2, the longest of 5 blocks",
        "model    smol\\x1b[2J\\n (abababababab)",
        "ignored  greenroom-kv-v2, of another format version",
    ]


def test_verify_names_what_prune_removes(cache, folder, tier):
    assert cache("verify", folder) == (0, "Checked 8 blocks (33 kB): nothing is wrong.\n")
    flip(path_of(folder, LONG[2]), -1)
    path_of(folder, SHORT[1]).unlink()
    (inner(folder) / "incoming").write_text("half")
    (inner(folder) / "notes.txt").write_text("mine")
    before = snapshot(folder)
    status, output = cache("verify", folder)
    assert status == 1 and cache("show", folder)[0] == 0 and snapshot(folder) == before
    assert f"{LONG[2].key.hex()} is damaged: its checksum is wrong" in output
    assert all(f"{block.key.hex()} is stranded" in output for block in (*LONG[3:], SHORT[2]))
    assert "incoming is left over" in output and "1 damaged, 3 stranded" in output

    assert cache("prune", folder) == (0, "Removed 4 blocks, leaving 3 blocks (12 kB).\n")
    assert cache("verify", folder)[0] == 0 and (inner(folder) / "notes.txt").exists()
    assert (tier.use(keys(LONG), 0), tier.use(keys(SHORT), 0)) == (2, 1)


def test_prune_to_a_size_keeps_what_is_used(cache, folder, tier):
    tier.note_model(b"k", "smol")
    for _ in range(5):
        tier.use(keys(SHORT), 0)
    assert cache("prune", folder, "--size", "16KiB")[0] == 0
    assert (read(tier, LONG), read(tier, SHORT)) == (1, 3)
    assert cache("prune", folder, "--size", 0) == (0, "Removed 4 blocks, leaving 0 blocks (0 bytes).\n")
    assert not block_files(folder)
    assert cache("show", folder) == (0, "version  1\nblocks   0\nsize     0 bytes\n")
    assert tier.write(LONG) == keys(LONG)


def test_beside_a_running_writer(cache, folder):
    with writer(folder, 60 * PAGE, 0):
        for _ in range(30):
            status, output = cache("verify", folder)
            assert status == 0, output
        assert cache("show", folder)[0] == cache("prune", folder, "--size", 0)[0] == 0
    assert not stranded(folder)


@pytest.mark.parametrize("action", ["show", "verify", "prune"])
def test_a_folder_that_is_no_cache(cache, folder, action):
    assert "is not a folder" in cache(action, folder)[0]
    folder.mkdir()
    assert "is not a KV cache" in cache(action, folder)[0]
    (folder / "greenroom-kv-v2").mkdir()
    assert "holds only greenroom-kv-v2" in cache(action, folder)[0]
    assert [path.name for path in folder.rglob("*")] == ["greenroom-kv-v2"]


def test_size_is_for_prune(cache, folder, tier):
    assert "Use it with prune" in cache("show", folder, "--size", "1GB")[0]
