import re
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "policy_gradient.py"


def test_the_example_learns_and_each_update_equals_a_fresh_start(tiny, monkeypatch, capsys):
    flags = ["--steps", "2", "--group", "32", "--learning-rate", "0.02", "--check"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(tiny), *flags])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    rewards = dict(re.findall(r"^version (\S+): reward ([\d.]+)", printed, re.MULTILINE))
    assert list(rewards) == ["default", "step-1", "step-2"]
    assert float(rewards["step-2"]) > float(rewards["default"])
    assert printed.count("a fresh server gives the same") == 2
