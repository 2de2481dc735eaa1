"""Short runs of scripts/chaos.py, which does the checking."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.stalls import forgiving_stalls

SCRIPT = Path(__file__).parents[2] / "scripts/chaos.py"


def chaos(model, folder, *flags):
    command = [sys.executable, SCRIPT, "--model", model, "--hang-timeout", 1.5, *flags]
    env = os.environ | forgiving_stalls(folder)  # no stream outlives a front that is taken for hung
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    if "Cannot make network namespaces" in done.stderr:
        pytest.skip(done.stderr)
    if kept := re.search(r"The logs are in (\S+)", done.stderr):
        for log in Path(kept[1]).glob("*.log"):
            print(f"--- {log.name}\n{log.read_text()}")
    assert done.returncode == 0, done.stdout + done.stderr
    # A run in which nothing had to move would prove nothing.
    for what in ("identical", "among open streams", "sequences replayed", "tokens transferred"):
        assert re.search(rf"\b[1-9]\d* {what}", done.stdout), done.stdout
    return done.stdout


def test_streams_survive_hosts_that_are_killed_and_frozen(tiny, tmp_path):
    report = chaos(tiny, tmp_path, "--streams", 96, "--faults", 8, "--seed", 0)
    assert "4 kill, 2 long freeze, 2 short freeze" in report


def test_streams_survive_partitions_between_network_namespaces(tiny, tmp_path):
    report = chaos(tiny, tmp_path, "--streams", 64, "--faults", 8, "--seed", 0, "--namespaces")
    assert "1 long cut" in report and "1 long split" in report
