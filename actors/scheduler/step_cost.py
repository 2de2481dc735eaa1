"""How a decode step's time grows with its rows, learned from the steps themselves."""

import math

# Both are hopeful, since only rows that get tried are measured.
_CPU_PRIORS = [0.1, 0.2, 0.3, 0.5] + [0.7] * 28
_GPU_PRIORS = [0.1] * 5 + _CPU_PRIORS
_LEARNING_RATE = 0.15
_TRACKING_RATE = 0.3
_FORGETTING = 0.004  # a range of rows that once looked dear is tried again in time
_LARGEST_SURPRISE = 0.3  # more than this, as a log ratio, is some other process taking the core


class StepCost:
    """Between 2^i and 2^(i+1) rows, time grows as rows^exponent[i].

    The exponent is near 0 while a step is bound by reading weights, and near 1 once it is bound by
    arithmetic. Only the ratio of consecutive steps over the same streams is used, which cancels
    out both the context's length and the machine's drift.
    """

    def __init__(self, is_on_gpu: bool = False) -> None:
        self._priors = _GPU_PRIORS if is_on_gpu else _CPU_PRIORS
        self._exponents = list(self._priors)
        self._one_row_s = 0.0
        self._last: tuple[int, int, float] | None = None

    def exponent(self, rows: int) -> float:
        return self._exponents[rows.bit_length() - 1]

    def growth(self, rows: int) -> float:
        """The time of rows + 1 over the time of `rows`."""
        return math.pow(1 + 1 / rows, self.exponent(rows))

    def seconds(self, rows: int) -> float:
        """Going by the latest steps. 0 before the first."""
        return self._one_row_s * self._relative(rows)

    def observe(self, streams: int, rows: int, seconds: float) -> None:
        self._learn_exponents(streams, rows, seconds)
        known, seen = self._one_row_s, seconds / self._relative(rows)
        self._one_row_s = known + _TRACKING_RATE * (min(seen, 2 * known) - known) if known else seen

    def _relative(self, rows: int) -> float:
        octave = rows.bit_length() - 1
        return math.pow(2, sum(self._exponents[:octave])) * math.pow(
            rows / 2**octave, self._exponents[octave]
        )

    def _learn_exponents(self, streams: int, rows: int, seconds: float) -> None:
        last, self._last = self._last, (streams, rows, seconds)
        octave = rows.bit_length() - 1
        self._exponents[octave] += _FORGETTING * (self._priors[octave] - self._exponents[octave])
        if last is None or last[0] != streams or last[1] == rows or min(last[2], seconds) <= 0:
            return
        (few, quick), (many, slow) = sorted([last[1:], (rows, seconds)])
        # How much of each octave lies between the two row counts, as a log ratio.
        shares = {
            octave: math.log(min(many, 2 << octave) / max(few, 1 << octave))
            for octave in range(few.bit_length() - 1, many.bit_length())
        }
        surprise = math.log(slow / quick) - sum(self._exponents[o] * share for o, share in shares.items())
        surprise = max(-_LARGEST_SURPRISE, min(_LARGEST_SURPRISE, surprise))
        nudge = _LEARNING_RATE * surprise / (0.1 + sum(share * share for share in shares.values()))
        for octave, share in shares.items():
            self._exponents[octave] = max(0.0, min(1.0, self._exponents[octave] + nudge * share))
