"""Attention of many heads to shared entries. One row's heads are the rows of each product.

A row's entries are listed recent ones first, and cut into segments. Each is a program that leaves a part,
and a second kernel merges the parts in order. For exactness the cut follows the row's own count alone.
"""

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.entries import Entries, find_entries, open_store, read_entries, read_scales
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, dot
from greenroom.kernels.triton.softmax import LOG2_E, empty_part, log_weight, merge, normalise

SHORTEST_SEGMENT = tl.constexpr(256)
_MOST_SEGMENTS = 16
_PART_BYTES = 128 << 20  # rows go in batches whose parts fit


@triton.jit
def _plan(position: Scalar, window: Scalar, most_lasting: Scalar, cuts: Scalar, EVERY: tl.constexpr) -> Tile:
    """How many of a row's entries are recent, how many there are, and a segment's length."""
    recent = tl.minimum(position + 1, window)
    count = recent + tl.minimum((position + 1) // EVERY, most_lasting)
    return recent, count, tl.cdiv(tl.maximum(count, 1), cuts * SHORTEST_SEGMENT) * SHORTEST_SEGMENT


@triton.jit
def _heads(x: Pointer, heads: Tile, HEADS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr) -> Tile:
    channels = tl.arange(0, CHANNELS)[None, :]
    return tl.load(x + heads[:, None] * DIM + channels, (heads < HEADS)[:, None] & (channels < DIM), 0.0)


@triton.jit(do_not_specialize=["first_row", "cuts"])
def _latent_attention_kernel(
    first_row: Scalar,
    positions: Pointer,
    window: Scalar,
    most_lasting: Scalar,
    cuts: Scalar,
    part_sums: Pointer,
    part_weights: Pointer,
    tables: Pointer,
    address: Pointer,
    recent_tables: Pointer,
    recent_address: Pointer,
    words: Pointer,
    q: Pointer,
    q_stride: Scalar,
    rest: Pointer,
    rest_stride: Scalar,
    selection: Pointer,
    scale: Scalar,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    EVERY: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    REST: tl.constexpr,
    REST_CHANNELS: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(2)).to(tl.int64)
    position, table = tl.load(positions + row), tl.load(tables + row)
    recent, count, length = _plan(position, window, most_lasting, cuts, EVERY)
    begin = tl.program_id(1) * length
    if (table < 0) | (begin >= count):
        return
    end, heads = tl.minimum(count, begin + length), tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    queries = _heads(q + row * q_stride, heads, HEADS, DIM, CHANNELS)
    if rest is not None:
        others = _heads(rest + row * rest_stride, heads, HEADS, REST, REST_CHANNELS)
    store = open_store(words + table, address, ELEMENT)
    if recent_tables is not None:
        near_store = open_store(words + tl.load(recent_tables + row), recent_address, ELEMENT)

    peak, weight, sums = empty_part(QUERIES, CHANNELS)
    for first in range(begin, end, KEYS):
        items = first + tl.arange(0, KEYS)
        live, is_recent, indices = items < end, items < recent, tl.maximum(items - recent, 0)
        if selection is not None:
            indices = tl.load(selection + row * most_lasting + indices, live & ~is_recent, 0)
        starts, scales = find_entries(store, indices, live & ~is_recent, BLOCK_SIZE // EVERY, STRIDE)
        if recent_tables is not None:
            tokens = position + 1 - recent + items
            near_starts, near_scales = find_entries(near_store, tokens, is_recent, BLOCK_SIZE, STRIDE)
            starts = tl.where(is_recent, near_starts, starts)
            scales = tl.where(is_recent, near_scales, scales)
        values = read_entries(starts, live, queries, DIM, NATIVE_FP8)
        scores = dot(queries, tl.trans(values), None)
        if rest is not None:
            scores = dot(others, tl.trans(read_entries(starts + DIM, live, others, REST, NATIVE_FP8)), scores)
        sizes = read_scales(starts, scales, live)[None, :]
        if FIRST_KEY > 0:
            last_tokens = tl.where(is_recent, position + 1 - recent + items, (indices + 1) * EVERY - 1)
            is_hidden = (last_tokens < FIRST_KEY) & (last_tokens != position)
            live &= ~(is_hidden if selection is None else is_hidden & is_recent)
        scores = tl.where(live[None, :], scores * sizes * (scale * LOG2_E), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        sums = dot((shares * sizes).to(values.dtype), values, sums * decay[:, None])
        peak, weight = new_peak, weight * decay + tl.sum(shares, 1)

    parts = (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * HEADS + heads
    tl.store(part_sums + parts[:, None] * CHANNELS + tl.arange(0, CHANNELS), sums, (heads < HEADS)[:, None])
    tl.store(part_weights + 2 * parts, peak, heads < HEADS)
    tl.store(part_weights + 2 * parts + 1, weight, heads < HEADS)


@triton.jit(do_not_specialize=["first_row", "cuts", "segments"])
def _latent_merge_kernel(
    first_row: Scalar,
    positions: Pointer,
    window: Scalar,
    most_lasting: Scalar,
    cuts: Scalar,
    part_sums: Pointer,
    part_weights: Pointer,
    tables: Pointer,
    segments: Scalar,
    sinks: Pointer,
    out: Pointer,
    log_weights: Pointer,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    EVERY: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(1)).to(tl.int64)
    if tl.load(tables + row) < 0:
        return
    _, count, length = _plan(tl.load(positions + row), window, most_lasting, cuts, EVERY)
    wanted, channels = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, CHANNELS)[None, :]
    heads = tl.minimum(wanted, HEADS - 1)
    peak, weight, sums = empty_part(QUERIES, CHANNELS)
    for segment in range(tl.cdiv(count, length)):
        parts = (tl.program_id(1).to(tl.int64) * segments + segment) * HEADS + heads
        later_peak, later_weight = tl.load(part_weights + 2 * parts), tl.load(part_weights + 2 * parts + 1)
        later_sums = tl.load(part_sums + parts[:, None] * CHANNELS + channels)
        peak, weight, sums = merge(peak, weight, sums, later_peak, later_weight, later_sums)
    places = out + (row * HEADS + heads)[:, None] * DIM + channels
    tl.store(
        places, normalise(peak, weight, sums, sinks, heads), (wanted < HEADS)[:, None] & (channels < DIM)
    )
    if log_weights is not None:
        tl.store(log_weights + row * HEADS + heads, log_weight(peak, weight), wanted < HEADS)


def tile_width(size: int) -> int:
    """Tensor cores take no fewer than 16."""
    return int(max(16, triton.next_power_of_2(size)))


class LatentAttention:
    """Launches attention for the layers whose heads have one shape."""

    def __init__(self, device: Device, heads: int, dim: int, max_rows: int, exact: bool) -> None:
        self._device, self._heads, self._dim, self._exact = device, heads, dim, exact
        channels = tile_width(dim)
        parts = max(_MOST_SEGMENTS, min(max_rows * _MOST_SEGMENTS, _PART_BYTES // (4 * heads * channels)))
        self._sums = device.empty((parts, heads, channels), torch.float32)
        self._weights = device.empty((parts, heads, 2), torch.float32)

    def launch(
        self,
        out: torch.Tensor,
        queries: torch.Tensor,
        rest: torch.Tensor | None,
        selection: torch.Tensor | None,
        *,
        recent: tuple[Entries, torch.Tensor] | None,
        lasting: tuple[Entries, torch.Tensor] | None,
        most_lasting: int,
        positions: torch.Tensor,
        words: torch.Tensor,
        scale: float,
        first_key: int,
        sinks: torch.Tensor | None,
        log_weights: torch.Tensor | None,
    ) -> None:
        """Each store comes with where its rows' tables start in `words`."""
        either = lasting or recent
        assert either
        (store, cache), tables = either
        window = (recent[0].store.reach or 0) + 1 if recent else 0
        channels, device = self._sums.shape[2], self._device
        # The sizes are the largest that fit shared memory and registers, as the compiler reports them.
        entry_bytes = channels * max(queries.itemsize, cache.element.primitive_bitwidth // 8)
        roomy = entry_bytes <= 1024 and device.shared_bytes > 128 << 10
        widens_by_hand = cache.element == tl.int8 or (cache.element == tl.uint8 and not device.converts_fp8)
        height = min(tile_width(self._heads), 32 if roomy else 16)
        keys = 32 if roomy and not widens_by_hand else 16
        tiles = triton.cdiv(self._heads, height)

        enough = triton.cdiv(4 * device.processors, len(out) * tiles)
        cuts = _MOST_SEGMENTS if self._exact else min(_MOST_SEGMENTS, enough)
        segments = min(cuts, triton.cdiv(window + most_lasting, SHORTEST_SEGMENT.value))
        plan = (positions, window, most_lasting, cuts, self._sums, self._weights, tables)
        shape = {"HEADS": self._heads, "DIM": self._dim, "CHANNELS": channels, "EVERY": store.every}
        batch = min(len(self._sums) // segments, 65535)
        for first in range(0, len(out), batch):
            rows = min(batch, len(out) - first)
            _latent_attention_kernel[tiles, segments, rows](
                *(first, *plan, cache.address),
                *((recent[1], recent[0].cache.address) if recent else (None, None)),
                *(words, queries, queries.stride(0), rest, 0 if rest is None else rest.stride(0)),
                *(selection, scale),
                FIRST_KEY=first_key,
                REST=store.width - self._dim,
                REST_CHANNELS=tile_width(store.width - self._dim),
                ELEMENT=cache.element,
                BLOCK_SIZE=cache.block_size,
                STRIDE=cache.head_stride,
                NATIVE_FP8=device.converts_fp8,
                QUERIES=height,
                KEYS=keys,
                num_warps=8 if channels > 128 else 4,
                num_stages=3 if roomy else 1,
                **shape,
            )
            height_of_merge = max(1, 1024 // channels)
            _latent_merge_kernel[triton.cdiv(self._heads, height_of_merge), rows](
                first, *plan, segments, sinks, out, log_weights, QUERIES=height_of_merge, **shape
            )
