"""Choosing each row's token, and scoring it. Nothing is sorted."""

import struct

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.numerics import HIGHEST_KEY, LOWEST_KEY, Pointer, Scalar, Tile, id_of, rank_key
from greenroom.kernels.triton.ranking import (
    best_key,
    best_of_lanes,
    census,
    kth_key,
    launch_shape,
    mass_from,
    read_run,
)
from greenroom.spec.sampling import MAX_ALTERNATIVES

# The position's noise key; the prompt's token or -1; 1 / temperature or 0; top-k or 0; top-p; log(min-p).
DRAW = struct.Struct("<Qififf")
SCORE = struct.Struct("<ii")  # the row, and how many alternatives
SCORE_RESULT_WORDS = 2 + 2 * MAX_ALTERNATIVES  # rank, log-probability, then the same pair with ids
_DRAW_WORDS, _RESULT_WORDS = tl.constexpr(DRAW.size // 4), tl.constexpr(SCORE_RESULT_WORDS)


@triton.jit
def load_float(word: Pointer) -> Scalar:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x: Tile) -> Tile:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def gumbel_noise(ids: Tile, key: Pointer) -> Tile:
    """As kernels/noise.py defines it, in 32 bits."""
    low, high = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    words = _mix(_mix(ids.to(tl.uint32) ^ low) + high)
    u = (words.to(tl.float32) + 0.5) * 2.3283064365386963e-10
    rest = ((words ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.3283064365386963e-10
    # The winners have a small u, whose digits 1 - u would lose. There -log(1 - u) is a series.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 0.0625, series, -tl.log(rest)))


@triton.jit
def _race(
    row: Pointer,
    floor: Scalar,
    peak: Scalar,
    sharpness: Scalar,
    least: Scalar,
    key: Pointer,
    vocab_size: Scalar,
    LANES: tl.constexpr,
) -> Scalar:
    """Gumbel-max among the tokens that `mass_from` would count."""
    best = tl.full((LANES,), LOWEST_KEY, tl.int64)
    for first in range(0, vocab_size, LANES):
        ids, logits, keys = read_run(row, first, vocab_size, LANES)
        exponents = (logits - peak) * sharpness
        entrants = rank_key(exponents + gumbel_noise(ids, key), ids)
        best = tl.maximum(best, tl.where((keys >= floor) & (exponents >= least), entrants, LOWEST_KEY))
    return id_of(tl.max(best, 0))


@triton.jit
def _draw_kernel(
    draws: Pointer, logits: Pointer, vocab_size: Scalar, out: Pointer, LANES: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, draw = logits + index * vocab_size, draws + index * _DRAW_WORDS
    token = tl.load(draw + 2)
    if token < 0:
        lanes = best_of_lanes(row, HIGHEST_KEY, vocab_size, LANES)
        likeliest = id_of(tl.max(lanes, 0))
        token = likeliest
        peak, sharpness = tl.load(row + likeliest), load_float(draw + 3)
        if (sharpness > 0) & (tl.abs(peak) < float("inf")):
            top_k, top_p, least = tl.load(draw + 4), load_float(draw + 5), load_float(draw + 6)
            floor = tl.full((), LOWEST_KEY + 1, tl.int64)
            if top_k > 0:
                floor = kth_key(row, top_k, lanes, vocab_size, LANES)
            token = _race(row, floor, peak, sharpness, least, draw, vocab_size, LANES)
            # The nucleus is never found. A winner outside it is out with all below it, and the race is
            # run again with the same noise. The first winner inside is the one that the nucleus gives.
            if (top_p < 1) & (token != likeliest):
                nucleus = top_p * mass_from(row, floor, peak, sharpness, least, vocab_size, LANES)
                unsure = token != likeliest
                while unsure:
                    floor = rank_key(tl.load(row + token), token) + 1
                    unsure = mass_from(row, floor, peak, sharpness, least, vocab_size, LANES) >= nucleus
                    if unsure:
                        token = _race(row, floor, peak, sharpness, least, draw, vocab_size, LANES)
                        unsure = token != likeliest
    tl.store(out + index, token)


def draw(logits: torch.Tensor, out: torch.Tensor, draws: torch.Tensor) -> None:
    """`draws` holds a DRAW for each row."""
    rows, vocab_size = logits.shape
    _draw_kernel[rows,](draws, logits, vocab_size, out, **launch_shape(vocab_size))


@triton.jit
def _score_kernel(
    entries: Pointer, logits: Pointer, vocab_size: Scalar, tokens: Pointer, out: Pointer, LANES: tl.constexpr
) -> None:
    entry, result = entries + 2 * tl.program_id(0), out + tl.program_id(0) * _RESULT_WORDS
    index = tl.load(entry).to(tl.int64)
    row, token = logits + index * vocab_size, tl.load(tokens + index)
    key = best_key(row, vocab_size, LANES)
    peak = tl.load(row + id_of(key)).to(tl.float32)
    log_total = tl.log(mass_from(row, LOWEST_KEY, peak, 1.0, float("-inf"), vocab_size, LANES))
    logit = tl.load(row + token).to(tl.float32)
    rank, _above, _below = census(row, rank_key(logit, token), vocab_size, LANES)
    tl.store(result, rank)
    tl.store(result + 1, (logit - peak - log_total).to(tl.int32, bitcast=True))
    for place in range(tl.load(entry + 1)):
        if place > 0:
            key = tl.max(best_of_lanes(row, key, vocab_size, LANES), 0)
        other = tl.load(row + id_of(key)).to(tl.float32)
        tl.store(result + 2 + 2 * place, id_of(key))
        tl.store(result + 3 + 2 * place, (other - peak - log_total).to(tl.int32, bitcast=True))


def score(logits: torch.Tensor, tokens: torch.Tensor, out: torch.Tensor, entries: torch.Tensor) -> None:
    """`entries` holds a SCORE for each row of `out`."""
    vocab_size = logits.shape[1]
    _score_kernel[len(out),](entries, logits, vocab_size, tokens, out, **launch_shape(vocab_size))
