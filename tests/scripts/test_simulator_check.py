import json
import re
import sys

import pytest
import simulator_check

from greenroom.spec.machine import allowed_cpus


@pytest.mark.skipif(len(allowed_cpus()) < 2, reason="it needs a core for each engine")
def test_a_fit_is_simulated_beside_a_real_server(tiny, tmp_path, monkeypatch, capsys):
    """Times are not judged here, but both sides must find the same prefixes."""
    turns = (
        {
            "timestamp": 100 * turn,
            "input_length": 512 * turn + 200,
            "output_length": 40,
            "hash_ids": [*range(turn + 1)],
        }
        for turn in (1, 2, 3, 0, 0)
    )
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, turns)))
    monkeypatch.setattr(sys, "argv", ["check", str(trace), "--model", str(tiny), "--share", "0.03"])
    simulator_check.main()
    output = capsys.readouterr().out
    assert 'source = "measured"' in output and re.search(r"\[crowded_step\] \S+ steps: median error", output)
    assert "| Cached tokens | 48.0 | 48.0 |" in output and "The largest error" in output
