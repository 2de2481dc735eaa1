import math
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

compare = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/compare")))


@pytest.mark.parametrize(
    ("degrees", "tabled"), [(1, 12.706), (2, 4.303), (5, 2.571), (10, 2.228), (30, 2.042), (1000, 1.962)]
)
def test_critical_values_match_the_printed_table(degrees, tabled):
    assert compare.student_t(degrees) == pytest.approx(tabled, abs=6e-4)


def test_a_worked_interval():
    # The logs are 0.1, 0.2 and 0.3: mean 0.2, deviation 0.1.
    ratio = compare.paired_ratio([1, 10, 100], [math.exp(0.1), 10 * math.exp(0.2), 100 * math.exp(0.3)])
    margin = 4.303 * 0.1 / math.sqrt(3)
    expected = [math.exp(0.2 + side * margin) for side in (-1, 0, 1)]
    assert [ratio.low, ratio.value, ratio.high] == pytest.approx(expected, rel=1e-4)


def test_intervals_cover_the_true_ratio_as_often_as_they_claim():
    generator, covered = random.Random(0), 0
    for _ in range(300):
        drift = [generator.uniform(50, 100) for _ in range(4)]
        old, new = (
            [true * level * generator.lognormvariate(0, 0.05) for level in drift] for true in (1, 0.9)
        )
        ratio = compare.paired_ratio(old, new)
        covered += ratio.low <= 0.9 <= ratio.high
    assert 0.91 < covered / 300 < 0.99


@pytest.mark.parametrize(
    ("row", "new", "verdict"),
    [
        ("decode", [90, 91, 89], "REGRESSED"),
        ("decode", [98, 98, 98], "ok"),  # certain, but small
        ("decode", [60, 120, 90], "unclear"),  # large, but noise
        ("decode", [120, 121, 119], "ok"),
        ("perplexity", [101, 101.1, 100.9], "REGRESSED"),
        ("perplexity", [100, 100, 100], "ok"),
        ("perplexity", [90, 91, 89], "ok"),
    ],
)
def test_verdicts(row, new, verdict, capsys):
    pairs = {row: ([100] * 3, new), "batch": ([1, 2], [1, 2])}
    assert compare.report(pairs, 0.03, 0.005) == (verdict == "REGRESSED")
    assert capsys.readouterr().out.splitlines()[1].endswith(verdict)


def test_an_unknown_revision_is_named(tmp_path):
    with pytest.raises(compare.CompareError, match="no-such-commit"):
        compare.export("no-such-commit", tmp_path / "old")
