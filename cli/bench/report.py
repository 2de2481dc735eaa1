"""What was seen of each request, and the figures that sum up a run."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

PERCENTILES = (50, 90, 99)
LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2e": "End to end"}


@dataclass
class Outcome:
    """Times are seconds from the start of the run."""

    sent: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of the chunks that carried output
    prompt_tokens: int | None = None  # these three as the server reported them
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return len(self.arrivals) if self.completion_tokens is None else self.completion_tokens

    def latencies(self) -> dict[str, list[float]]:
        """In milliseconds. A chunk may hold several tokens, so TPOT counts tokens and ITL counts chunks."""
        first, later = self.arrivals[0], self.output_tokens - 1
        seconds = {
            "ttft": [first - self.sent],
            "tpot": [(self.ended - first) / later] if later > 0 else [],
            "itl": [after - before for before, after in itertools.pairwise(self.arrivals)],
            "e2e": [self.ended - self.sent],
        }
        return {name: [1000 * value for value in values] for name, values in seconds.items()}


def _distribution(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    points = {f"p{point}": float(np.percentile(values, point)) for point in PERCENTILES}
    return {"mean": float(np.mean(values)), **points, "max": max(values)}


def summarize(outcomes: list[Outcome], limits_ms: dict[str, float]) -> dict[str, Any]:
    """Failed requests take up time, but add nothing to throughput, goodput or the latencies."""
    duration = max(outcome.ended for outcome in outcomes) - min(outcome.sent for outcome in outcomes)
    done = [outcome for outcome in outcomes if outcome.error is None]
    latencies = [outcome.latencies() for outcome in done]
    good = sum(
        all(value <= limit for name, limit in limits_ms.items() for value in each[name]) for each in latencies
    )
    prompt_tokens = sum(outcome.prompt_tokens or 0 for outcome in done)
    output_tokens = sum(outcome.output_tokens for outcome in done)
    cached = [outcome.cached_tokens for outcome in done if outcome.cached_tokens is not None]
    goodput = {"limits_ms": limits_ms, "requests_per_s": good / duration, "share": good / len(outcomes)}
    return {
        "completed": len(done),
        "failed": len(outcomes) - len(done),
        "failures": dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common()),
        "without_usage": sum(outcome.completion_tokens is None for outcome in done),
        "duration_s": duration,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(cached) if cached else None,
        "output_tokens": output_tokens,
        "requests_per_s": len(done) / duration,
        "prompt_tokens_per_s": prompt_tokens / duration,
        "output_tokens_per_s": output_tokens / duration,
        "goodput": goodput if limits_ms else None,
        "latency_ms": {
            name: _distribution([value for each in latencies for value in each[name]]) for name in LATENCIES
        },
    }


def render(summary: dict[str, Any]) -> str:
    cached = "" if summary["cached_tokens"] is None else f", {summary['cached_tokens']:,} cached"
    lines = [
        f"Requests  {summary['completed']:,} completed and {summary['failed']:,} failed "
        f"in {summary['duration_s']:.2f} s, {summary['requests_per_s']:,.2f} a second",
        f"Prompt    {summary['prompt_tokens']:,} tokens{cached}, "
        f"{summary['prompt_tokens_per_s']:,.1f} a second",
        f"Output    {summary['output_tokens']:,} tokens, {summary['output_tokens_per_s']:,.1f} a second",
    ]
    if goodput := summary["goodput"]:
        limits = ", ".join(f"{name} {limit:g} ms" for name, limit in goodput["limits_ms"].items())
        lines.append(
            f"Goodput   {goodput['requests_per_s']:,.2f} requests a second; "
            f"{goodput['share']:.1%} met {limits}"
        )
    if rows := {LATENCIES[name]: row for name, row in summary["latency_ms"].items() if row}:
        lines += ["", f"{'ms':<10}" + "".join(f"{column:>11}" for column in rows["TTFT"])]
        lines += [f"{name:<10}" + "".join(f"{v:>11,.1f}" for v in row.values()) for name, row in rows.items()]
    if count := summary["without_usage"]:
        lines += [
            "",
            f"{count} replies had no usage: prompts are not counted, and a chunk counts as a token.",
        ]
    return "\n".join(lines)
