"""Measures, for the planner, the work and the latencies of the engines of each role."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from greenroom.actors.router.engine import Engine
from greenroom.spec.topology import Role
from greenroom.transport.messages import EngineStats, LoadReport, PoolLoad

_MOST_SAMPLES = 8192  # the latest
_MOST_REPORTED = 256


@dataclass(slots=True)
class _Sums:
    steps: int = 0
    busy_s: float = 0.0
    sequence_s: float = 0.0
    room_s: float = 0.0
    backlog_s: float = 0.0
    quickest_s: float | None = None
    first_tokens: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_MOST_SAMPLES))
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=_MOST_SAMPLES))


class Meter:
    def __init__(self, now: float) -> None:
        self._since = now
        self._sums: dict[Role, _Sums] = defaultdict(_Sums)

    def add_steps(self, engine: Engine, stats: EngineStats, gap_s: float) -> None:
        """`gap_s` is how long a stream waited for a token that these steps gave it, or 0."""
        sums, seconds = self._sums[engine.status.role], stats.model_s + stats.between_steps_s
        sequences = stats.num_running + stats.num_waiting
        sums.steps += stats.steps
        sums.busy_s += seconds
        sums.sequence_s += seconds * sequences
        share = max(1 / engine.status.max_sequences, stats.kv_usage / max(1, stats.num_running))
        sums.room_s += seconds * sequences * share
        if gap_s:
            sums.gaps.append(gap_s)
            if stats.steps == 1 and (sums.quickest_s is None or seconds < sums.quickest_s):
                sums.quickest_s = seconds

    def add_first_token(self, engine: Engine, seconds: float, wait_s: float) -> None:
        """`wait_s` is the estimate of its wait behind other prompts."""
        wait_s = min(wait_s, seconds)
        self._sums[engine.status.role].first_tokens.append((wait_s, seconds - wait_s))

    def report(self, engines: Iterable[Engine], now: float) -> LoadReport:
        states = {}
        for engine in engines:
            states[engine.status.name] = engine.status.role, engine.state
            self._sums[engine.status.role].backlog_s += engine.backlog_tokens * engine.stats.token_s
        seconds = max(now - self._since, 1e-3)
        pools = {
            role: PoolLoad(
                sums.busy_s / seconds,
                sums.steps / seconds,
                sums.quickest_s,
                sums.sequence_s / seconds,
                sums.room_s / seconds,
                sums.backlog_s,
                _ninetieth([wait_s + own_s for wait_s, own_s in sums.first_tokens]),
                _ninetieth(sums.gaps),
                list(sums.first_tokens)[:: 1 + len(sums.first_tokens) // _MOST_REPORTED],
            )
            for role, sums in self._sums.items()
        }
        self._since = now
        self._sums.clear()
        return LoadReport(pools, states)


def _ninetieth(samples: Collection[float]) -> float | None:
    return sorted(samples)[int(0.9 * len(samples))] if samples else None
