import re
from pathlib import Path

import pytest

from greenroom.actors.topologies import SHIPPED
from greenroom.cli.main import main
from support.topologies import TWO_NODES

MANUAL = (Path(__file__).parents[2] / "docs/topology.md").read_text()


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Takes a shipped topology's name, or a file's text."""

    def check(topology):
        if "\n" in topology:
            (path := tmp_path / "mine.toml").write_text(topology)
            topology = str(path)
        monkeypatch.setattr("sys.argv", ["greenroom", "topology", "check", topology])
        main()
        return capsys.readouterr().out

    return check


def rows(drawing):
    return {" ".join(line.split()) for line in drawing.splitlines()}


def test_the_manual_shows_what_is_drawn(check):
    assert f"$ greenroom topology check pcd\n{check('pcd')}```" in MANUAL


def test_every_shipped_topology_and_example_passes(check):
    examples = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
    assert len(examples) >= 4
    for topology in [*SHIPPED, *examples]:
        assert "gateway" in check(topology)


def test_nodes_and_the_links_between_them_are_drawn(check):
    assert rows(check(TWO_NODES)) >= {
        "node two at 127.0.0.1:7002",
        "host b, kv_port 7003",
        "b role prefill on b link cost 2 ms",
        "front <-> a messages Unix socket",
        "front <-> b messages TCP with CURVE",
        "a <-> b KV blocks TCP with CURVE",
    }


@pytest.mark.parametrize("tables", ['[auto]\ndefault = "m"', '[mcp.m]\ncommand = ["m"]\ntools = ["t"]'])
def test_a_file_that_places_nothing_is_drawn_with_the_engine_that_it_will_get(check, tables):
    assert "engine role both on _.engine" in rows(check(tables))


def test_a_models_table_is_drawn_without_its_model_and_no_folder_is_made(check, tmp_path):
    drawing = rows(check('[models.m]\npath = "nobody/nothing"\nkv_disk_dir = "kv"'))
    assert "m.engine role both on m.engine model m, tiers in m.offloader" in drawing
    assert not (tmp_path / "kv").exists()


@pytest.mark.parametrize(
    ("topology", "expected"),
    [
        ("pdd", "Did you mean 'pd'?"),
        ("/", "Is a directory"),
        ("[engines]\na = { rol = 1 }", "Did you mean 'role'?"),
        ("[engines]\na = { role = 'decode.' }", "Did you mean 'decode'?"),
        ("[engines]\na = { role = '' }", "Use one of: both, decode, prefill."),
        ('[models.m]\npath = "x"\nquantization = "q7"', "`quantization`: invalid choice"),
        ('[models.m]\npath = "x"\nkv_disk_size = "1GB"', "needs --kv-disk-dir"),
        ('[models.m]\npath = "x"\nrouting = "round-robin"', "needs several engines"),
    ],
)
def test_a_mistake_ends_with_its_cause_and_a_failing_status(check, topology, expected):
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{re.escape(expected)}"):  # with a text, that is 1
        check(topology)
