"""How long a tier's reads take. Each figure is the best of the last few, since one may be a hiccup."""

import math
from collections import deque

_REMEASURE_S = 30.0  # a tier that was too slow is then tried again
_TRIFLING_S = 0.005  # a read this short is not worth deciding about
_MOST_LATE_READS, _HITS_TIMED, _MISSES_TIMED = 2, 2, 3


class ReadSpeed:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._hit_at = self._read_at = -math.inf
        self._misses_s = deque([0.0], _MISSES_TIMED)  # what any read costs, whatever its length
        self._blocks_s = deque([0.0], _HITS_TIMED)  # what each block adds
        self._num_late = 0

    def is_slower_than(self, recompute_s: float | None, blocks: int, now: float) -> bool:
        if now - self._read_at > _REMEASURE_S:
            return False
        if self._num_late >= _MOST_LATE_READS:
            return True
        block_s = min(self._blocks_s) if now - self._hit_at <= _REMEASURE_S else 0.0
        read_s = min(self._misses_s) + blocks * block_s
        return recompute_s is not None and read_s > max(blocks * recompute_s, _TRIFLING_S)

    def observe(self, blocks: int | None, seconds: float, now: float) -> None:
        """`blocks` is None if the read failed."""
        self._read_at = now
        self._num_late = self._num_late + 1 if seconds >= self._timeout_s else 0
        if blocks:
            self._blocks_s.append(max(0.0, seconds - min(self._misses_s)) / blocks)
            self._hit_at = now
            if seconds < min(self._misses_s):  # the tier has recovered
                self._misses_s.append(seconds)
        elif blocks == 0:
            self._misses_s.append(seconds)
