"""The summary of interleaved pairs that the benchmarks share."""

import math
import statistics


def interval(ratios: list[float]) -> tuple[float, float, float]:
    """Their geometric mean, give or take two standard errors."""
    logs = [math.log(ratio) for ratio in ratios]
    mean, margin = statistics.mean(logs), 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean - margin), math.exp(mean), math.exp(mean + margin)


def describe(ratios: list[float], baseline: str) -> str:
    low, middle, high = interval(ratios)
    return f"{middle:.3f} of {baseline} (95%: {low:.3f} to {high:.3f}, {len(ratios)} pairs)"
