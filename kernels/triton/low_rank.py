"""Adds B(A x) to the rows that have an adapter, in two kernels.

There is a program for each tile of rows and each slot, which ends at once unless some row is that
slot's. So the grid follows the row count alone, as a graph needs. Tiles have one shape, and the inputs
are split at fixed places, so a row's result does not depend on the other rows.
"""

import torch
import triton
import triton.language as tl

from greenroom.kernels.lora_ops import GPU_RANK_STEP
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, dot

SPLIT = 1024  # inputs to a program. One for all of them would leave a decode step waiting on its loads
_ROWS, _INPUTS, _OUTPUTS = 32, 64, 128


@triton.jit
def _own_rows(row_slots: Pointer, num_rows: Scalar, ROWS: tl.constexpr) -> Tile:
    """This program's rows, and which of them are its slot's."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return rows.to(tl.int64), tl.load(row_slots + rows, rows < num_rows, -1) == tl.program_id(1)


@triton.jit(do_not_specialize=["num_rows"])
def _shrink_kernel(
    x: Pointer,
    x_stride: Scalar,
    num_rows: Scalar,
    row_slots: Pointer,
    ranks: Pointer,
    a: Pointer,
    inputs: Scalar,
    hidden: Pointer,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    rows, own = _own_rows(row_slots, num_rows, ROWS)
    slot, split = tl.program_id(1).to(tl.int64), tl.program_id(2) % SPLITS
    first_rank = tl.program_id(2) // SPLITS * RANKS
    if (tl.max(own.to(tl.int32), 0) == 0) | (first_rank >= tl.load(ranks + slot)):
        return
    own_ranks = first_rank + tl.arange(0, RANKS)
    sums = tl.full((ROWS, RANKS), 0.0, tl.float32)
    for first in range(split * SPLIT, tl.minimum(inputs, (split + 1) * SPLIT), INPUTS):
        places = (tl.multiple_of(first, INPUTS) + tl.arange(0, INPUTS))[None, :]
        values = tl.load(x + rows[:, None] * x_stride + places, own[:, None] & (places < inputs), 0.0)
        weights = tl.load(a + (slot * MAX_RANK + own_ranks[:, None]) * inputs + places, places < inputs, 0.0)
        sums = dot(values, tl.trans(weights), sums)
    tl.store(hidden + (rows[:, None] * SPLITS + split) * MAX_RANK + own_ranks[None, :], sums, own[:, None])


@triton.jit(do_not_specialize=["num_rows"])
def _expand_kernel(
    hidden: Pointer,
    num_rows: Scalar,
    row_slots: Pointer,
    ranks: Pointer,
    b: Pointer,
    outputs: Scalar,
    out: Pointer,
    out_stride: Scalar,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    rows, own = _own_rows(row_slots, num_rows, ROWS)
    slot = tl.program_id(1).to(tl.int64)
    rank = tl.load(ranks + slot)
    if (tl.max(own.to(tl.int32), 0) == 0) | (rank == 0):
        return
    columns = (tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    sums = tl.full((ROWS, OUTPUTS), 0.0, tl.float32)
    for first in range(0, rank, RANKS):
        own_ranks = first + tl.arange(0, RANKS)
        parts = hidden + rows[:, None] * SPLITS * MAX_RANK + own_ranks[None, :]
        values = tl.full((ROWS, RANKS), 0.0, tl.float32)
        for split in range(SPLITS):
            values += tl.load(parts + split * MAX_RANK, own[:, None], 0.0)
        sources = b + (slot * MAX_RANK + own_ranks[:, None]) * outputs + columns
        weights = tl.load(sources, columns < outputs, 0.0)
        sums = dot(values.to(weights.dtype), weights, sums)
    places, live = out + rows[:, None] * out_stride + columns, own[:, None] & (columns < outputs)
    tl.store(places, tl.load(places, live, 0.0).to(tl.float32) + sums, live)


def add_low_rank(
    x: torch.Tensor,
    hidden: torch.Tensor,
    out: torch.Tensor,
    *,
    row_slots: torch.Tensor,
    ranks: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
) -> None:
    """`a` is [slot][rank][inputs] and `b` [slot][rank][outputs]. `hidden` gets A x as [row][split][rank]."""
    (slots, max_rank, inputs), outputs = a.shape, out.shape[1]
    tiles, splits = triton.cdiv(len(x), _ROWS), triton.cdiv(inputs, SPLIT)
    shape = {"MAX_RANK": max_rank, "SPLITS": splits, "ROWS": _ROWS, "RANKS": GPU_RANK_STEP}
    _shrink_kernel[tiles, slots, splits * max_rank // GPU_RANK_STEP](
        x, x.stride(0), len(x), row_slots, ranks, a, inputs, hidden, SPLIT=SPLIT, INPUTS=_INPUTS, **shape
    )
    _expand_kernel[tiles, slots, triton.cdiv(outputs, _OUTPUTS)](
        hidden, len(x), row_slots, ranks, b, outputs, out, out.stride(0), OUTPUTS=_OUTPUTS, **shape
    )
