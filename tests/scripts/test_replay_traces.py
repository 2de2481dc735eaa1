import itertools
import json
import random
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

replay = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/replay_traces.py")))


def conversations(seed, count):
    """They overlap in time and share a few system prompts. Most are short, and a few go on and on."""
    rng, ids, requests = random.Random(seed), itertools.count(), []

    def fresh(most):
        return list(itertools.islice(ids, rng.randint(1, most)))

    prompts = [fresh(6) for _ in range(8)]
    for start in range(count):
        chain, time = rng.choices(prompts, [1 / rank for rank in range(1, 9)])[0] + fresh(20), start
        for _ in range(min(30, int(rng.paretovariate(1.2)))):
            requests.append((time, chain))
            chain, time = chain + fresh(4), time + rng.lognormvariate(3.5, 1)
    return [chain for _, chain in sorted(requests)]


def test_the_baseline_gives_up_children_first():
    assert list(replay.lru_hits([[1, 2, 3], [4], [1, 2, 3], [5, 6, 7, 8], [5, 6, 7, 8]], 3)) == [
        0,
        0,
        2,
        0,
        3,
    ]


def test_conversations_hit_more_than_with_lru():
    trace = conversations(0, 600)
    rows = replay.compare(trace, 6, 5000)
    assert rows[0].ours.blocks > 1.1 * rows[0].lru.blocks and rows[0].ours.cost > 1.1 * rows[0].lru.cost
    assert all(row.ours.blocks >= row.lru.blocks for row in rows)
    assert rows[-1].ours.blocks == rows[-1].lru.blocks == sum(map(len, trace)) - rows[-1].capacity


def test_the_command_prints_a_table_and_plots(tmp_path, monkeypatch, capsys):
    trace, plot = tmp_path / "trace.jsonl", tmp_path / "plot.svg"
    trace.write_text("\n".join(json.dumps({"hash_ids": ids}) for ids in ([0, 1], [0, 2], [0, 1, 3])))
    monkeypatch.setattr(sys, "argv", ["replay_traces.py", str(trace), "--plot", str(plot)])
    replay.main()
    assert "3 of 7 blocks hit" in capsys.readouterr().out and "LRU" in plot.read_text()
