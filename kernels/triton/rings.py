"""The kernels of drafting heads: rows that outlast a step, and a small vocabulary spread to the model's."""

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.numerics import Pointer, Scalar, row_tile, tile_places


@triton.jit(do_not_specialize=["num_rows"])
def _remember_kernel(
    x: Pointer,
    x_stride: Scalar,
    slots: Pointer,
    positions: Pointer,
    ends: Pointer,
    ring: Pointer,
    length: Scalar,
    num_rows: Scalar,
    width: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, live = tile_places(num_rows, width, ROWS, COLUMNS)
    exists = rows < num_rows
    slot, position = tl.load(slots + rows, exists, -1).to(tl.int64), tl.load(positions + rows, exists, 0)
    # An earlier row would race with a later one for its place.
    live &= (slot >= 0) & (position + length >= tl.load(ends + rows, exists, 0))
    values = tl.load(x + rows * x_stride + columns, live, 0.0).to(tl.float32)
    tl.store(ring + (slot * length + position % length) * width + columns, values, live)


def remember(
    x: torch.Tensor, *, ring: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor, ends: torch.Tensor
) -> None:
    """`ends` has the position after each row's span. A padding row's slot is -1."""
    grid, tile = row_tile(*x.shape)
    _remember_kernel[grid](x, x.stride(0), slots, positions, ends, ring, ring.shape[1], *x.shape, **tile)


@triton.jit(do_not_specialize=["num_rows", "offset"])
def _recall_kernel(
    own: Pointer,
    own_stride: Scalar,
    slots: Pointer,
    positions: Pointer,
    starts: Pointer,
    ends: Pointer,
    firsts: Pointer,
    offset: Scalar,
    ring: Pointer,
    length: Scalar,
    out: Pointer,
    num_rows: Scalar,
    width: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, live = tile_places(num_rows, width, ROWS, COLUMNS)
    exists = rows < num_rows
    slot = tl.load(slots + rows, exists, -1).to(tl.int64)
    wanted = tl.load(positions + rows, exists, 0) + offset
    is_kept = (slot >= 0) & (wanted >= tl.load(firsts + rows, exists, 0))
    values = tl.load(ring + (slot * length + wanted % length) * width + columns, live & is_kept, 0.0)
    if own is not None:
        is_own = (wanted >= tl.load(starts + rows, exists, 0)) & (wanted < tl.load(ends + rows, exists, 0))
        fresh = tl.load(own + (rows + offset) * own_stride + columns, live & is_own, 0.0)
        values = tl.where(is_own, fresh.to(tl.float32), values)
    tl.store(out + rows * width + columns, values, live)


def recall(
    out: torch.Tensor,
    own: torch.Tensor | None = None,
    *,
    ring: torch.Tensor,
    offset: int,
    slots: torch.Tensor,
    positions: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    firsts: torch.Tensor,
) -> None:
    """`firsts` has each row's `first_remembered`. A padding row's span is empty."""
    grid, tile = row_tile(*out.shape)
    _recall_kernel[grid](
        *(own, 0 if own is None else own.stride(0), slots, positions, starts, ends, firsts, offset),
        *(ring, ring.shape[1], out, *out.shape),
        **tile,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _spread_kernel(
    x: Pointer,
    x_stride: Scalar,
    sources: Pointer,
    out: Pointer,
    num_rows: Scalar,
    width: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, live = tile_places(num_rows, width, ROWS, COLUMNS)
    source = tl.load(sources + columns, columns < width, -1)
    values = tl.load(x + rows * x_stride + source, live & (source >= 0), 0.0).to(tl.float32)
    tl.store(out + rows * width + columns, tl.where(source >= 0, values, float("-inf")), live)


def spread(x: torch.Tensor, out: torch.Tensor, *, sources: torch.Tensor) -> None:
    """Column i of `out` is column sources[i] of x, or minus infinity where that is -1."""
    grid, tile = row_tile(*out.shape)
    _spread_kernel[grid](x, x.stride(0), sources, out, *out.shape, **tile)
