import json
import math
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check"


def gpu_check(*arguments):
    env = os.environ | {"PYTHON": sys.executable}
    return subprocess.run([SCRIPT, *arguments], env=env, capture_output=True, text=True)


def test_the_cpu_mode_runs_tests_and_every_benchmark(tmp_path):
    run = gpu_check("--cpu", "--json", tmp_path / "report.json")
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count(" passed in ") == 3 and "say nothing about any GPU" in run.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    figures = {figure["name"]: figure for figure in report["figures"]}
    assert report["interpreted"] and all(math.isfinite(figure["value"]) for figure in figures.values())
    assert {figure["target"] for figure in figures.values()} == {None, 0.8, 0.75, 0.6, 5.0}
    for part in ("SDPA", "FP8 cache", "--exact: prefill", "q4_0: decode", "transformers: decode"):
        assert any(part in name for name in figures), part


def test_without_a_card_it_says_so_before_any_test():
    run = gpu_check()
    assert run.returncode == 1 and "GPU" in run.stderr and not run.stdout
