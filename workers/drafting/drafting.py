"""Runs a guesser for as long as its next pass is expected to save more time than it takes."""

import time

from greenroom.transport.messages import Prices
from greenroom.workers.drafting.chain import Chain, Guesser
from greenroom.workers.drafting.odds import Odds
from greenroom.workers.drafting.passes import Clock, PassCost, PassYield

_LEAST_GAIN = 0.05  # tokens for each chain. Estimates are not good enough to chase less
_LOOKAHEAD = 8  # passes


class Drafting:
    """A round's first pass is a kind of its own: it may read several tokens, or make all the guesses."""

    def __init__(self, guesser: Guesser, clock: Clock = time.perf_counter) -> None:
        self.odds = Odds()
        self._guesser = guesser
        self._clock = clock
        self._yields = PassYield(), PassYield()
        self._costs = PassCost(clock), PassCost(clock)

    def gain(self, count: int, prices: Prices, least_s: float = 0.0) -> float:
        """The tokens that a round of this many chains should gain, net of all costs. 0 if too few to try.

        A pass is known to take at least `least_s` for each chain.
        """
        if not (count and prices.token_s):
            return 0.0
        chains = min(count, self._guesser.most_chains)
        total, confidence = 0.0, 1.0
        for depth in range(_LOOKAHEAD):
            given, cost = self._yields[depth > 0], self._costs[depth > 0]
            seconds = max(least_s, cost.seconds(chains) / chains)
            gain = given.worth(confidence, prices.min_confidence) - seconds / prices.token_s
            if depth and gain <= 0:
                break
            total, confidence = total + gain, confidence * given.remaining
        if total > _LEAST_GAIN:
            return count * total
        self._yields[0].pass_up()
        return 0.0

    def grow(self, chains: list[Chain], prices: Prices, began: float) -> None:
        most, until = self._guesser.most_chains, began + prices.patience_s
        for first in range(0, len(chains), most):
            growing, is_later = chains[first : first + most], False
            self._yields[1].pass_up()  # in case none follows
            while growing:
                self._extend(growing, is_later)
                growing, is_later = self._worth_a_pass(growing, prices, until), True

    def _extend(self, chains: list[Chain], is_later: bool) -> None:
        began, counts = self._clock(), [len(chain.guesses) for chain in chains]
        self._guesser.extend(chains)
        for chain, count in zip(chains, counts, strict=True):
            self.odds.rate(chain)
            self._yields[is_later].observe(chain, count)
        self._costs[is_later].observe(len(chains), self._clock() - began)

    def _worth_a_pass(self, chains: list[Chain], prices: Prices, until: float) -> list[Chain]:
        """The surest chains, as many as gain the most."""
        floor, given, cost = prices.min_confidence, self._yields[1], self._costs[1]
        open_chains = [chain for chain in chains if chain.confidence > floor and chain.is_open]
        open_chains.sort(key=lambda chain: -chain.confidence)
        time_left, worth, best_gain, best_count = until - self._clock(), 0.0, 0.0, 0
        for count, chain in enumerate(open_chains, 1):
            worth += given.worth(chain.confidence, floor)
            if (seconds := cost.seconds(count)) > time_left:
                break
            if (gain := worth - seconds / prices.token_s) > best_gain:
                best_gain, best_count = gain, count
        return open_chains[:best_count]
