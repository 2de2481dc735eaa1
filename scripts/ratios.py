"""The summary of interleaved pairs that the benchmarks share."""

import math
import statistics


def describe(ratios: list[float], baseline: str) -> str:
    """Their geometric mean, give or take two standard errors."""
    logs = [math.log(ratio) for ratio in ratios]
    mean, margin = statistics.mean(logs), 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    low, middle, high = (math.exp(mean + offset) for offset in (-margin, 0, margin))
    return f"{middle:.3f} of {baseline} (95%: {low:.3f} to {high:.3f}, {len(logs)} pairs)"
