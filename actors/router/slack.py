"""How near recent latencies have come to their target."""

from collections import deque

WINDOW_S = 10.0
_MOST_SAMPLES = 512
_LEAST_PRESSURE, _MOST_PRESSURE = 0.5, 2.0  # so that neither latency is ever worth nothing


class Slack:
    def __init__(self, target_s: float) -> None:
        self._target_s = target_s
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MOST_SAMPLES)

    def observe(self, now: float, seconds: float) -> None:
        self._samples.append((now, seconds))

    def recent_s(self, now: float, quantile: float) -> float:
        recent = sorted(seconds for at, seconds in self._samples if now - at <= WINDOW_S)
        return recent[int(quantile * len(recent))] if recent else 0.0

    def pressure(self, now: float) -> float:
        """What a second of this latency weighs: 1 at the target, more beyond it."""
        return min(_MOST_PRESSURE, max(_LEAST_PRESSURE, self.recent_s(now, 0.9) / self._target_s))
