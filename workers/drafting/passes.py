"""What one more pass of a guesser is expected to give, and to take. Both are learned from its passes."""

import time
from collections import defaultdict
from collections.abc import Callable

from greenroom.workers.drafting.chain import Chain

_LEVELS = 10
_MEMORY = 400  # chains
_HOPES = (0.95, 0.75, 0.55, 0.35)  # never quite forgotten
_LEARNING_RATE = 0.15
_LARGEST_RISE = 1.5  # more than this is some other process taking the core
_LONGEST_LIFE = 1000

Clock = Callable[[], float]


class PassYield:
    """The confidences of the guesses that a pass adds to a chain, as shares of the chain's before it."""

    def __init__(self) -> None:
        self._chains = self._open = 0.0
        self._passed_up = 0
        self._counts, self._sums = [0.0] * _LEVELS, [0.0] * _LEVELS
        self._forget()

    @property
    def remaining(self) -> float:
        """The mean share that is left for a further pass to build on."""
        return self._open / self._chains

    def worth(self, confidence: float, floor: float) -> float:
        """The tokens that it is expected to give a chain, less the price of verifying them."""
        total = 0.0
        for count, shares in zip(self._counts, self._sums, strict=True):
            if (gain := confidence * shares - floor * count) > 0:
                total += gain
        return total / self._chains

    def observe(self, chain: Chain, first_new: int) -> None:
        self._passed_up = 0
        self._add(chain.chances[first_new:], is_open=len(chain.guesses) < chain.most)
        if self._chains > _MEMORY:
            self._forget()

    def pass_up(self) -> None:
        """Nothing is learned from a pass that is not made, so hope returns. The text may have changed."""
        self._passed_up += 1
        if self._passed_up % (_MEMORY // 4) == 0:
            self._forget()

    def _add(self, chances: list[float], is_open: bool) -> None:
        share = 1.0
        for chance in chances:
            share *= chance
            level = min(int(share * _LEVELS), _LEVELS - 1)
            self._counts[level] += 1
            self._sums[level] += share
        self._chains += 1
        self._open += share * is_open

    def _forget(self) -> None:
        self._chains, self._open = self._chains / 2, self._open / 2
        self._counts = [count / 2 for count in self._counts]
        self._sums = [shares / 2 for shares in self._sums]
        for hope in _HOPES:
            self._add([hope], is_open=True)


class Cost:
    """A time that is measured only while it is thought to be worth spending.

    So it lapses, and is then tried again: soon at first, since a cold start is slow, and in the end so
    seldom that the tries take a negligible share of the time.
    """

    def __init__(self, clock: Clock = time.perf_counter) -> None:
        self._clock = clock
        self._seconds = self._lapses_at = 0.0
        self._life = 1  # in times that a try takes

    @property
    def seconds(self) -> float:
        """0 while it is not known."""
        return self._seconds if self._clock() < self._lapses_at else 0.0

    def observe(self, seconds: float, units: int = 1) -> None:
        known, each = self._seconds, seconds / units
        if known and each * _LARGEST_RISE > known:
            each = known + _LEARNING_RATE * (min(each, _LARGEST_RISE * known) - known)
        self._life = min(2 * self._life, _LONGEST_LIFE)
        self._seconds, self._lapses_at = each, self._clock() + self._life * each * units


class PassCost:
    """By the number of chains. An untried number is hoped to cost what the next smaller one does."""

    def __init__(self, clock: Clock) -> None:
        self._costs: dict[int, Cost] = defaultdict(lambda: Cost(clock))

    def seconds(self, chains: int) -> float:
        while size := _rounded(chains):
            if seconds := self._costs[size].seconds:
                return seconds
            chains = size - 1
        return 0.0

    def observe(self, chains: int, seconds: float) -> None:
        self._costs[_rounded(chains)].observe(seconds)


def _rounded(count: int) -> int:
    """Down, to three significant bits."""
    spare = max(0, count.bit_length() - 3)
    return count >> spare << spare
