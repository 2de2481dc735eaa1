"""Routing rows to experts, and summing what comes back. The products are in product.py.

A row's `top_k` choices are kept in expert order, as pairs numbered row * top_k + choice.
"""

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.numerics import LOWEST_KEY, Pointer, Scalar, rank_key, row_tile, tile_places

_CHUNK = 1024


@triton.jit(do_not_specialize=["num_rows"])
def _choose_kernel(
    logits: Pointer,
    stride: Scalar,
    num_rows: Scalar,
    true_rows: Pointer,
    chosen: Pointer,
    shares: Pointer,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, ids, live = tile_places(num_rows, EXPERTS, ROWS, COLUMNS)
    values = tl.load(logits + rows * stride + ids, live, 0.0).to(tl.float32)
    left = tl.where(live, rank_key(values, ids), LOWEST_KEY)
    for _ in range(TOP_K):
        left = tl.where(left == tl.max(left, 1)[:, None], LOWEST_KEY, left)
    taken = (left == LOWEST_KEY) & live
    values = tl.where(taken, values, float("-inf"))
    weights = tl.exp(values - tl.max(values, 1)[:, None])
    pairs = rows * TOP_K + tl.cumsum(taken.to(tl.int32), 1) - 1
    # A padding row goes to no expert, whose weights would otherwise be read for nothing.
    tl.store(chosen + pairs, tl.where(rows < tl.load(true_rows), ids, -1), taken)
    tl.store(shares + pairs, weights / tl.sum(weights, 1)[:, None], taken)


@triton.jit(do_not_specialize=["num_pairs"])
def _list_kernel(
    chosen: Pointer, num_pairs: Scalar, routes: Pointer, stride: Scalar, BLOCK: tl.constexpr
) -> None:
    expert = tl.program_id(0)
    own = routes + expert.to(tl.int64) * stride
    count = 0
    for first in range(0, num_pairs, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        mine = (tl.load(chosen + pairs, pairs < num_pairs, -1) == expert).to(tl.int32)
        tl.store(own + count + tl.cumsum(mine, 0), pairs, mine != 0)
        count += tl.sum(mine, 0)
    tl.store(own, count)


def route(
    logits: torch.Tensor,
    chosen: torch.Tensor,
    shares: torch.Tensor,
    *,
    routes: torch.Tensor,
    true_rows: torch.Tensor,
) -> None:
    """Fills `chosen` and `shares` for each pair, and `routes` as `product` reads it."""
    rows, experts = logits.shape
    grid, tile = row_tile(rows, experts, whole=True)
    _choose_kernel[grid](
        logits,
        logits.stride(0),
        rows,
        true_rows,
        chosen,
        shares,
        EXPERTS=experts,
        TOP_K=chosen.shape[1],
        **tile,
    )
    _list_kernel[experts,](chosen, chosen.numel(), routes, routes.stride(0), BLOCK=_CHUNK)


@triton.jit(do_not_specialize=["num_rows"])
def _mix_kernel(
    results: Pointer,
    shares: Pointer,
    out: Pointer,
    num_rows: Scalar,
    width: Scalar,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, live = tile_places(num_rows, width, ROWS, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for choice in tl.static_range(TOP_K):
        pairs = rows * TOP_K + choice
        result = tl.load(results + pairs * width + columns, live, 0.0)
        total += tl.load(shares + pairs, rows < num_rows, 0.0) * result.to(tl.float32)
    tl.store(out + rows * width + columns, total, live)


def mix(results: torch.Tensor, shares: torch.Tensor, out: torch.Tensor) -> None:
    grid, tile = row_tile(len(out), out.shape[1])
    _mix_kernel[grid](results, shares, out, *out.shape, TOP_K=shares.shape[1], **tile)
