"""The figures of a simulated run. Those that `greenroom bench` has too go by the same names."""

from array import array
from typing import Any, get_args

import msgspec
import numpy as np

from greenroom.cli.bench.report import PERCENTILES
from greenroom.cli.simulate.clients import Clients, Targets
from greenroom.cli.simulate.cluster import Cluster, Life
from greenroom.spec.topology import Role

_COUNTS = (
    "completed",
    "failed",
    "prompt_tokens",
    "cached_tokens",
    "computed_tokens",
    "transferred_tokens",
    "disaggregated",
    "preemptions",
)


def summarize(clients: Clients, cluster: Cluster, targets: Targets, duration_s: float) -> dict[str, Any]:
    counts = {name: clients.tally[name] for name in _COUNTS}
    output_tokens = len(clients.ttfts) + len(clients.itls)
    latencies = {"ttft": (clients.ttfts, targets.ttft_s), "itl": (clients.itls, targets.itl_s)}
    by_role = {role: [life for life in cluster.lives if life.role == role] for role in get_args(Role)}
    return counts | {
        "is_whole": clients.is_done,
        "missed": clients.missed,
        "duration_s": duration_s,
        "output_tokens": output_tokens,
        "requests_per_s": counts["completed"] / duration_s,
        "prompt_tokens_per_s": counts["prompt_tokens"] / duration_s,
        "output_tokens_per_s": output_tokens / duration_s,
        "latency_ms": {name: _distribution(values) for name, (values, _) in latencies.items()},
        "within_target": {
            name: float(np.mean(np.asarray(values) <= target_s)) if values else None
            for name, (values, target_s) in latencies.items()
        },
        "engines": {role: _pool(some, duration_s) for role, some in by_role.items() if some},
        "timeline": [{"at_s": at, **msgspec.structs.asdict(row)} for at, row in cluster.timeline],
    }


def _distribution(seconds: "array[float]") -> dict[str, float] | None:
    if not seconds:
        return None
    values = 1000 * np.asarray(seconds)
    points = zip(PERCENTILES, np.percentile(values, PERCENTILES).tolist(), strict=True)
    return {"mean": float(values.mean()), **{f"p{at}": ms for at, ms in points}, "max": float(values.max())}


def _pool(lives: list[Life], duration_s: float) -> dict[str, float]:
    engine_s = sum((life.ended or duration_s) - life.began for life in lives)
    return {
        "count": round(engine_s / duration_s, 2),  # the mean, if the planner changed it
        "busy": min(1.0, sum(life.busy_s for life in lives) / engine_s) if engine_s else 0.0,
        "unused": sum(not life.busy_s for life in lives),
    }
