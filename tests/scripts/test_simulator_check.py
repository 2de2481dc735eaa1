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
            "timestamp": 0,
            "input_length": 512 * turn + 200,
            "output_length": 40,
            "hash_ids": [*range(turn + 1)],
        }
        for turn in (1, 2, 3, 0, 0)
    )
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, turns)))
    monkeypatch.setattr(sys, "argv", ["check", str(trace), "--model", str(tiny), "--share", "0.03"])
    write_topology = simulator_check.write_topology

    def with_one_far_engine(layout, path):
        """Between two equal ones, a placement, and so a hit, would depend on timing."""
        write_topology(layout, path)
        path.write_text(path.read_text().replace("[hosts.b]", "link_cost_ms = 1e6\n[hosts.b]"))

    monkeypatch.setattr(simulator_check, "write_topology", with_one_far_engine)
    simulator_check.main()
    output = capsys.readouterr().out
    assert 'source = "measured"' in output and re.search(r"\[crowded_step\] \S+ steps: median error", output)
    assert "| Cached tokens | 48.0 | 48.0 |" in output and "The largest error" in output
