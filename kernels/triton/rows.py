"""Kernels that treat each row by itself: norms, sums, activations and RoPE's angles."""

import torch
import triton
import triton.language as tl

from greenroom.kernels.ops import SILU, Gating
from greenroom.kernels.triton.numerics import Pointer, Scalar, row_tile, tile_places

_CHUNK = 1024


@triton.jit(do_not_specialize=["num_runs"])
def _norm_kernel(
    x: Pointer,
    x_stride: Scalar,
    scale: Scalar,
    residual: Pointer,
    total: Pointer,
    weight: Pointer,
    bias: Pointer,
    epsilon: Scalar,
    out: Pointer,
    num_runs: Scalar,
    SIZE: tl.constexpr,
    RUNS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A run is what is normed together: a row, or one of its heads."""
    runs, columns, live = tile_places(num_runs, SIZE, ROWS, COLUMNS)
    source = x + runs // RUNS_PER_ROW * x_stride + runs % RUNS_PER_ROW * SIZE + columns
    values, places = tl.load(source, live, 0.0).to(tl.float32), runs * SIZE + columns
    if residual is not None:
        values = tl.load(residual + places, live, 0.0).to(tl.float32) + scale * values
        tl.store(total + places, values, live)
    if bias is not None:
        values = tl.where(live, values - tl.sum(values, 1)[:, None] / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    values *= tl.load(weight + columns, columns < SIZE, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, columns < SIZE, 0.0)
    tl.store(out + places, values, live)


def norm(
    x: torch.Tensor,
    out: torch.Tensor,
    residual: torch.Tensor | None = None,
    total: torch.Tensor | None = None,
    *,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    epsilon: float,
    scale: float = 1.0,
) -> None:
    """An RMS norm, or with a bias a layer norm. With a residual, of total = residual + scale * x."""
    size = len(weight)
    grid, tile = row_tile(out.numel() // size, size, whole=True)
    _norm_kernel[grid](
        *(x, x.stride(0), scale, residual, total, weight, bias, epsilon, out, out.numel() // size),
        SIZE=size,
        RUNS_PER_ROW=out.shape[1] // size,
        **tile,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _combine_kernel(
    x: Pointer,
    x_stride: Scalar,
    scale: Scalar,
    other: Pointer,
    other_stride: Scalar,
    out: Pointer,
    num_rows: Scalar,
    width: Scalar,
    FUNCTION: tl.constexpr,
    GATING: tl.constexpr,
    OTHER_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, live = tile_places(num_rows, width, ROWS, COLUMNS)
    values = scale * tl.load(x + rows * x_stride + columns, live, 0.0).to(tl.float32)
    if other is not None:
        others = tl.load(other + rows * other_stride + columns * OTHER_STEP, live, 0.0).to(tl.float32)
        if FUNCTION == "swiglu":
            if GATING[2] < float("inf"):
                values = tl.minimum(values, GATING[2])
                others = tl.minimum(tl.maximum(others, -GATING[2]), GATING[2])
            steepness = GATING[0] + GATING[1] * values * values if GATING[1] != 0 else GATING[0]
            values = values / (1 + tl.exp(-values * steepness)) * (others + GATING[3])
        elif FUNCTION == "sigmoid":
            values /= 1 + tl.exp(-others)
        elif FUNCTION == "silu":
            values *= others / (1 + tl.exp(-others))
        else:
            values += others
    if FUNCTION == "gelu":
        values = 0.5 * values * (1 + tl.erf(values * 0.7071067811865476))
    if FUNCTION == "tanh":
        values = 1 - 2 / (tl.exp(2 * values) + 1)
    tl.store(out + rows * width + columns, values, live)


def combine(
    x: torch.Tensor,
    out: torch.Tensor,
    other: torch.Tensor | None = None,
    *,
    function: str = "sum",
    gating: Gating = SILU,
    scale: float = 1.0,
) -> None:
    """scale * x + other, gating(x, other), x * sigmoid(other), x * silu(other), gelu(x) or tanh(x)."""
    grid, tile = row_tile(len(out), out.shape[1])
    other_stride = 0 if other is None else other.stride(0)
    _combine_kernel[grid](
        *(x, x.stride(0), scale, other, other_stride, out, *out.shape),
        FUNCTION=function,
        GATING=tuple(gating),
        OTHER_STEP=int(other is None or other.shape[1] == out.shape[1]),
        **tile,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _rotation_kernel(
    positions: Pointer,
    frequencies: Pointer,
    scale: Scalar,
    out: Pointer,
    num_rows: Scalar,
    pairs: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, live = tile_places(num_rows, pairs, ROWS, COLUMNS)
    own = tl.load(positions + rows, rows < num_rows, 0).to(tl.float32)
    angles = own * tl.load(frequencies + columns, columns < pairs, 0.0)
    tl.store(out + rows * 2 * pairs + columns, scale * tl.cos(angles), live)
    tl.store(out + rows * 2 * pairs + pairs + columns, scale * tl.sin(angles), live)


def rotation(out: torch.Tensor, *, positions: torch.Tensor, frequencies: torch.Tensor, scale: float) -> None:
    grid, tile = row_tile(len(out), len(frequencies))
    # Few angles to a thread, since the exact sine is long code.
    tile["num_warps"] = min(16, 4 * tile["num_warps"])
    _rotation_kernel[grid](positions, frequencies, scale, out, len(out), len(frequencies), **tile)


@triton.jit
def _pool_kernel(
    x: Pointer,
    x_stride: Scalar,
    last_rows: Pointer,
    positions: Pointer,
    out: Pointer,
    width: Scalar,
    POOLING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < width
    last = tl.load(last_rows + index)
    earlier = 0 if POOLING == "last" else tl.load(positions + last)
    source = x + (last - earlier).to(tl.int64) * x_stride + columns
    values = tl.load(source, live, 0.0).to(tl.float32)
    if POOLING == "mean" or POOLING == "max":
        for _ in range(earlier):
            source += x_stride
            more = tl.load(source, live, 0.0).to(tl.float32)
            values = values + more if POOLING == "mean" else tl.maximum(values, more)
    if POOLING == "mean":
        values /= earlier + 1
    tl.store(out + index * width + columns, values, live)


def pool(
    x: torch.Tensor, out: torch.Tensor, *, last_rows: torch.Tensor, positions: torch.Tensor, pooling: str
) -> None:
    """Row i of `out` pools the sequence that ends at last_rows[i]. So "last" picks any rows out."""
    count, width = out.shape
    _pool_kernel[count, triton.cdiv(width, _CHUNK)](
        x, x.stride(0), last_rows, positions, out, width, POOLING=pooling, BLOCK=_CHUNK
    )
