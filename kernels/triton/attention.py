"""Ragged paged attention. Prefill, decode and verification are all the tasks of attention_plan.py."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.triton import attention_plan as plan
from greenroom.kernels.triton.cache import LayerCache, block_stride, layer_memory, read_heads
from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile
from greenroom.kernels.triton.skipping import extend_by_scores, kept_scores
from greenroom.kernels.triton.softmax import NO_PEAK, empty_part, extend, log_weight, merge, normalise
from greenroom.kernels.weights import Array
from greenroom.spec.block_layout import KV_BYTES

_SEGMENT = tl.constexpr(plan.SEGMENT)
_TASK_WORDS, _MERGE_WORDS = tl.constexpr(plan.TASK_WORDS), tl.constexpr(plan.MERGE_WORDS)
_MOST_PARTS = 4096
_MOST_PROGRAMS = 65535  # along a grid's second axis
_NARROW_TILES = 4  # a span that would need more of them gets wide ones


@triton.jit
def _visible(
    positions: Tile, places: Tile, begin: Scalar, end: Scalar, window: Scalar, SIGHT: tl.constexpr
) -> Tile:
    """SIGHT is the layer's `first_key`, `sees_ahead` and `is_anchored`. The last two move a task's ends."""
    distances = positions - places
    visible = places < end if SIGHT[1] else distances >= 0
    visible &= places >= begin if SIGHT[2] else distances < window
    if SIGHT[0] > 0:
        visible &= (places >= SIGHT[0]) | (distances == 0)
    return visible


@triton.jit
def _attend(
    queries: Tile,
    positions: Tile,
    head_memory: Pointer,
    stride: Scalar,
    table: Pointer,
    begin: Scalar,
    end: Scalar,
    scale: Scalar,
    window: Scalar,
    threshold: Scalar,
    SIGHT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLAB_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    KEYS: tl.constexpr,
) -> Tile:
    """The part for keys `begin` to `end`, which are taken in runs that start at absolute positions."""
    TO_VALUES: tl.constexpr = KV_HEADS * SLAB_STRIDE
    peak, weight, sums = empty_part(queries.shape[0], queries.shape[1])
    for first in range(begin // KEYS * KEYS, end, KEYS):
        places = first + tl.arange(0, KEYS)
        # What lies outside may be anyone's, or not a number, so it is never loaded.
        inside = (places >= begin) & (places < end)
        blocks = tl.load(table + places // BLOCK_SIZE, inside, 0).to(tl.int64)
        slabs, tokens = head_memory + blocks * stride, places % BLOCK_SIZE
        keys = read_heads(slabs, tokens, inside, queries, DIM, BLOCK_SIZE, HEAD_STRIDE, NATIVE_FP8)
        slabs += TO_VALUES
        visible = _visible(positions[:, None], places[None, :], begin, end, window, SIGHT)
        if threshold is None:
            values = read_heads(slabs, tokens, inside, queries, DIM, BLOCK_SIZE, HEAD_STRIDE, NATIVE_FP8)
            peak, weight, sums = extend(peak, weight, sums, queries, keys, values, visible, scale)
        else:
            least = tl.minimum(threshold / (positions + 1), 1.0)
            scores, new_peak = kept_scores(peak, queries, keys, visible, scale, least)
            wanted = inside & (tl.max(scores, 0) > float("-inf"))
            if tl.max(wanted.to(tl.int32), 0) > 0:
                values = read_heads(slabs, tokens, wanted, queries, DIM, BLOCK_SIZE, HEAD_STRIDE, NATIVE_FP8)
                peak, weight, sums = extend_by_scores(peak, weight, sums, new_peak, scores, values)
    return peak, weight, sums


@triton.jit
def _attention_kernel(
    words: Pointer,
    listing: Pointer,
    q: Pointer,
    address: Pointer,
    sinks: Pointer,
    part_sums: Pointer,
    part_weights: Pointer,
    out: Pointer,
    log_weights: Pointer,
    scale: Scalar,
    window: Scalar,
    threshold: Scalar,
    SIGHT: tl.constexpr,
    STRIPE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLAB_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    EXACT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0)
    rows = tl.arange(0, QUERIES) // GROUP
    heads = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    channels = tl.arange(0, CHANNELS)[None, :]
    memory, stride = layer_memory(address, ELEMENT) + kv_head * SLAB_STRIDE, block_stride(address)
    tasks = words + tl.load(listing)

    # A graph fixes the grid, so the number of tasks is read here.
    for index in range(tl.program_id(1), tl.load(listing + 1), tl.num_programs(1)):
        task = tasks + index * _TASK_WORDS
        live, positions = rows < tl.load(task + 1), tl.load(task + 2) + rows
        table, begin, end = words + tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
        places = (((tl.load(task).to(tl.int64) + rows) * HEADS + heads) * DIM)[:, None] + channels
        wanted = live[:, None] & (channels < DIM)
        queries = tl.load(q + places, wanted, 0.0)

        if STRIPE[0] > 1:  # each row's last entry
            positions = (positions + 1 + STRIPE[1]) // STRIPE[0] - 1
        if threshold is not None:  # a row that is not there must keep no page
            positions = tl.where(live, positions, -1)
        if EXACT and threshold is None:
            peak, weight, sums = empty_part(QUERIES, CHANNELS)
            for edge in range(begin // _SEGMENT * _SEGMENT, end, _SEGMENT):
                own_begin, own_end = tl.maximum(begin, edge), tl.minimum(end, edge + _SEGMENT)
                later_peak, later_weight, later_sums = _attend(
                    queries, positions, memory, stride, table, own_begin, own_end, scale, window,
                    None, SIGHT, KV_HEADS, DIM, BLOCK_SIZE, HEAD_STRIDE, SLAB_STRIDE, NATIVE_FP8, KEYS,
                )  # fmt: skip
                peak, weight, sums = merge(peak, weight, sums, later_peak, later_weight, later_sums)
        else:
            peak, weight, sums = _attend(
                queries, positions, memory, stride, table, begin, end, scale, window,
                threshold, SIGHT, KV_HEADS, DIM, BLOCK_SIZE, HEAD_STRIDE, SLAB_STRIDE, NATIVE_FP8, KEYS,
            )  # fmt: skip

        first_part = tl.load(task + 6).to(tl.int64)
        if first_part < 0:
            tl.store(out + places, normalise(peak, weight, sums, sinks, heads), wanted)
            if log_weights is not None:
                own = (tl.load(task).to(tl.int64) + rows) * HEADS + heads
                tl.store(log_weights + own, log_weight(peak, weight), live)
        else:
            parts = (first_part + rows) * HEADS + heads
            tl.store(part_sums + parts[:, None] * CHANNELS + channels, sums, live[:, None])
            tl.store(part_weights + 2 * parts, peak, live)
            tl.store(part_weights + 2 * parts + 1, weight, live)


@triton.jit
def _merge_kernel(
    words: Pointer,
    listing: Pointer,
    sinks: Pointer,
    part_sums: Pointer,
    part_weights: Pointer,
    out: Pointer,
    log_weights: Pointer,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(listing + 1):
        return
    entry = words + tl.load(listing) + tl.program_id(0) * _MERGE_WORDS
    head, channels = tl.program_id(1) + tl.arange(0, 1), tl.arange(0, CHANNELS)[None, :]
    count, distance = tl.load(entry + 3), tl.load(entry + 2) * HEADS
    first_part = tl.load(entry + 1).to(tl.int64) * HEADS + tl.program_id(1)
    peak, weight, sums = empty_part(1, CHANNELS)
    # The exact order is one part at a time, which is unrolled so that the loads overlap.
    for first in tl.range(0, count, PARTS, loop_unroll_factor=8 if PARTS == 1 else 1):
        indices = first + tl.arange(0, PARTS)
        parts, live = first_part + indices * distance, indices < count
        peaks = tl.load(part_weights + 2 * parts, live, NO_PEAK)
        later_peak = tl.max(peaks, 0, keep_dims=True)
        shares = tl.exp2(peaks - later_peak)
        later_weight = tl.sum(shares * tl.load(part_weights + 2 * parts + 1, live, 0.0), 0, keep_dims=True)
        each = tl.load(part_sums + parts[:, None] * CHANNELS + channels, live[:, None], 0.0)
        later_sums = tl.sum(shares[:, None] * each, 0, keep_dims=True)
        peak, weight, sums = merge(peak, weight, sums, later_peak, later_weight, later_sums)
    places = ((tl.load(entry).to(tl.int64) * HEADS + head) * DIM)[:, None] + channels
    tl.store(out + places, normalise(peak, weight, sums, sinks, head), channels < DIM)
    if log_weights is not None:
        tl.store(log_weights + tl.load(entry).to(tl.int64) * HEADS + head, log_weight(peak, weight))


class Counts(NamedTuple):
    narrow: int
    wide: int
    merges: int


class Sparing(NamedTuple):
    """What attention leaves out."""

    prompts_only: bool = False  # later rows are another kernel's
    threshold: float | None = None  # of skip-softmax. It needs a row's keys in order, so none are split


DENSE = Sparing()


@dataclass(frozen=True)
class _Tiling:
    splitter: plan.Splitter
    queries: int
    keys: int
    warps: int
    stages: int


class Attention:
    """Plans and launches attention for the layers of one shape, window and cache group.

    Tiles are narrow for decoding and wide for prefill. For exactness there is just one kind, since
    the order of a sum follows the tile's shape.
    """

    LISTING_WORDS = 12  # (place, count) of the narrow tasks, wide tasks and merges, each aligned

    def __init__(
        self,
        device: Device,
        layer: AttentionLayer,
        dtype: str,
        kv_dtype: str,
        exact: bool,
        sparing: Sparing = DENSE,
    ) -> None:
        self.sparing = sparing
        self._room = _MOST_PARTS if sparing.threshold is None else 0
        self._device = device
        self._layer = layer
        self._exact = exact
        self._channels = channels = max(16, triton.next_power_of_2(layer.head_dim))
        self._part_sums = device.empty((_MOST_PARTS, layer.heads, channels), torch.float32)
        self._part_weights = device.empty((_MOST_PARTS, layer.heads, 2), torch.float32)

        # The sizes are the largest that fit shared memory and registers, as the compiler reports them.
        group, head_bytes = layer.heads // layer.kv_heads, channels * max(KV_BYTES[dtype], KV_BYTES[kv_dtype])
        roomy = head_bytes <= 256 and dtype != "float32"
        widens_by_hand = kv_dtype == "int8" or (kv_dtype == "fp8" and not device.converts_fp8)
        keys = 64 if roomy and device.shared_bytes > 64 << 10 and not widens_by_hand else 32
        keys = keys if head_bytes <= 512 else 16

        def tiling(queries: int, warps: int, waves: int, stages: int) -> _Tiling:
            queries = max(queries, triton.next_power_of_2(group))
            tasks = triton.cdiv(waves * device.processors, layer.kv_heads)
            window, stripe = layer.window or plan.NO_WINDOW, (layer.store.every, layer.store.shift)
            splitter = plan.Splitter(
                queries // group, window, tasks, exact, layer.sees_ahead, layer.is_anchored, stripe
            )
            return _Tiling(
                splitter, queries, keys, warps, stages if roomy and device.shared_bytes > 128 << 10 else 2
            )

        # The block table's loads take half of the stages, so five keep two runs of keys on their way.
        self._narrow = tiling(32 if exact else 16, warps=4, waves=8, stages=5)
        queries = 32 if not roomy else 64 if kv_dtype == "int8" else 128
        self._wide = self._narrow if exact else tiling(queries, 8 if roomy else 4, waves=2, stages=3)

    def most_words(self, rows: int) -> int:
        return (rows + _MOST_PARTS) * plan.TASK_WORDS + rows * plan.MERGE_WORDS

    def plan(self, spans: plan.Spans, all_narrow: bool) -> tuple[Array, Array, Array]:
        """The narrow tasks, the wide tasks and the merges."""
        is_wide = spans.counts > _NARROW_TILES * self._narrow.splitter.rows_per_tile
        if all_narrow or self._exact or not is_wide.any():
            narrow = self._narrow.splitter.cut(spans, 0, self._room)
            return narrow.tasks, narrow.tasks[:0], narrow.merges
        narrow = self._narrow.splitter.cut(spans.select(~is_wide), 0, self._room)
        wide = self._wide.splitter.cut(spans.select(is_wide), narrow.end_of_parts, self._room)
        return narrow.tasks, wide.tasks, np.concatenate([narrow.merges, wide.merges])

    def counts_for_graph(self, rows: int) -> Counts:
        """A grid that serves any narrow plan of this many rows."""
        return Counts(rows + self._narrow.splitter.wanted_tasks, 0, rows)

    def launch(
        self,
        queries: torch.Tensor,
        out: torch.Tensor,
        counts: Counts,
        *,
        words: torch.Tensor,
        listing: torch.Tensor,
        cache: LayerCache,
        scale: float,
        sinks: torch.Tensor | None,
        log_weights: torch.Tensor | None = None,
    ) -> None:
        layer, parts = self._layer, (self._part_sums, self._part_weights)
        # Fused multiply-adds might be chosen differently in the two kernels that merge.
        common = {"HEADS": layer.heads, "DIM": layer.head_dim, "enable_fp_fusion": not self._exact}
        for tiling, count, at in ((self._narrow, counts.narrow, 0), (self._wide, counts.wide, 4)):
            if count:
                _attention_kernel[layer.kv_heads, min(count, _MOST_PROGRAMS)](
                    *(words, listing[at:], queries, cache.address, sinks, *parts, out, log_weights),
                    *(scale, tiling.splitter.window, self.sparing.threshold),
                    SIGHT=(layer.first_key, layer.sees_ahead, layer.is_anchored),
                    STRIPE=tiling.splitter.stripe,
                    KV_HEADS=layer.kv_heads,
                    ELEMENT=cache.element,
                    BLOCK_SIZE=cache.block_size,
                    HEAD_STRIDE=cache.head_stride,
                    SLAB_STRIDE=cache.slab_stride,
                    NATIVE_FP8=self._device.converts_fp8,
                    EXACT=self._exact,
                    QUERIES=tiling.queries,
                    KEYS=tiling.keys,
                    CHANNELS=self._channels,
                    num_warps=tiling.warps,
                    num_stages=tiling.stages,
                    **common,
                )
        if counts.merges:
            shape = {"PARTS": 1, "num_warps": 1} if self._exact else {"PARTS": 32, "num_warps": 4}
            _merge_kernel[counts.merges, layer.heads](
                words,
                listing[8:],
                sinks,
                *parts,
                out,
                log_weights,
                CHANNELS=self._channels,
                **shape,
                **common,
            )
