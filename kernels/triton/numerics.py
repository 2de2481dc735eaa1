"""What the kernels share: names for their arguments' kinds, narrow floats, and an order for logits.

Every index that is multiplied by a stride is widened to 64 bits first. An offset that wraps would
read another sequence's memory.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

_ID_BITS = tl.constexpr(24)
_ID_MASK = tl.constexpr((1 << 24) - 1)
LARGEST_VOCABULARY = 1 << 24
LOWEST_KEY = tl.constexpr(-(1 << 56))
HIGHEST_KEY = tl.constexpr(1 << 56)
_TILE_ELEMENTS = 2048


def row_tile(rows: int, width: int, whole: bool = False) -> tuple[tuple[int, int], dict[str, int]]:
    """A grid and a tile, which holds several rows if they are narrow. Its shape follows the width alone."""
    columns = triton.next_power_of_2(width if whole else min(width, _TILE_ELEMENTS))
    height = min(64, max(1, _TILE_ELEMENTS // columns))
    warps = min(16, max(1, height * columns // 512))
    grid = (triton.cdiv(rows, height), triton.cdiv(width, columns))
    return grid, {"ROWS": height, "COLUMNS": columns, "num_warps": warps}


@triton.jit
def tile_places(num_rows: Scalar, width: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    """This program's rows and columns under `row_tile`, and which pairs of them exist."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return rows, columns, (rows < num_rows) & (columns < width)


@triton.jit
def dot(a: Tile, b: Tile, sums: Tile) -> Tile:
    if INTERPRETED:  # which would multiply bfloat16's bits as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def from_fp8(codes: Tile, NATIVE: tl.constexpr) -> Tile:
    """E4M3 is a float16 with a smaller bias, so without the instruction its bits are just moved."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        wide = codes.to(tl.uint16)
        bits = (wide & 0x80) << 8 | (wide & 0x7F) << 7
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def to_fp8(values: Tile) -> Tile:
    """To the nearest even E4M3, and to 448 from beyond it."""
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    # The last bit of 2^14 is worth 2^-9, a subnormal's step, so the addition does the rounding.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def rank_key(values: Tile, ids: Tile) -> Tile:
    """Integers that are larger for larger values, and for lower ids among equals. NaN is -infinity."""
    values = tl.where(values == values, values, float("-inf"))
    bits = values.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return ordered.to(tl.int64) << _ID_BITS | (ids ^ _ID_MASK)


@triton.jit
def id_of(key: Scalar) -> Scalar:
    return (key & _ID_MASK ^ _ID_MASK).to(tl.int32)


@triton.jit
def softplus(values: Tile) -> Tile:
    decay = tl.exp(-tl.abs(values))
    # Adding a tiny number to 1 would lose its digits.
    return tl.maximum(values, 0.0) + tl.where(decay < 1e-3, decay * (1 - decay / 2), tl.log(1 + decay))
