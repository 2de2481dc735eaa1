"""Several residual streams, side by side in a row, and routing by token id."""

import torch
import triton
import triton.language as tl

from greenroom.kernels.latent_ops import SHUT, Mixing
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, row_tile, tile_places

_MIXING_ROWS = 8


@triton.jit
def _logits(rows: Tile, columns: Tile, live: Tile, exists: Tile, scales: Pointer, biases: Pointer) -> Tile:
    values = tl.load(rows + columns, live & exists, 0.0).to(tl.float32)
    return values * tl.load(scales + columns, exists, 0.0) + tl.load(biases + columns, exists, 0.0)


@triton.jit(do_not_specialize=["num_rows"])
def _mixing_kernel(
    x: Pointer,
    x_stride: Scalar,
    num_rows: Scalar,
    scales: Pointer,
    biases: Pointer,
    epsilon: Scalar,
    iterations: Scalar,
    out: Pointer,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A tile is [row][from a stream][to a stream]."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    sources, targets = tl.arange(0, PADDED)[None, :, None], tl.arange(0, PADDED)[None, None, :]
    own, to, live, exists = x + rows * x_stride, out + rows * WIDTH, rows < num_rows, targets < STREAMS
    reading = _logits(own, targets, live, exists, scales, biases)
    tl.store(to + targets, 1 / (1 + tl.exp(-reading)) + epsilon, live & exists)
    if WIDTH > STREAMS:
        writing = _logits(own, STREAMS + targets, live, exists, scales, biases)
        tl.store(to + STREAMS + targets, 2 / (1 + tl.exp(-writing)), live & exists)
        columns, square = (2 + sources) * STREAMS + targets, exists & (sources < STREAMS)
        logits = tl.where(exists, _logits(own, columns, live, square, scales, biases), float("-inf"))
        shares = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
        shares = tl.where(square, shares / tl.sum(shares, 2, keep_dims=True) + epsilon, 0.0)
        shares /= tl.sum(shares, 1, keep_dims=True) + epsilon
        for _ in range(iterations - 1):
            shares /= tl.sum(shares, 2, keep_dims=True) + epsilon
            shares /= tl.sum(shares, 1, keep_dims=True) + epsilon
        tl.store(to + columns, shares, live & square)


def mixing(logits: torch.Tensor, out: torch.Tensor, *, how: Mixing) -> None:
    _mixing_kernel[triton.cdiv(len(out), _MIXING_ROWS),](
        *(logits, logits.stride(0), len(out), how.scales, how.biases, how.epsilon, how.iterations, out),
        WIDTH=out.shape[1],
        STREAMS=how.streams,
        PADDED=triton.next_power_of_2(how.streams),
        ROWS=_MIXING_ROWS,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _streams_kernel(
    x: Pointer,
    weights: Pointer,
    weights_stride: Scalar,
    branch: Pointer,
    branch_stride: Scalar,
    out: Pointer,
    num_rows: Scalar,
    width: Scalar,
    STREAMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid's last axis is the stream that is written, if there is a branch."""
    rows, columns, live = tile_places(num_rows, width, ROWS, COLUMNS)
    own, total, step = weights + rows * weights_stride, tl.full((ROWS, COLUMNS), 0.0, tl.float32), 1
    if branch is not None:
        own += STREAMS + tl.program_id(2)
        added = tl.load(branch + rows * branch_stride + columns, live, 0.0).to(tl.float32)
        total, step = tl.load(own, rows < num_rows, 0.0) * added, STREAMS
        own += STREAMS
    for i in tl.static_range(STREAMS):
        stream = tl.load(x + (rows * STREAMS + i) * width + columns, live, 0.0)
        total += tl.load(own + i * step, rows < num_rows, 0.0) * stream
    tl.store(out + (rows * tl.num_programs(2) + tl.program_id(2)) * width + columns, total, live)


def mix(
    x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor, branch: torch.Tensor | None = None
) -> None:
    """Reads the streams into one, or with a branch writes them."""
    width = (out if branch is None else branch).shape[1]
    grid, tile = row_tile(len(x), width)
    _streams_kernel[*grid, out.shape[1] // width](
        *(
            x,
            weights,
            weights.stride(0),
            branch,
            0 if branch is None else branch.stride(0),
            out,
            len(x),
            width,
        ),
        STREAMS=x.shape[1] // width,
        **tile,
    )


def repeat(x: torch.Tensor, out: torch.Tensor) -> None:
    out.view(len(x), -1, x.shape[1]).copy_(x[:, None])


@triton.jit(do_not_specialize=["num_rows"])
def _by_token_kernel(
    logits: Pointer,
    stride: Scalar,
    tokens: Pointer,
    sampled: Pointer,
    table: Pointer,
    last_token: Scalar,
    shut: Scalar,
    out: Pointer,
    num_rows: Scalar,
    experts: Scalar,
    EACH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, ids, live = tile_places(num_rows, experts, ROWS, COLUMNS)
    own = tl.load(tokens + rows, rows < num_rows, 0)
    own = tl.minimum(tl.where(own < 0, tl.load(sampled + (-1 - own), own < 0, 0), own), last_token)
    is_listed = tl.load(table + own * EACH) == ids
    for i in tl.static_range(1, EACH):
        is_listed |= tl.load(table + own * EACH + i) == ids
    values = tl.load(logits + rows * stride + ids, live, 0.0).to(tl.float32)
    tl.store(out + rows * experts + ids, tl.where(is_listed, values, shut), live)


def by_token(
    logits: torch.Tensor,
    out: torch.Tensor,
    *,
    table: torch.Tensor,
    tokens: torch.Tensor,
    sampled: torch.Tensor,
) -> None:
    """Token ~i stands for sampled[i]."""
    grid, tile = row_tile(len(out), out.shape[1])
    _by_token_kernel[grid](
        *(logits, logits.stride(0), tokens, sampled, table, len(table) - 1, SHUT, out, *out.shape),
        EACH=table.shape[1],
        **tile,
    )
