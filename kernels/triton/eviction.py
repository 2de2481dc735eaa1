"""RocketKV's first stage: the prompt's last tokens vote, and the very last keeps the best shelves.

Votes are integers, so their sums do not depend on how the voters are spread over steps and programs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.cache import block_stride, layer_memory, read_heads
from greenroom.kernels.triton.inputs import Column
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, dot
from greenroom.kernels.triton.runs import LANES, SparseLayer, group_places, write_best
from greenroom.kernels.triton.softmax import LOG2_E, NO_PEAK
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.sparsity import ROCKET_RUN, SHELF_RUNS, VOTERS

_PAGE, _VOTERS = tl.constexpr(PAGE_TOKENS), tl.constexpr(VOTERS)
_SHELF_PAGES = tl.constexpr(ROCKET_RUN * SHELF_RUNS // PAGE_TOKENS)


@triton.jit
def _own(memory: Pointer, slots: Pointer, SIZE: tl.constexpr) -> Pointer:
    """The part for this program's sequence and KV head."""
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    return memory + (slot * tl.num_programs(1) + tl.program_id(1)) * SIZE


@triton.jit
def _open_vote_kernel(
    positions: Pointer,
    prompt_lengths: Pointer,
    nums_evicted: Pointer,
    slots: Pointer,
    votes: Pointer,
    SHELVES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    length = tl.load(prompt_lengths + row)
    if (tl.load(nums_evicted + row) > 0) & (tl.load(positions + row) == length - _VOTERS):
        votes = _own(votes, slots, SHELVES * _SHELF_PAGES)
        for first in range(0, tl.cdiv(length, _PAGE), LANES):
            pages = first + tl.arange(0, LANES)
            tl.store(votes + pages, 0, pages * _PAGE < length)


@triton.jit
def _scores(
    queries: Tile,
    memory: Pointer,
    stride: Scalar,
    table: Pointer,
    tokens: Tile,
    end: Scalar,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> Tile:
    inside = tokens < end
    slabs = memory + tl.load(table + tokens // BLOCK_SIZE, inside, 0).to(tl.int64) * stride
    keys = read_heads(slabs, tokens % BLOCK_SIZE, inside, queries, DIM, BLOCK_SIZE, HEAD_STRIDE, NATIVE_FP8)
    return tl.where(inside[None, :], dot(queries, tl.trans(keys), None) * LOG2_E, float("-inf"))


@triton.jit
def _vote_kernel(
    positions: Pointer,
    prompt_lengths: Pointer,
    nums_evicted: Pointer,
    slots: Pointer,
    votes: Pointer,
    tables: Pointer,
    words: Pointer,
    q: Pointer,
    address: Pointer,
    scale: Scalar,
    SHELVES: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLAB_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0), tl.program_id(1)
    end, length = tl.load(positions + row) + 1, tl.load(prompt_lengths + row)
    if (tl.load(nums_evicted + row) == 0) | (end <= length - _VOTERS) | (end > length):
        return
    places, live = group_places(row, kv_head, GROUP, KV_HEADS, DIM, QUERIES, CHANNELS)
    queries, table = tl.load(q + places, live, 0.0), words + tl.load(tables + row)
    memory, stride = layer_memory(address, ELEMENT) + kv_head * SLAB_STRIDE, block_stride(address)
    peak, weight = tl.full((QUERIES,), NO_PEAK, tl.float32), tl.full((QUERIES,), 0.0, tl.float32)
    for first in range(0, end, KEYS):
        tokens = first + tl.arange(0, KEYS)
        scores = _scores(
            queries, memory, stride, table, tokens, end, DIM, BLOCK_SIZE, HEAD_STRIDE, NATIVE_FP8
        )
        new_peak = tl.maximum(peak, tl.max(scores * scale, 1))
        weight = weight * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(scores * scale - new_peak[:, None]), 1)
        peak = new_peak

    worth = tl.where(tl.arange(0, QUERIES) < GROUP, (1 << 30) // (_VOTERS * GROUP) / weight, 0.0)
    votes = _own(votes, slots, SHELVES * _SHELF_PAGES)
    for first in range(0, end, KEYS):
        tokens = first + tl.arange(0, KEYS)
        scores = _scores(
            queries, memory, stride, table, tokens, end, DIM, BLOCK_SIZE, HEAD_STRIDE, NATIVE_FP8
        )
        shares = tl.sum(tl.exp2(scores * scale - peak[:, None]) * worth[:, None], 0)
        masses = tl.sum(tl.reshape(shares, (KEYS // _PAGE, _PAGE)), 1)
        pages = first // _PAGE + tl.arange(0, KEYS // _PAGE)
        tl.atomic_add(votes + pages, masses.to(tl.int32), pages * _PAGE < end, sem="relaxed")


@triton.jit
def _keep_shelves_kernel(
    positions: Pointer,
    prompt_lengths: Pointer,
    nums_evicted: Pointer,
    slots: Pointer,
    votes: Pointer,
    nums_kept: Pointer,
    merits: Pointer,
    kept: Pointer,
    SHELVES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if tl.load(positions + row) != tl.load(prompt_lengths + row) - 1:
        return
    most = tl.load(nums_kept + row)
    count = most + tl.load(nums_evicted + row)
    votes, merits = _own(votes, slots, SHELVES * _SHELF_PAGES), _own(merits, slots, SHELVES)
    for first in range(0, count, LANES):
        shelves, best = first + tl.arange(0, LANES), tl.full((LANES,), 0, tl.int32)
        for page in tl.static_range(_SHELF_PAGES + 2):
            places = votes + shelves * _SHELF_PAGES + (page - 1)
            best = tl.maximum(best, tl.load(places, (shelves > 0) & (shelves < count), 0))
        tl.store(merits + shelves, tl.where(shelves > 0, best.to(tl.float32), float("inf")), shelves < count)
    tl.debug_barrier()
    write_best(merits, count, most, _own(kept, slots, SHELVES), None, 0, 0, LANES)


class StageColumns(NamedTuple):
    """For each row, its sequence's slot and `Stages`."""

    slots: Column
    kept: Column
    evicted: Column
    channels: Column


class Eviction:
    """What one layer remembers for each slot."""

    def __init__(self, layer: SparseLayer, columns: StageColumns, slots: int, shelves: int) -> None:
        device, shape = layer.device, (slots, layer.shape.kv_heads, shelves)
        self._layer = layer
        self._columns = columns
        self._votes = device.empty((*shape, _SHELF_PAGES.value), torch.int32)
        self._merits = device.empty(shape, torch.float32)
        self._kept = device.empty(shape, torch.int32).zero_()

    @property
    def arguments(self) -> tuple[torch.Tensor, ...]:
        """For the second stage."""
        return self._kept, *(column.on_device for column in self._columns)

    def launch(self, queries: torch.Tensor) -> None:
        layer, (kept, slots, nums_kept, nums_evicted, _) = self._layer, self.arguments
        tables, *places = layer.rows
        grid, shelves = (len(queries), layer.shape.kv_heads), kept.shape[-1]
        ballot = (*places, nums_evicted, slots, self._votes)
        _open_vote_kernel[grid](*ballot, SHELVES=shelves, LANES=LANES)
        _vote_kernel[grid](
            *(*ballot, tables, layer.inputs.words, queries, layer.cache.address, layer.shape.scale),
            SHELVES=shelves,
            GROUP=layer.group,
            QUERIES=max(16, triton.next_power_of_2(layer.group)),
            KEYS=layer.keys_at_once(queries),
            num_stages=2,
            **layer.geometry(),
        )
        _keep_shelves_kernel[grid](
            *ballot, nums_kept, self._merits, kept, SHELVES=shelves, LANES=LANES, num_stages=1
        )
