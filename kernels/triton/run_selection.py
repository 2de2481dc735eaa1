"""Chooses each row's runs. One kernel gives every run a merit, by an indexer or by bounds, and one ranks.

The merits of a long context are many, so rows take their turns in one buffer.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.cache import LayerCache, block_stride, layer_memory, read_heads
from greenroom.kernels.triton.eviction import Eviction
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, dot
from greenroom.kernels.triton.runs import (
    LANES,
    SHELF,
    SparseLayer,
    group_places,
    selects,
    shelf_at,
    write_best,
)
from greenroom.spec.block_layout import PAGE_TOKENS

TILE_ROWS = 16  # that the indexer scores together
_PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def _index_merits_kernel(
    tables: Pointer,
    positions: Pointer,
    words: Pointer,
    q: Pointer,
    address: Pointer,
    merits: Pointer,
    first_row: Scalar,
    num_rows: Scalar,
    MOST_RUNS: tl.constexpr,
    RUN: tl.constexpr,
    LOCAL: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLAB_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A sequence's first row in a tile works for its others there, so that they read each key once."""
    leader = first_row + tl.program_id(0)
    table = tl.load(tables + leader)
    if (table < 0) | (table == tl.load(tables + leader - 1, leader % ROWS > 0, -1)):
        return
    members, channels = tl.arange(0, QUERIES), tl.arange(0, CHANNELS)[None, :]
    rows, heads = leader // ROWS * ROWS + members // KV_HEADS, members % KV_HEADS
    live = tl.load(tables + rows, (members < ROWS * KV_HEADS) & (rows < num_rows), -1) == table
    own = tl.load(positions + rows, live, -1)
    places = ((rows.to(tl.int64) * KV_HEADS + heads) * DIM)[:, None] + channels
    queries = tl.load(q + places, live[:, None] & (channels < DIM), 0.0)
    merits += ((rows - first_row).to(tl.int64) * KV_HEADS + heads) * MOST_RUNS
    memory, stride, last = layer_memory(address, ELEMENT), block_stride(address), tl.max(own, 0)
    for run in range(tl.program_id(1), last // RUN + 1, tl.num_programs(1)):
        peaks = tl.full((QUERIES,), float("-inf"), tl.float32)
        for first in range(0, RUN, KEYS):
            tokens = run * RUN + first + tl.arange(0, KEYS)
            inside = tokens <= last
            slabs = memory + tl.load(words + table + tokens // BLOCK_SIZE, inside, 0).to(tl.int64) * stride
            keys = read_heads(
                slabs, tokens % BLOCK_SIZE, inside, queries, DIM, BLOCK_SIZE, HEAD_STRIDE, NATIVE_FP8
            )
            scores = tl.where(
                tokens[None, :] <= own[:, None], dot(queries, tl.trans(keys), None), float("-inf")
            )
            peaks = tl.maximum(peaks, tl.max(scores, 1))
        tl.store(merits + run, tl.where(own // RUN - run < LOCAL, float("inf"), peaks), live)


@triton.jit
def _shelf_places(
    bounds: Pointer,
    tokens: Tile,
    kv_head: Scalar,
    RUN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Tile:
    """Of the minima on the shelf of these tokens of a block. Its maxima follow them."""
    return bounds + (tokens // (RUN * SHELF) * KV_HEADS + kv_head) * (2 * WIDTH * SHELF)


@triton.jit
def _bounds_kernel(
    slots: Pointer,
    address: Pointer,
    bounds_address: Pointer,
    BOUND: tl.constexpr,
    RUN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLAB_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> None:
    """A run's last token writes them. It is written again whenever any of the run is."""
    slot, kv_head = tl.load(slots + tl.program_id(0)).to(tl.int64), tl.program_id(1)
    if (slot < 0) | (slot % RUN != RUN - 1):
        return
    block, last, members = slot // BLOCK_SIZE, slot % BLOCK_SIZE, tl.arange(0, RUN)
    slab = layer_memory(address, ELEMENT) + block * block_stride(address) + kv_head * SLAB_STRIDE
    like, channels = tl.full((1, CHANNELS), 0.0, tl.float32), tl.arange(0, CHANNELS)
    keys = read_heads(slab, last - members, members < RUN, like, DIM, BLOCK_SIZE, HEAD_STRIDE, NATIVE_FP8)
    bounds = layer_memory(bounds_address, BOUND) + block * block_stride(bounds_address)
    places = _shelf_places(bounds, last, kv_head, RUN, KV_HEADS, HEAD_STRIDE) + channels * SHELF
    tl.store(places + last // RUN % SHELF, tl.min(keys, 0), channels < DIM)
    tl.store(places + last // RUN % SHELF + HEAD_STRIDE * SHELF, tl.max(keys, 0), channels < DIM)


@triton.jit
def _are_largest(sizes: Tile, count: Scalar) -> Tile:
    indices = tl.arange(0, sizes.shape[0])
    own, other = sizes[:, None], sizes[None, :]
    beaten = (other > own) | ((other == own) & (indices[None, :] < indices[:, None]))
    return tl.sum(beaten.to(tl.int32), 1) < count


@triton.jit(do_not_specialize=["first_row"])
def _bounds_merits_kernel(
    tables: Pointer,
    positions: Pointer,
    prompt_lengths: Pointer,
    words: Pointer,
    q: Pointer,
    address: Pointer,
    merits: Pointer,
    first_row: Scalar,
    kept: Pointer,
    slots: Pointer,
    nums_kept: Pointer,
    nums_evicted: Pointer,
    nums_channels: Pointer,
    MOST_RUNS: tl.constexpr,
    MOST: tl.constexpr,
    RUN: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    BOUND: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    row, kv_head = first_row + tl.program_id(0), tl.program_id(1)
    if selects(row, tables, positions, prompt_lengths) == 0:
        return
    count = tl.load(positions + row) // RUN + 1
    if kept is not None:
        count -= tl.load(nums_evicted + row) * SHELF
        kept += (tl.load(slots + row).to(tl.int64) * KV_HEADS + kv_head) * (MOST_RUNS // SHELF)
    if count <= MOST:
        return
    places, live = group_places(row, kv_head, GROUP, KV_HEADS, DIM, QUERIES, CHANNELS)
    queries, channels = tl.load(q + places, live, 0.0).to(tl.float32), tl.arange(0, CHANNELS)
    below, above = tl.sum(tl.minimum(queries, 0.0), 0), tl.sum(tl.maximum(queries, 0.0), 0)
    if kept is not None:
        sums = tl.where(_are_largest(above - below, tl.load(nums_channels + row)), above + below, 0.0)
        below, above = tl.minimum(sums, 0.0), tl.maximum(sums, 0.0)
    below, above, lanes = below[:, None], above[:, None], tl.arange(0, SHELF)

    table, memory, stride = words + tl.load(tables + row), layer_memory(address, BOUND), block_stride(address)
    merits += (tl.program_id(0).to(tl.int64) * KV_HEADS + kv_head) * MOST_RUNS
    for index in range(tl.program_id(2), tl.cdiv(count, SHELF), tl.num_programs(2)):
        token = index * (RUN * SHELF)
        if kept is not None:
            token = shelf_at(index, kept, tl.load(nums_kept + row), tl.load(nums_evicted + row)) * (
                RUN * SHELF
            )
        bounds = memory + tl.load(table + token // BLOCK_SIZE).to(tl.int64) * stride
        shelf = _shelf_places(bounds, token % BLOCK_SIZE, kv_head, RUN, KV_HEADS, HEAD_STRIDE)
        shelf += channels[:, None] * SHELF + lanes[None, :]
        # A channel with no weight, as a padding one has, is not read.
        terms = below * tl.load(shelf, below < 0, 0.0).to(tl.float32)
        terms += above * tl.load(shelf + HEAD_STRIDE * SHELF, above > 0, 0.0).to(tl.float32)
        runs = index * SHELF + lanes
        is_certain = (runs == 0) | (runs >= count - 1 - _PAGE // RUN)
        tl.store(merits + runs, tl.where(is_certain, float("inf"), tl.sum(terms, 0)))


@triton.jit(do_not_specialize=["first_row"])
def _choose_runs_kernel(
    tables: Pointer,
    positions: Pointer,
    prompt_lengths: Pointer,
    merits: Pointer,
    chosen: Pointer,
    first_row: Scalar,
    kept: Pointer,
    slots: Pointer,
    nums_kept: Pointer,
    nums_evicted: Pointer,
    MOST_RUNS: tl.constexpr,
    MOST: tl.constexpr,
    RUN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, kv_head = first_row + tl.program_id(0), tl.program_id(1)
    if selects(row, tables, positions, prompt_lengths) == 0:
        return
    num_kept, evicted = 0, 0
    if kept is not None:
        num_kept, evicted = tl.load(nums_kept + row), tl.load(nums_evicted + row)
        kept += (tl.load(slots + row).to(tl.int64) * KV_HEADS + kv_head) * (MOST_RUNS // SHELF)
    count = tl.load(positions + row) // RUN + 1 - evicted * SHELF
    merits += (tl.program_id(0).to(tl.int64) * KV_HEADS + kv_head) * MOST_RUNS
    chosen += (row.to(tl.int64) * KV_HEADS + kv_head) * (1 + MOST)
    tl.store(chosen, tl.minimum(count, MOST))
    write_best(merits, count, MOST, chosen + 1, kept, num_kept, evicted, LANES)


def select_by_index(
    queries: torch.Tensor,
    chosen: torch.Tensor,
    *,
    layer: SparseLayer,
    keys: LayerCache,
    local: int,
    merits: torch.Tensor,
) -> None:
    heads = layer.shape.kv_heads
    dim = queries.shape[1] // heads
    for first, count in _turns(chosen, merits):
        _index_merits_kernel[count, layer.splits](
            *(*layer.rows[:2], layer.inputs.words, queries, keys.address, merits, first, len(chosen)),
            MOST_RUNS=merits.shape[-1],
            RUN=layer.run,
            LOCAL=local,
            ROWS=TILE_ROWS,
            QUERIES=triton.next_power_of_2(TILE_ROWS * heads),
            KEYS=min(layer.run, layer.keys_at_once(queries, dim)),
            num_stages=2,
            **layer.geometry(keys, dim),
        )
        _choose(layer, merits, chosen, first, count, (None,) * 4)


def select_by_bounds(
    queries: torch.Tensor,
    chosen: torch.Tensor,
    *,
    layer: SparseLayer,
    slots: torch.Tensor,
    bounds: LayerCache,
    eviction: Eviction | None,
    merits: torch.Tensor,
) -> None:
    heads, geometry = layer.shape.kv_heads, layer.geometry()
    _bounds_kernel[len(chosen), heads](
        slots,
        layer.cache.address,
        bounds.address,
        BOUND=bounds.element,
        RUN=layer.run,
        num_warps=2,
        **geometry,
    )
    if eviction:
        eviction.launch(queries)
    stages = eviction.arguments if eviction else (None,) * 5
    for first, count in _turns(chosen, merits):
        _bounds_merits_kernel[count, heads, layer.splits](
            *(*layer.rows, layer.inputs.words, queries, bounds.address, merits, first, *stages),
            MOST_RUNS=merits.shape[-1],
            MOST=layer.most,
            RUN=layer.run,
            GROUP=layer.group,
            BOUND=bounds.element,
            QUERIES=triton.next_power_of_2(layer.group),
            **{name: geometry[name] for name in ("KV_HEADS", "DIM", "CHANNELS", "BLOCK_SIZE", "HEAD_STRIDE")},
        )
        _choose(layer, merits, chosen, first, count, stages[:4])


def _turns(chosen: torch.Tensor, merits: torch.Tensor) -> Iterator[tuple[int, int]]:
    return ((first, min(len(merits), len(chosen) - first)) for first in range(0, len(chosen), len(merits)))


def _choose(
    layer: SparseLayer,
    merits: torch.Tensor,
    chosen: torch.Tensor,
    first: int,
    count: int,
    stages: tuple[torch.Tensor | None, ...],
) -> None:
    _choose_runs_kernel[count, layer.shape.kv_heads](
        *(*layer.rows, merits, chosen, first, *stages),
        MOST_RUNS=merits.shape[-1],
        MOST=layer.most,
        RUN=layer.run,
        KV_HEADS=layer.shape.kv_heads,
        LANES=LANES,
        num_stages=1,
    )
