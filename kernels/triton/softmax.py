"""Softmax attention in parts. A part is, for each query, (peak, weight, sums):

    peak = max(score)    weight = Σ 2^(score - peak)    sums = Σ 2^(score - peak) * value

A part over no keys changes no bit of what it is merged with.
"""

import math

import triton
import triton.language as tl

from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, dot

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that two empty parts merge without a NaN


@triton.jit
def empty_part(QUERIES: tl.constexpr, CHANNELS: tl.constexpr) -> Tile:
    peak, weight = tl.full((QUERIES,), NO_PEAK, tl.float32), tl.full((QUERIES,), 0.0, tl.float32)
    return peak, weight, tl.full((QUERIES, CHANNELS), 0.0, tl.float32)


@triton.jit
def extend(
    peak: Tile,
    weight: Tile,
    sums: Tile,
    queries: Tile,
    keys: Tile,
    values: Tile,
    visible: Tile,
    scale: Scalar,
) -> Tile:
    scores = dot(queries, tl.trans(keys), None) * (scale * LOG2_E)
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    sums = dot(shares.to(values.dtype), values, sums * decay[:, None])
    return new_peak, weight * decay + tl.sum(shares, 1), sums


@triton.jit
def merge(
    peak: Tile, weight: Tile, sums: Tile, later_peak: Tile, later_weight: Tile, later_sums: Tile
) -> Tile:
    new_peak = tl.maximum(peak, later_peak)
    own, other = tl.exp2(peak - new_peak), tl.exp2(later_peak - new_peak)
    return new_peak, weight * own + later_weight * other, sums * own[:, None] + later_sums * other[:, None]


@triton.jit
def log_weight(peak: Tile, weight: Tile) -> Tile:
    return (peak + tl.log2(weight)) * LN_2


@triton.jit
def normalise(peak: Tile, weight: Tile, sums: Tile, sinks: Pointer, heads: Tile) -> Tile:
    """A sink is one more score, with no value."""
    if sinks is not None:
        weight += tl.exp2(tl.load(sinks + heads) * LOG2_E - peak)
    return sums * (1 / weight)[:, None]
