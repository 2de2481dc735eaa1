"""The fewest engines that hold the targets, found by simulating. More engines are taken never to hurt."""

from collections.abc import Callable
from typing import NamedTuple

from greenroom.spec.topology import Role

_PREFILL_SHARES = (0.5, 0.75, 0.25)
# From one split to those with an engine fewer, as changes to the prefill and decode pools.
_MOVES = ((-1, 0), (0, -1), (1, -2), (-2, 1))

Counts = dict[Role, int]


class Verdict(NamedTuple):
    holds: bool
    has_spares: bool  # each pool has an engine that got no work, so larger ones would do no better


class Search:
    def __init__(self, attempt: Callable[[Counts], Verdict], most: int) -> None:
        self._attempt = attempt
        self._most = most
        self._verdicts: dict[tuple[tuple[Role, int], ...], Verdict] = {}

    def replicas(self) -> Counts | None:
        return self._least(lambda total: {"both": total}, 1, self._most)

    def pools(self) -> Counts | None:
        """Tries a few ratios, and then moves single engines. It may miss a narrow optimum."""
        best: Counts | None = None
        for share in _PREFILL_SHARES:

            def split(total: int, share: float = share) -> Counts:
                prefill = min(total - 1, max(1, round(share * total)))
                return {"prefill": prefill, "decode": total - prefill}

            if best is None:
                best = self._least(split, 2, self._most)
            elif (fewer := sum(best.values()) - 1) >= 2 and self._verdict(split(fewer)).holds:
                best = self._between(split, 1, fewer)
        while best and (smaller := self._smaller(best)):
            best = smaller
        return best

    def _smaller(self, counts: Counts) -> Counts | None:
        for prefill, decode in _MOVES:
            other: Counts = {"prefill": counts["prefill"] + prefill, "decode": counts["decode"] + decode}
            if min(other.values()) >= 1 and self._verdict(other).holds:
                return other
        return None

    def _least(self, layout: Callable[[int], Counts], first: int, last: int) -> Counts | None:
        too_few, total = first - 1, first
        while too_few < last:
            if (verdict := self._verdict(layout(total))).holds:
                return self._between(layout, too_few, total)
            if verdict.has_spares:
                break
            too_few, total = total, min(last, 2 * total)
        return None

    def _between(self, layout: Callable[[int], Counts], too_few: int, enough: int) -> Counts:
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if self._verdict(layout(middle)).holds else (middle, enough)
        return layout(enough)

    def _verdict(self, counts: Counts) -> Verdict:
        if (key := tuple(counts.items())) not in self._verdicts:
            self._verdicts[key] = self._attempt(counts)
        return self._verdicts[key]
