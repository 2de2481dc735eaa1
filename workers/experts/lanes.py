"""Runs a step as two micro-batches, so that one attends while the other's rows are with the experts.

    attention:  A1  B1  A2  B2  A3 ...
    experts:        A1  B1  A2  B2 ...

A is ahead of B in every layer, and has the step's earlier rows. So B finds whatever A writes for it.
"""

from itertools import zip_longest
from typing import cast

from greenroom.kernels.backend import Backend, Capacity, Executor, Forward, Span
from greenroom.kernels.draft_ops import HeadBackend, Pass
from greenroom.kernels.parallel_ops import PausingExecutor
from greenroom.spec.sampling import TokenScores

_LEAST_ROWS = 4  # each half reads the weights again, which fewer rows do not make up for


def halves(spans: list[Span]) -> tuple[list[Span], list[Span]]:
    """About equal in rows. A span is cut only before its output rows, and not if it has guesses."""
    left = sum(count for _, _, count, _ in spans) // 2
    for index, (state, start, count, outputs) in enumerate(spans):
        if left < count:
            cut = 0 if state.num_guesses else min(left, count - outputs)
            if not cut:
                index += left > count // 2 or index == 0
                return spans[:index], spans[index:]
            rest = (state, start + cut, count - cut, outputs)
            return [*spans[:index], (state, start, cut, 0)], [rest, *spans[index + 1 :]]
        left -= count
    return spans, []


class Lanes:
    def __init__(self, backend: Backend, least_rows: int | None) -> None:
        self._backend = backend
        self._least_rows = least_rows or _LEAST_ROWS
        self._lanes: list[PausingExecutor] = []

    def compile(self, forward: Forward, capacity: Capacity) -> Executor:
        second = Pass(forward, capacity.max_rows, capacity.max_output_rows)
        self._first, others = cast(HeadBackend, self._backend).compile_with(forward, capacity, [second])
        self._lanes = [each for each in (self._first, *others) if isinstance(each, PausingExecutor)]
        return self._first

    def run(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        first, second = halves(spans)
        if not (self._lanes and second) or sum(count for _, _, count, _ in spans) < self._least_rows:
            return self._first.run(spans)
        one, other = self._lanes
        for _ in zip_longest(one.compute(first), other.compute(second)):
            pass
        (tokens, scores), (more_tokens, more_scores) = one.conclude(first), other.conclude(second)
        return tokens + more_tokens, scores | {len(tokens) + row: own for row, own in more_scores.items()}
