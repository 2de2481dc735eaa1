"""When to ask for drafts. A speedup here is a round's tokens a second, over those of a plain step."""

WORTHWHILE = 1.05
_LEARNING_RATE = 0.1
_BEARABLE_LOSS = 0.0025  # of the engine's time, on rounds that keep losing
_LONGEST_PENALTY = 400  # steps
_OVERLAPPED_REST = 8  # steps. A learned source keeps steps from overlapping, even if it guesses nothing


class Pacing:
    """After a poor round, some steps go without one."""

    def __init__(self) -> None:
        self.speedup = 1.0  # of recent rounds
        self._rest = 0  # for the batch's size, so it ends sooner if the batch shrinks
        self._penalty = 0  # for time that was seen to be lost

    @property
    def is_resting(self) -> bool:
        return bool(self._rest or self._penalty)

    def skips(self, streams: int, costs_overlap: bool) -> bool:
        """Called once for each step that could have a round."""
        self._rest = min(self._rest, _rest(streams, costs_overlap))
        was_resting = self.is_resting
        self._rest, self._penalty = max(0, self._rest - 1), max(0, self._penalty - 1)
        return was_resting

    def observe(self, speedup: float) -> None:
        self.speedup += _LEARNING_RATE * (speedup - self.speedup)

    def rest(self, streams: int, costs_overlap: bool, speedup: float) -> None:
        self._rest = _rest(streams, costs_overlap)
        self._penalty = min(int(max(0.0, 1 / speedup - 1) / _BEARABLE_LOSS), _LONGEST_PENALTY)


def _rest(streams: int, costs_overlap: bool) -> int:
    """Drafting takes time for each stream. With this, it costs a batch what it costs a single stream."""
    return streams - 1 + _OVERLAPPED_REST * costs_overlap
