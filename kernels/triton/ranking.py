"""Passes over one row of logits, by one program. Tokens are compared by `rank_key`, so none tie."""

import triton
import triton.language as tl

from greenroom.kernels.triton.numerics import HIGHEST_KEY, LOWEST_KEY, Pointer, Scalar, Tile, rank_key


def launch_shape(vocab_size: int) -> dict[str, int]:
    """At least a lane for each thread, which atomics need."""
    lanes = min(4096, max(512, triton.next_power_of_2(vocab_size)))
    return {"LANES": lanes, "num_warps": lanes // 256, "num_stages": 1}


@triton.jit
def read_run(row: Pointer, first: Scalar, vocab_size: Scalar, LANES: tl.constexpr) -> Tile:
    """Ids, their logits and their keys. Past the vocabulary those are -infinity and LOWEST_KEY."""
    ids = first + tl.arange(0, LANES)
    live = ids < vocab_size
    logits = tl.where(live, tl.load(row + ids, live, 0.0).to(tl.float32), float("-inf"))
    return ids, logits, tl.where(live, rank_key(logits, ids), LOWEST_KEY)


@triton.jit
def best_of_lanes(row: Pointer, ceiling: Scalar, vocab_size: Scalar, LANES: tl.constexpr) -> Tile:
    """In each lane, the best key below the ceiling."""
    best = tl.full((LANES,), LOWEST_KEY, tl.int64)
    for first in range(0, vocab_size, LANES):
        _ids, _logits, keys = read_run(row, first, vocab_size, LANES)
        best = tl.maximum(best, tl.where(keys < ceiling, keys, LOWEST_KEY))
    return best


@triton.jit
def best_key(row: Pointer, vocab_size: Scalar, LANES: tl.constexpr) -> Scalar:
    return tl.max(best_of_lanes(row, HIGHEST_KEY, vocab_size, LANES), 0)


@triton.jit
def census(row: Pointer, floor: Scalar, vocab_size: Scalar, LANES: tl.constexpr) -> Scalar:
    """How many keys reach the floor, the least that does, and the best that does not."""
    counts = tl.full((LANES,), 0, tl.int32)
    above, below = tl.full((LANES,), HIGHEST_KEY, tl.int64), tl.full((LANES,), LOWEST_KEY, tl.int64)
    for first in range(0, vocab_size, LANES):
        _ids, _logits, keys = read_run(row, first, vocab_size, LANES)
        reaches = keys >= floor
        counts += reaches.to(tl.int32)
        above = tl.minimum(above, tl.where(reaches, keys, HIGHEST_KEY))
        below = tl.maximum(below, tl.where(reaches, LOWEST_KEY, keys))
    return tl.sum(counts, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def kth_key(row: Pointer, k: Scalar, lanes: Tile, vocab_size: Scalar, LANES: tl.constexpr) -> Scalar:
    """By bisection. `lanes` is `best_of_lanes`, and k is at most the vocabulary's size."""
    # The k-th best of the lanes is a lower bound, found without reading memory. Unless two of the k
    # best share a lane it is also the answer, and one pass shows that.
    best = tl.max(lanes, 0)
    low, high = tl.full((), LOWEST_KEY + 1, tl.int64), best
    while low < high:
        middle = (low + high + 1) >> 1
        count = tl.sum((lanes >= middle).to(tl.int32), 0)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count == k, low, tl.where(count > k, high, middle - 1))
    high, guess = best, low
    while low < high:
        reaching, above, below = census(row, guess, vocab_size, LANES)
        low = tl.where(reaching >= k, above, low)
        high = tl.where(reaching == k, low, tl.where(reaching > k, high, below))
        guess = (low + high + 1) >> 1
    return low


@triton.jit
def mass_from(
    row: Pointer,
    floor: Scalar,
    peak: Scalar,
    sharpness: Scalar,
    least: Scalar,
    vocab_size: Scalar,
    LANES: tl.constexpr,
) -> Scalar:
    """Σ exp(sharpness * (logit - peak)), over keys that reach the floor and exponents that reach `least`."""
    sums = tl.full((LANES,), 0.0, tl.float32)
    for first in range(0, vocab_size, LANES):
        _ids, logits, keys = read_run(row, first, vocab_size, LANES)
        exponents = (logits - peak) * sharpness
        sums += tl.where((keys >= floor) & (exponents >= least), tl.exp(exponents), 0.0)
    return tl.sum(sums, 0)
