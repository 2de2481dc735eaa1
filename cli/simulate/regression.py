"""Fits the costs of a step to timed ones."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from greenroom.cli.simulate.costs import Curve, Shape, StepCosts

Floats = NDArray[np.float64]
_FOLDS = 5
_LEAST_S = 1e-9


class Timing(NamedTuple):
    shape: Shape
    seconds: float


class Errors(NamedTuple):
    """Relative, on steps that the fit had not seen."""

    median: float
    p90: float
    total: float  # of their sum, with its sign


def fit_steps(timings: list[Timing]) -> StepCosts:
    """Time is a rising line through knots, so it can bend either way.

    It is level while the weights' bandwidth is the limit, and grows more slowly as tiles fill.
    """
    row_knots = _knots(max(2, *(each.shape.rows for each in timings)), 2)
    output_knots = _knots(max(2, *(each.shape.output_rows for each in timings)), 4)
    rows, outputs, context, pairs = np.array([each.shape for each in timings], float).T
    terms = np.column_stack([*_ramps(rows, row_knots), *_ramps(outputs, output_knots), context, pairs])
    seconds = expected = np.maximum([each.seconds for each in timings], _LEAST_S)
    # Errors are relative to the fitted time. By the measured one, slow steps would count too little.
    for _ in range(3):
        rises = _nonnegative(terms / expected[:, None], seconds / expected)
        expected = np.maximum(terms @ rises, _LEAST_S)
    rises[0] = max(rises[0], _LEAST_S)
    *curves, context_s, pair_s = rises.tolist()
    split = len(row_knots)
    return StepCosts(
        _curve(row_knots, curves[:split]), _curve(output_knots, curves[split:]), context_s, pair_s
    )


def held_out_errors(timings: list[Timing]) -> Errors:
    pairs = []
    for fold in range(_FOLDS):
        costs = fit_steps([each for index, each in enumerate(timings) if index % _FOLDS != fold])
        pairs += [(costs.seconds(shape), max(seconds, _LEAST_S)) for shape, seconds in timings[fold::_FOLDS]]
    fitted, measured = np.array(pairs).T
    median, p90 = np.percentile(abs(fitted / measured - 1), (50, 90))
    return Errors(float(median), float(p90), float(fitted.sum() / measured.sum() - 1))


def _knots(most: int, factor: int) -> list[int]:
    """The last stretch is never short, since larger steps are reckoned by its slope."""
    return [1, *(knot for power in range(1, 32) if (knot := factor**power) * 1.5 <= most), most]


def _ramps(counts: Floats, knots: list[int]) -> list[Floats]:
    """How far each count has come from one knot to the next."""
    return [np.clip((counts - low) / (high - low), 0, 1) for low, high in pairwise([0, *knots])]


def _curve(knots: list[int], rises: list[float]) -> Curve:
    return tuple(zip(knots, accumulate(rises), strict=True))


def _nonnegative(terms: Floats, targets: Floats) -> Floats:
    """Least squares with no negative weight, by Lawson and Hanson's active sets."""
    scales = np.maximum(np.linalg.norm(terms, axis=0), 1e-300)
    terms, size = terms / scales, len(scales)
    weights, is_free = np.zeros(size), np.zeros(size, bool)
    for _ in range(3 * size):
        gains = np.where(is_free, 0, terms.T @ (targets - terms @ weights))
        if gains.max() < 1e-9:
            break
        is_free[gains.argmax()] = True
        while True:
            best = np.zeros(size)
            best[is_free] = np.linalg.lstsq(terms[:, is_free], targets, rcond=None)[0]
            if not (negative := best < 0).any():
                break
            weights += (best - weights) * (weights[negative] / (weights - best)[negative]).min()
            is_free &= weights > 1e-12
        weights = best
    return np.asarray(weights / scales)
