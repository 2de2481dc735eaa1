"""Products with weights in any format, which are widened tile by tile, and lookups in them.

Each output is summed in input order by one program, so with one tile shape a row's result does not
depend on the other rows.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.matrices import Matrix
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, dot, from_fp8, row_tile, tile_places
from greenroom.kernels.weights import CODE_FORMATS, gpu_code_bits


@triton.jit
def _weights(
    values: Pointer,
    scales: Pointer,
    minimums: Pointer,
    multipliers: Pointer,
    rows: Tile,
    first: Scalar,
    inputs: Scalar,
    stride: Scalar,
    INPUTS: tl.constexpr,
    LEVELS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    SPAN: tl.constexpr,
) -> Tile:
    """The weights of a column of rows from input `first` on, and zeros past the last input."""
    rows = rows.to(tl.int64)
    PER_VALUE: tl.constexpr = 2 if BITS == 4 else 1
    columns = tl.multiple_of(first // PER_VALUE, INPUTS // PER_VALUE) + tl.arange(0, INPUTS // PER_VALUE)
    tile = tl.load(values + rows * stride + columns[None, :], columns[None, :] < stride, 0)
    if scales is not None:
        if BITS == 4:
            tile = tl.interleave(tile & 15, tile >> 4)
        if LEVELS == "integer":
            levels = tile.to(tl.float32) - ZERO
        elif LEVELS == "fp4":  # as a float16 it is 2^14 too small, and the levels are doubled
            wide = tile.to(tl.uint16)
            bits = (wide & 8) << 12 | (wide & 7) << 9
            levels = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 32768.0
        else:
            levels = from_fp8(tile, LEVELS == "native fp8")
        spans = (first // SPAN + tl.arange(0, INPUTS // SPAN))[None, :]
        places, live = rows * (inputs // SPAN) + spans, spans < inputs // SPAN
        multiplier = tl.load(multipliers + rows)
        levels = tl.reshape(levels, (rows.shape[0], INPUTS // SPAN, SPAN))
        levels *= (tl.load(scales + places, live, 0.0).to(tl.float32) * multiplier)[:, :, None]
        if minimums is not None:
            levels += (tl.load(minimums + places, live, 0.0).to(tl.float32) * multiplier)[:, :, None]
        tile = tl.reshape(levels, (rows.shape[0], INPUTS))
    return tile


def _format(matrix: Matrix, device: Device) -> dict[str, Any]:
    if matrix.scales is None:
        return {"LEVELS": "float", "BITS": 0, "ZERO": 0, "SPAN": 0}
    fp8 = "native fp8" if device.converts_fp8 else "fp8"
    code = CODE_FORMATS[matrix.format]
    return {
        "LEVELS": {"fp8": fp8, "mxfp4": "fp4", "nvfp4": "fp4"}.get(matrix.format, "integer"),
        "BITS": gpu_code_bits(matrix.format),
        "ZERO": -int(code.levels[0]),
        "SPAN": code.span,
    }


def _parts(matrix: Matrix) -> tuple[object, ...]:
    parts = (matrix.values, matrix.scales, matrix.minimums, matrix.multipliers)
    return *parts, matrix.inputs, matrix.values.stride(0)


@triton.jit(do_not_specialize=["num_rows"])
def _product_kernel(
    x: Pointer,
    x_stride: Scalar,
    num_rows: Scalar,
    values: Pointer,
    scales: Pointer,
    minimums: Pointer,
    multipliers: Pointer,
    inputs: Scalar,
    stride: Scalar,
    bias: Pointer,
    out: Pointer,
    outputs: Scalar,
    routes: Pointer,
    routes_stride: Scalar,
    SHARING: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LEVELS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    expert = tl.program_id(2).to(tl.int64)
    if routes is not None:
        num_rows = tl.load(routes + expert * routes_stride)
    if tl.program_id(0) * ROWS >= num_rows:
        return
    live = rows < num_rows
    if routes is not None:
        rows = tl.load(routes + expert * routes_stride + 1 + rows, live, 0)
    rows = rows.to(tl.int64)
    weight_rows = expert * outputs + tl.minimum(columns, outputs - 1)
    sources = x + (rows // SHARING)[:, None] * x_stride

    # The weights are the left operand, which tensor cores take from the registers that widened it.
    sums = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    for first in range(0, inputs, INPUTS):
        places = (first + tl.arange(0, INPUTS))[None, :]
        activations = tl.load(sources + places, live[:, None] & (places < inputs), 0.0)
        weights = _weights(
            values, scales, minimums, multipliers, weight_rows[:, None], first, inputs, stride,
            INPUTS, LEVELS, BITS, ZERO, SPAN,
        )  # fmt: skip
        if weights.dtype != activations.dtype:
            weights = weights.to(tl.float32).to(activations.dtype)
        sums = dot(weights, tl.trans(activations), sums)
    if bias is not None:
        sums += tl.load(bias + weight_rows)[:, None]
    tl.store(
        out + rows[None, :] * outputs + columns[:, None], sums, live[None, :] & (columns < outputs)[:, None]
    )


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def _tiling(rows: int, widest: int, device: Device, exact: bool) -> Tiling:
    """Few rows are bound by reading weights, and want many narrow programs with deep loads."""
    if widest > 2:
        return Tiling(32, 64, 32, 4, 2)
    stages = 3 if device.shared_bytes > 64 << 10 else 2
    if exact or 16 < rows <= 64:
        return Tiling(64, 64, 128 if device.shared_bytes > 128 << 10 else 64, 4, stages)
    return Tiling(16, 32, 256, 4, stages) if rows <= 16 else Tiling(128, 128, 64, 8, stages)


def product(
    x: torch.Tensor,
    out: torch.Tensor,
    routes: torch.Tensor | None = None,
    *,
    matrix: Matrix,
    device: Device,
    exact: bool,
    rows_per_expert: tuple[int, int] | None = None,
) -> None:
    """out = matrix(x).

    With `routes`, the matrix is a stack of experts. Row e of `routes` is a count and then the rows
    of `out` that expert e computes. Consecutive rows of `out` may share one row of `x`.
    `rows_per_expert` is their usual and their largest number.
    """
    usual, most = rows_per_expert or (len(x), len(x))
    outputs = out.shape[1]
    tiling = _tiling(usual, max(x.itemsize, matrix.values.itemsize), device, exact)
    grid = (triton.cdiv(most, tiling.rows), triton.cdiv(outputs, tiling.outputs), matrix.outputs // outputs)
    _product_kernel[grid](
        *(x, x.stride(0), len(x), *_parts(matrix), matrix.bias, out, outputs),
        *(routes, 0 if routes is None else routes.stride(0)),
        SHARING=len(out) // len(x),
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        INPUTS=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **_format(matrix, device),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _lookup_kernel(
    ids: Pointer,
    sampled: Pointer,
    shift: Scalar,
    last_id: Scalar,
    values: Pointer,
    scales: Pointer,
    minimums: Pointer,
    multipliers: Pointer,
    inputs: Scalar,
    stride: Scalar,
    scale: Scalar,
    out: Pointer,
    num_rows: Scalar,
    IS_PART: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEVELS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    rows, columns, live = tile_places(num_rows, inputs, ROWS, COLUMNS)
    own = tl.load(ids + rows, rows < num_rows, 0)
    if sampled is not None:
        own = tl.where(own < 0, tl.load(sampled + (-1 - own), own < 0, 0), own)
    inside = tl.maximum(0, tl.minimum(own + shift, last_id))
    weights = _weights(
        values, scales, minimums, multipliers, inside, tl.program_id(1) * COLUMNS,
        inputs, stride, COLUMNS, LEVELS, BITS, ZERO, SPAN,
    )  # fmt: skip
    if IS_PART:
        weights = tl.where(inside == own + shift, weights.to(tl.float32), 0.0)
    tl.store(out + rows * inputs + columns, scale * weights.to(tl.float32), live)


def lookup(
    out: torch.Tensor,
    *,
    table: Matrix,
    ids: torch.Tensor,
    device: Device,
    sampled: torch.Tensor | None = None,
    shift: int = 0,
    scale: float = 1.0,
    is_part: bool = False,
) -> None:
    """scale * table[id + shift]. Beyond it are zeros for a part, or else its last row. ~i is sampled[i]."""
    grid, tile = row_tile(len(out), table.inputs)
    _lookup_kernel[grid](
        ids,
        sampled,
        shift,
        table.outputs - 1,
        *_parts(table),
        scale,
        out,
        len(out),
        IS_PART=is_part,
        **tile,
        **_format(table, device),
    )
