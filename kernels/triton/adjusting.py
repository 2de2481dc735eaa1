"""What is done to a row's logits before its token is drawn: bias, penalties, a grammar, `min_tokens`."""

import struct

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.drawing import load_float
from greenroom.kernels.triton.numerics import Pointer, Scalar, id_of
from greenroom.kernels.triton.ranking import best_key, launch_shape

# The row; the biases' place and count; the history's place and length; the prompt's length; the
# repetition, presence and frequency penalties; the mask's place or -1; barred tokens' place and count.
ADJUSTMENT = struct.Struct("<6i3f3i")
_WORDS = tl.constexpr(ADJUSTMENT.size // 4)


@triton.jit
def _add_biases(row: Pointer, pairs: Pointer, count: Scalar, LANES: tl.constexpr) -> None:
    for first in range(0, count, LANES):
        places = first + tl.arange(0, LANES)
        live = places < count
        ids = tl.load(pairs + 2 * places, live, 0)
        biases = tl.load(pairs + 2 * places + 1, live, 0).to(tl.float32, bitcast=True)
        tl.store(row + ids, tl.load(row + ids, live, 0.0) + biases, live)


@triton.jit
def _penalise(row: Pointer, history: Pointer, entry: Pointer, tally: Pointer, LANES: tl.constexpr) -> None:
    """A token's tally is 1 if the prompt has it, plus 2 for each time that it was generated."""
    length, prompt_length = tl.load(entry + 4), tl.load(entry + 5)
    repetition, presence, frequency = load_float(entry + 6), load_float(entry + 7), load_float(entry + 8)
    for first in range(0, length, LANES):
        places = first + tl.arange(0, LANES)
        live = places < length
        ids = tl.load(history + places, live, 0)
        tl.atomic_or(tally + ids, 1, live & (places < prompt_length), sem="relaxed")
        tl.atomic_add(tally + ids, 2, live & (places >= prompt_length), sem="relaxed")
    tl.debug_barrier()
    # Of all the lanes that hold one token, just one finds its tally. That also leaves every tally at zero.
    for first in range(0, length, LANES):
        live = first + tl.arange(0, LANES) < length
        ids = tl.load(history + first + tl.arange(0, LANES), live, 0)
        found = tl.atomic_and(tally + ids, 0, live, sem="relaxed")  # an exchange fails to compile for AMD
        mine, times = live & (found != 0), (found >> 1).to(tl.float32)
        logits = tl.load(row + ids, mine, 0.0)
        logits = tl.where(logits > 0, logits / repetition, logits * repetition)
        tl.store(row + ids, logits - (frequency * times + tl.where(times > 0, presence, 0.0)), mine)


@triton.jit
def _apply_mask(row: Pointer, mask: Pointer, vocab_size: Scalar, LANES: tl.constexpr) -> None:
    for first in range(0, vocab_size, LANES):
        ids = first + tl.arange(0, LANES)
        allowed = tl.load(mask + (ids >> 5), ids < vocab_size, -1) >> (ids & 31) & 1
        tl.store(row + ids, float("-inf"), allowed == 0)


@triton.jit
def _bar(row: Pointer, barred: Pointer, count: Scalar, vocab_size: Scalar, LANES: tl.constexpr) -> None:
    likeliest = id_of(best_key(row, vocab_size, LANES))
    tl.debug_barrier()
    for first in range(0, count, LANES):
        live = first + tl.arange(0, LANES) < count
        tl.store(row + tl.load(barred + first + tl.arange(0, LANES), live, 0), float("-inf"), live)
    tl.debug_barrier()
    nothing_left = tl.load(row + id_of(best_key(row, vocab_size, LANES))) == float("-inf")
    tl.debug_barrier()
    tl.store(row + likeliest, 0.0, nothing_left)  # a grammar that has ended outranks min_tokens


@triton.jit(do_not_specialize=["entries", "count"])
def _adjust_kernel(
    words: Pointer,
    entries: Scalar,
    count: Scalar,
    logits: Pointer,
    vocab_size: Scalar,
    tallies: Pointer,
    LANES: tl.constexpr,
) -> None:
    tally = tallies + tl.program_id(0).to(tl.int64) * vocab_size
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        entry = words + entries + index * _WORDS
        row = logits + tl.load(entry).to(tl.int64) * vocab_size
        # Each stage gives a token to a different thread, so each waits for the one before.
        _add_biases(row, words + tl.load(entry + 1), tl.load(entry + 2), LANES)
        tl.debug_barrier()
        _penalise(row, words + tl.load(entry + 3), entry, tally, LANES)
        tl.debug_barrier()
        if tl.load(entry + 9) >= 0:
            _apply_mask(row, words + tl.load(entry + 9), vocab_size, LANES)
        tl.debug_barrier()
        if tl.load(entry + 11) > 0:
            _bar(row, words + tl.load(entry + 10), tl.load(entry + 11), vocab_size, LANES)


def adjust(
    logits: torch.Tensor, tallies: torch.Tensor, words: torch.Tensor, entries: int, count: int
) -> None:
    """There are `count` ADJUSTMENTs at `entries`. `tallies` is zeros, a row for each program."""
    vocab_size = logits.shape[1]
    _adjust_kernel[max(1, min(count, len(tallies))),](
        words, entries, count, logits, vocab_size, tallies, **launch_shape(vocab_size)
    )
