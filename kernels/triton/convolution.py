"""The short causal convolution, and the rings in which blocks keep their latest rows."""

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.cache import LayerCache, block_stride, layer_memory
from greenroom.kernels.triton.numerics import Pointer, Scalar, row_tile, tile_places


@triton.jit(do_not_specialize=["num_rows"])
def _convolve_kernel(
    x: Pointer,
    x_stride: Scalar,
    kernel: Pointer,
    positions: Pointer,
    starts: Pointer,
    table_starts: Pointer,
    words: Pointer,
    address: Pointer,
    out: Pointer,
    num_rows: Scalar,
    width: Scalar,
    TAPS: tl.constexpr,
    RING_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, live = tile_places(num_rows, width, ROWS, COLUMNS)
    table = tl.load(table_starts + rows, rows < num_rows, -1)
    own, start = tl.load(positions + rows, table >= 0, -1), tl.load(starts + rows, table >= 0, 0)
    memory, stride = layer_memory(address, tl.float32), block_stride(address)
    total = tl.broadcast_to(tl.load(kernel + columns, columns < width, 0.0), (ROWS, COLUMNS))
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        position = own - back
        values = tl.load(x + (rows - back) * x_stride + columns, live & (position >= start), 0.0)
        is_kept = (position >= 0) & (position < start)
        block = tl.load(words + table + position // BLOCK_SIZE, is_kept, 0).to(tl.int64)
        kept = tl.load(memory + block * stride + position % RING_SIZE * width + columns, live & is_kept, 0.0)
        weights = tl.load(kernel + (1 + tap) * width + columns, columns < width, 0.0)
        total += weights * tl.where(is_kept, kept, values.to(tl.float32))
    tl.store(out + rows * width + columns, total / (1 + tl.exp(-total)), live)


def convolve(
    x: torch.Tensor,
    out: torch.Tensor,
    *,
    kernel: torch.Tensor,
    positions: torch.Tensor,
    starts: torch.Tensor,
    table_starts: torch.Tensor,
    words: torch.Tensor,
    cache: LayerCache,
    ring_size: int,
) -> None:
    """`starts` is where each row's span begins. Earlier inputs come from the blocks' rings."""
    grid, tile = row_tile(*x.shape)
    tile["num_warps"] *= 2
    _convolve_kernel[grid](
        *(x, x.stride(0), kernel, positions, starts, table_starts, words, cache.address, out, *x.shape),
        TAPS=len(kernel) // x.shape[1] - 1,
        RING_SIZE=ring_size,
        BLOCK_SIZE=cache.block_size,
        **tile,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _keep_kernel(
    x: Pointer,
    x_stride: Scalar,
    positions: Pointer,
    certain_ends: Pointer,
    slots: Pointer,
    address: Pointer,
    num_rows: Scalar,
    width: Scalar,
    HISTORY: tl.constexpr,
    RING_SIZE: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, live = tile_places(num_rows, width, ROWS, COLUMNS)
    slot = tl.load(slots + rows, rows < num_rows, -1).to(tl.int64)
    position = tl.load(positions + rows, slot >= 0, 0)
    settled = tl.minimum(
        tl.load(certain_ends + rows, slot >= 0, 0), (position // BLOCK_SIZE + 1) * BLOCK_SIZE
    )
    ring = layer_memory(address, tl.float32) + slot // BLOCK_SIZE * block_stride(address) + STATE_SIZE
    live &= (slot >= 0) & (position >= settled - HISTORY)
    values = tl.load(x + rows * x_stride + columns, live).to(tl.float32)
    tl.store(ring + position % RING_SIZE * width + columns, values, live)
    if STATE_SIZE:
        lag = (ring + RING_SIZE * width).to(tl.pointer_type(tl.int32))
        tl.store(lag, settled, (position == settled - 1) & (tl.program_id(1) == 0))


def keep(
    x: torch.Tensor,
    *,
    positions: torch.Tensor,
    certain_ends: torch.Tensor,
    slots: torch.Tensor,
    cache: LayerCache,
    history: int,
    ring_size: int,
    state_size: int = 0,
) -> None:
    """Puts the guesses, and the `history` last certain rows of each block, in that block's ring.

    A ring that follows a state is itself followed by the position at which that state stands.
    This is a launch of its own, after the one that reads the rings, whose programs run in any order.
    """
    grid, tile = row_tile(*x.shape)
    _keep_kernel[grid](
        *(x, x.stride(0), positions, certain_ends, slots, cache.address, *x.shape),
        HISTORY=history,
        RING_SIZE=ring_size,
        STATE_SIZE=state_size,
        BLOCK_SIZE=cache.block_size,
        **tile,
    )
