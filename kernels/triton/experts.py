"""Routing rows to experts, and summing what comes back. The products are in product.py.

A row's `top_k` choices are kept in expert order, as pairs numbered row * top_k + choice.
"""

import torch
import triton
import triton.language as tl

from greenroom.kernels.ops import Routing
from greenroom.kernels.triton.numerics import (
    LOWEST_KEY,
    Pointer,
    Scalar,
    Tile,
    rank_key,
    row_tile,
    softplus,
    tile_places,
)

_CHUNK = 1024


@triton.jit
def _best(merits: Tile, ids: Tile, live: Tile, COUNT: tl.constexpr) -> Tile:
    """Marks the columns of the ids with the highest merits. Ties go to the lowest."""
    left = tl.where(live, rank_key(merits, ids), LOWEST_KEY)
    for _ in range(COUNT):
        left = tl.where(left == tl.max(left, 1)[:, None], LOWEST_KEY, left)
    return (left == LOWEST_KEY) & live


@triton.jit(do_not_specialize=["num_rows"])
def _choose_kernel(
    logits: Pointer,
    stride: Scalar,
    num_rows: Scalar,
    true_rows: Pointer,
    bias: Pointer,
    chosen: Pointer,
    shares: Pointer,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, ids, live = tile_places(num_rows, EXPERTS, ROWS, COLUMNS)
    values = tl.load(logits + rows * stride + ids, live, 0.0).to(tl.float32)
    if SCORING == "softmax":
        scores, merits = tl.exp(values - tl.max(tl.where(live, values, float("-inf")), 1)[:, None]), values
    else:
        scores = 1 / (1 + tl.exp(-values)) if SCORING == "sigmoid" else tl.sqrt(softplus(values))
        merits = scores if bias is None else scores + tl.load(bias + ids, ids < EXPERTS, 0.0)
    is_open = live
    if TOP_GROUPS < GROUPS:
        groups, worths = ids // (EXPERTS // GROUPS), tl.zeros_like(merits)
        for group in range(GROUPS):
            best_two = _best(merits, ids, live & (groups == group), 2)
            worths = tl.where(groups == group, tl.sum(tl.where(best_two, merits, 0.0), 1)[:, None], worths)
        is_open = _best(worths, groups, live, TOP_GROUPS)
    taken = _best(merits, ids, is_open, TOP_K)
    if NORMALIZED or SCORING == "softmax":
        scores /= tl.sum(tl.where(taken if NORMALIZED else live, scores, 0.0), 1)[:, None] + 1e-20
    pairs = rows * TOP_K + tl.cumsum(taken.to(tl.int32), 1) - 1
    # A padding row goes to no expert, whose weights would otherwise be read for nothing.
    tl.store(chosen + pairs, tl.where(rows < tl.load(true_rows), ids, -1), taken)
    tl.store(shares + pairs, scores, taken)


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
    routing: Routing,
) -> None:
    """Fills `chosen` and `shares` for each pair, and `routes` as `product` reads it."""
    rows, experts = logits.shape
    grid, tile = row_tile(rows, experts, whole=True)
    _choose_kernel[grid](
        logits,
        logits.stride(0),
        rows,
        true_rows,
        routing.bias,
        chosen,
        shares,
        EXPERTS=experts,
        TOP_K=chosen.shape[1],
        NORMALIZED=routing.normalized,
        SCORING=routing.scoring,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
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
