"""What the kernels of sparse attention share. Most have a program for each row and KV head.

A row's selection for a KV head is a count, and then that many runs in ascending order.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.triton.cache import LayerCache
from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.inputs import Column, StepInputs
from greenroom.kernels.triton.numerics import HIGHEST_KEY, LOWEST_KEY, Pointer, Scalar, Tile
from greenroom.kernels.triton.ranking import best_of_lanes, kth_key, read_run
from greenroom.spec.block_layout import KV_BYTES
from greenroom.spec.sparsity import SHELF_RUNS

SHELF = tl.constexpr(SHELF_RUNS)
LANES = 512


@dataclass(frozen=True)
class SparseLayer:
    """A layer's part of the cache, and the rows that select from it."""

    device: Device
    inputs: StepInputs
    shape: AttentionLayer
    cache: LayerCache
    tables: Column
    prompt_lengths: Column | None  # if the prompt's rows do not select
    run: int
    most: int  # runs in a selection

    @property
    def rows(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The arguments of `selects`."""
        lengths = self.prompt_lengths.on_device if self.prompt_lengths else None
        return self.tables.on_device, self.inputs.positions.on_device, lengths

    @property
    def group(self) -> int:
        return self.shape.heads // self.shape.kv_heads

    @property
    def splits(self) -> int:
        """How many programs share a row's runs, where their order does not matter."""
        return min(16, self.device.processors)

    def geometry(self, cache: LayerCache | None = None, dim: int = 0) -> dict[str, Any]:
        """What a kernel needs to read its keys, or those of another store."""
        cache, dim = cache or self.cache, dim or self.shape.head_dim
        return {
            "KV_HEADS": self.shape.kv_heads,
            "DIM": dim,
            "CHANNELS": max(16, triton.next_power_of_2(dim)),
            "ELEMENT": cache.element,
            "BLOCK_SIZE": cache.block_size,
            "HEAD_STRIDE": cache.head_stride,
            "SLAB_STRIDE": cache.slab_stride,
            "NATIVE_FP8": self.device.converts_fp8,
        }

    def keys_at_once(self, queries: torch.Tensor, dim: int = 0) -> int:
        size = max(queries.dtype.itemsize, KV_BYTES["bfloat16"], self.cache.element.primitive_bitwidth // 8)
        head_bytes = (dim or self.shape.head_dim) * size
        return (
            64
            if head_bytes <= 256 and self.device.shared_bytes > 64 << 10
            else 32
            if head_bytes <= 512
            else 16
        )


@triton.jit
def selects(row: Scalar, tables: Pointer, positions: Pointer, prompt_lengths: Pointer) -> Scalar:
    """Whether a row is neither padding nor dense."""
    does = tl.load(tables + row) >= 0
    if prompt_lengths is not None:
        does &= tl.load(positions + row) >= tl.load(prompt_lengths + row)
    return does


@triton.jit
def group_places(
    row: Scalar,
    kv_head: Scalar,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> Tile:
    """Of the queries that share a KV head, and which of them exist."""
    members, channels = tl.arange(0, QUERIES)[:, None], tl.arange(0, CHANNELS)[None, :]
    places = ((row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + members) * DIM + channels
    return places, (members < GROUP) & (channels < DIM)


@triton.jit
def shelf_at(indices: Tile, kept: Pointer, num_kept: Scalar, evicted: Scalar) -> Tile:
    """A sequence's shelves are those that eviction kept, and then all the later ones."""
    is_old = indices < num_kept
    return tl.where(is_old, tl.load(kept + indices, is_old, 0), indices + evicted)


@triton.jit
def write_best(
    merits: Pointer,
    count: Scalar,
    most: Scalar,
    to: Pointer,
    kept: Pointer,
    num_kept: Scalar,
    evicted: Scalar,
    LANES: tl.constexpr,
) -> None:
    """The indices of the best, in ascending order. With `kept`, they are runs among its shelves."""
    floor = tl.full((), LOWEST_KEY + 1, tl.int64)
    if count > most:
        floor = kth_key(merits, most, best_of_lanes(merits, HIGHEST_KEY, count, LANES), count, LANES)
    taken = 0
    for first in range(0, count, LANES):
        indices, _merits, keys = read_run(merits, first, count, LANES)
        is_best = (keys >= floor).to(tl.int32)
        if kept is not None:
            indices = shelf_at(indices // SHELF, kept, num_kept, evicted) * SHELF + indices % SHELF
        tl.store(to + taken + tl.cumsum(is_best, 0) - 1, indices, is_best > 0)
        taken += tl.sum(is_best, 0)
