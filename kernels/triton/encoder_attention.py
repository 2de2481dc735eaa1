"""An encoder's attention: each row sees all of its own sequence, straight from the step's rows."""

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.numerics import Pointer, Scalar
from greenroom.kernels.triton.softmax import empty_part, extend, normalise

_TILE = 32


@triton.jit
def _bidirectional_kernel(
    q: Pointer,
    q_stride: Scalar,
    k: Pointer,
    k_stride: Scalar,
    v: Pointer,
    v_stride: Scalar,
    last_rows: Pointer,
    positions: Pointer,
    scale: Scalar,
    out: Pointer,
    width: Scalar,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    last = tl.load(last_rows + tl.program_id(0))
    length = tl.load(positions + last) + 1
    if tl.program_id(1) * TILE >= length:
        return
    start = (last + 1 - length).to(tl.int64)
    channels = tl.arange(0, CHANNELS)[None, :]
    columns = tl.program_id(2) * DIM + channels
    own = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    wanted = (own < length) & (channels < DIM)
    queries = tl.load(q + (start + own) * q_stride + columns, wanted, 0.0)
    peak, weight, sums = empty_part(TILE, CHANNELS)
    for first in range(0, length, TILE):
        places = first + tl.arange(0, TILE)
        rows, live = (start + places)[:, None], (places < length)[:, None] & (channels < DIM)
        keys = tl.load(k + rows * k_stride + columns, live, 0.0)
        values = tl.load(v + rows * v_stride + columns, live, 0.0)
        peak, weight, sums = extend(
            peak, weight, sums, queries, keys, values, (places < length)[None, :], scale
        )
    tl.store(out + (start + own) * width + columns, normalise(peak, weight, sums, None, None), wanted)


def bidirectional_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    *,
    last_rows: torch.Tensor,
    positions: torch.Tensor,
    longest: int,
    heads: int,
    scale: float,
) -> None:
    width = out.shape[1]
    _bidirectional_kernel[len(last_rows), triton.cdiv(longest, _TILE), heads](
        *(q, q.stride(0), k, k.stride(0), v, v.stride(0), last_rows, positions, scale, out, width),
        DIM=width // heads,
        CHANNELS=max(16, triton.next_power_of_2(width // heads)),
        TILE=_TILE,
        num_stages=2,
    )
