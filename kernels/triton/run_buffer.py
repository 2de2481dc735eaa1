"""HiSparse: a layer's keys and values are in host memory, and each slot has copies of some runs here.

The first row of a span fetches the runs that it chose and lacks, over those least recently chosen.
Only runs that end before it are copied: no later step writes to them, so a copy cannot go stale.
Whatever a row does not find, attention reads from the host.

A home is a run's place in the buffer, which is laid out as blocks are.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from greenroom.kernels.backend import SequenceState, Span
from greenroom.kernels.triton.cache import block_stride, layer_memory, scale_places
from greenroom.kernels.triton.inputs import Column
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile
from greenroom.kernels.triton.runs import SparseLayer, selects
from greenroom.kernels.weights import Array
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.sizes import round_up
from greenroom.spec.sparsity import SELECTIONS_HELD

_FOLLOWS, _OPENS_SPAN, _OPENS_SEQUENCE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Openings:
    """Says of each row whether it is its span's first, and whether its slot's buffer is then of no use."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[SequenceState, int]] = {}

    def __call__(self, spans: list[Span]) -> Array:
        marks: list[int] = []
        for state, start, count, _ in spans:
            owner, before = self._latest.get(state.slot, (None, 0))
            goes_on = owner is state and before <= start
            marks += [(_OPENS_SPAN if goes_on else _OPENS_SEQUENCE).value] + [_FOLLOWS.value] * (count - 1)
            self._latest[state.slot] = state, start
        return np.array(marks)


@triton.jit
def _locate(
    runs: Pointer, homes: Pointer, count: Scalar, tags: Tile, places: Tile, MOST: tl.constexpr
) -> Tile:
    """Gives each chosen run its home, or -1. Returns which entries hold one, and the homes."""
    indices = tl.arange(0, MOST)
    tl.store(homes + indices, -1, indices < count)
    tl.debug_barrier()
    found, step = tl.zeros_like(tags), tl.full((), MOST // 2, tl.int32)
    while step > 0:  # to the last run that is not above the tag
        is_later = tl.load(runs + found + step, found + step < count, 1 << 30) <= tags
        found, step = found + tl.where(is_later, step, 0), step // 2
    hits = tl.load(runs + found) == tags
    tl.store(homes + found, places, hits)
    tl.debug_barrier()
    return hits, tl.load(homes + indices, indices < count, 0)


@triton.jit
def _look_up_runs_kernel(
    tables: Pointer,
    positions: Pointer,
    prompt_lengths: Pointer,
    openings: Pointer,
    slots: Pointer,
    chosen: Pointer,
    homes: Pointer,
    entries: Pointer,
    fetches: Pointer,
    counts: Pointer,
    LEADS: tl.constexpr,
    MOST: tl.constexpr,
    HELD: tl.constexpr,
    RUN: tl.constexpr,
    MOST_LANES: tl.constexpr,
    HELD_LANES: tl.constexpr,
) -> None:
    """For the rows that lead their spans, or else the others. Entries are (run, home), the stalest first."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    opening, slot = tl.load(openings + row), tl.load(slots + row)
    if (opening != _FOLLOWS) != LEADS:
        return
    ranks = tl.arange(0, HELD_LANES)
    held = ranks < HELD
    entries += (slot.to(tl.int64) * tl.num_programs(1) + kv_head) * (2 * HELD)
    if opening == _OPENS_SEQUENCE:
        tl.store(entries + ranks, -1, held)
        tl.store(entries + HELD + ranks, slot * HELD + ranks, held)
    tl.debug_barrier()
    own = (row.to(tl.int64) * tl.num_programs(1) + kv_head) * (1 + MOST)
    if selects(row, tables, positions, prompt_lengths) == 0:
        return
    count, runs, homes, fetches = tl.load(chosen + own), chosen + own + 1, homes + own + 1, fetches + own
    tags, places = tl.load(entries + ranks, held, -1), tl.load(entries + HELD + ranks, held, 0)
    hits, found = _locate(runs, homes, count, tags, places, MOST_LANES)
    indices = tl.arange(0, MOST_LANES)
    is_past = tl.load(runs + indices, indices < count, 1 << 30) < tl.load(positions + row) // RUN
    missing = (is_past & (found < 0)).to(tl.int32)
    num_missing = tl.sum(missing, 0)
    tl.atomic_add(counts, tl.sum(is_past.to(tl.int64), 0), sem="relaxed")
    tl.atomic_add(counts + 1, num_missing.to(tl.int64), sem="relaxed")
    if LEADS:
        tl.store(fetches, num_missing)
        tl.store(fetches + tl.cumsum(missing, 0), indices, missing > 0)
        tl.debug_barrier()
        ages = tl.cumsum((held & ~hits).to(tl.int32), 0)
        gives_way = held & ~hits & (ages <= num_missing)
        takers = tl.load(fetches + ages, gives_way, 0)
        tl.store(homes + takers, places, gives_way)
        tags = tl.where(gives_way, tl.load(runs + takers), tags)
        used = (hits | gives_way).to(tl.int32)
        behind = tl.cumsum(used, 0)
        ranks = tl.where(used > 0, HELD - tl.sum(used, 0) + behind - 1, ranks - behind)
        tl.store(entries + ranks, tags, held)
        tl.store(entries + HELD + ranks, places, held)


@triton.jit
def _fetch_runs_kernel(
    tables: Pointer,
    positions: Pointer,
    prompt_lengths: Pointer,
    openings: Pointer,
    words: Pointer,
    chosen: Pointer,
    homes: Pointer,
    fetches: Pointer,
    address: Pointer,
    buffer: Pointer,
    MOST: tl.constexpr,
    RUN: tl.constexpr,
    PIECE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLAB_STRIDE: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = RUN // PIECE  # each lies within a block
    row, kv_head = tl.program_id(0), tl.program_id(1)
    if (tl.load(openings + row) == _FOLLOWS) | (selects(row, tables, positions, prompt_lengths) == 0):
        return
    own, table = (row.to(tl.int64) * KV_HEADS + kv_head) * (1 + MOST), words + tl.load(tables + row)
    memory, stride = layer_memory(address, ELEMENT), block_stride(address)
    members, elements = tl.arange(0, PIECE), tl.arange(0, PIECE * CHANNELS)
    live = elements < PIECE * HEAD_STRIDE
    for piece in range(tl.program_id(2), tl.load(fetches + own) * PIECES, tl.num_programs(2)):
        index, offset = own + 1 + tl.load(fetches + own + 1 + piece // PIECES), piece % PIECES * PIECE
        token, place = tl.load(chosen + index) * RUN + offset, tl.load(homes + index) * RUN + offset
        source = memory + tl.load(table + token // BLOCK_SIZE).to(tl.int64) * stride
        target = buffer + (place // BLOCK_SIZE).to(tl.int64) * (2 * KV_HEADS * SLAB_STRIDE)
        token, place = token % BLOCK_SIZE, place % BLOCK_SIZE
        for half in tl.static_range(2):
            slab = (half * KV_HEADS + kv_head) * SLAB_STRIDE
            data = tl.load(source + slab + token * HEAD_STRIDE + elements, live)
            tl.store(target + slab + place * HEAD_STRIDE + elements, data, live)
            if tl.int8 == ELEMENT:
                scales = tl.load(scale_places(source + slab, token + members, BLOCK_SIZE, HEAD_STRIDE))
                tl.store(scale_places(target + slab, place + members, BLOCK_SIZE, HEAD_STRIDE), scales)


class BufferInputs(NamedTuple):
    openings: Column
    slots: Column
    counts: torch.Tensor  # earlier runs that rows chose, and those of them that were not here


class RunBuffer:
    def __init__(self, layer: SparseLayer, inputs: BufferInputs, slots: int, most_runs: int) -> None:
        self._layer = layer
        self._inputs = inputs
        self._held = min(SELECTIONS_HELD * layer.most, most_runs)
        cache, heads = layer.cache, layer.shape.kv_heads
        blocks = round_up(slots * self._held * layer.run, cache.block_size) // cache.block_size
        self.memory = layer.device.empty((blocks, 2 * heads, cache.slab_stride), cache.torch_element)
        self._entries = layer.device.empty((slots, heads, 2, self._held), torch.int32)

    def refill(self, chosen: torch.Tensor, homes: torch.Tensor, fetches: torch.Tensor) -> None:
        """All three have the shape of the selections. `fetches` lists indices into them."""
        layer, (openings, slots, counts) = self._layer, self._inputs
        grid, geometry = (len(chosen), layer.shape.kv_heads), layer.geometry()
        lanes = triton.next_power_of_2(self._held)
        for leads in (True, False):
            _look_up_runs_kernel[grid](
                *(*layer.rows, openings.on_device, slots.on_device),
                *(chosen, homes, self._entries, fetches, counts),
                LEADS=leads,
                MOST=layer.most,
                HELD=self._held,
                RUN=layer.run,
                MOST_LANES=triton.next_power_of_2(layer.most),
                HELD_LANES=lanes,
                num_warps=min(16, max(1, lanes // 128)),
                num_stages=1,
            )
        del geometry["DIM"], geometry["NATIVE_FP8"]
        _fetch_runs_kernel[*grid, layer.splits](
            *(*layer.rows, openings.on_device, layer.inputs.words),
            *(chosen, homes, fetches, layer.cache.address, self.memory),
            MOST=layer.most,
            RUN=layer.run,
            PIECE=min(layer.run, PAGE_TOKENS),
            num_warps=2,  # few enough that each thread moves 16 bytes at once
            **geometry,
        )
