"""Stores of one vector for every few tokens: how kernels find, read and write an entry, and RoPE.

Such a store's part of a block is [entry][channel], followed in int8 by a scale for each entry.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.cache import LayerCache, block_stride, layer_memory, scale_places, store_heads
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, from_fp8, row_tile, tile_places
from greenroom.spec.cache_shape import Store


class Entries(NamedTuple):
    """A store, with its place."""

    store: Store
    cache: LayerCache

    @property
    def per_block(self) -> int:
        return self.store.entries(self.cache.block_size)


@triton.jit
def open_store(table: Pointer, address: Pointer, ELEMENT: tl.constexpr) -> Tile:
    """For `find_entries`. Inside a loop these loads would be pipelined, and lose their alignment."""
    return table, layer_memory(address, ELEMENT), block_stride(address)


@triton.jit
def find_entries(
    store: Tile, indices: Tile, live: Tile, PER_BLOCK: tl.constexpr, STRIDE: tl.constexpr
) -> Tile:
    """Where their channels begin, and where their scales would be."""
    table, memory, stride = store
    blocks = tl.load(table + indices // PER_BLOCK, live, 0).to(tl.int64)
    slabs, slots = memory + blocks * stride, indices % PER_BLOCK
    return slabs + slots * STRIDE, scale_places(slabs, slots, PER_BLOCK, STRIDE)


@triton.jit
def read_entries(starts: Tile, live: Tile, like: Tile, WIDTH: tl.constexpr, NATIVE_FP8: tl.constexpr) -> Tile:
    """`WIDTH` channels of each, in a tile with the width and type of `like`. See `read_scales` too."""
    channels = tl.arange(0, like.shape[1])[None, :]
    values = tl.load(starts[:, None] + channels, live[:, None] & (channels < WIDTH), 0)
    if values.dtype == tl.uint8:
        values = from_fp8(values, NATIVE_FP8)
    if values.dtype != like.dtype:
        values = values.to(tl.float32).to(like.dtype)
    return values


@triton.jit
def read_scales(starts: Tile, scales: Tile, live: Tile) -> Tile:
    """They go on an entry's score and weight, which is one product in place of one for each channel."""
    if starts.dtype.element_ty == tl.int8:
        values = tl.load(scales, live, 0.0)
    else:
        values = tl.full(live.shape, 1.0, tl.float32)
    return values


@triton.jit
def _normed(
    heads: Tile, channels: Tile, live: Tile, weight: Pointer, inverse: Tile, NORMED: tl.constexpr
) -> Tile:
    values = tl.load(heads + channels, live, 0.0).to(tl.float32)
    if weight is not None:
        normed = values * inverse * tl.load(weight + channels, channels < NORMED, 0.0)
        values = tl.where(channels < NORMED, normed, values)
    return values


@triton.jit(do_not_specialize=["num_heads"])
def _turn_kernel(
    x: Pointer,
    x_stride: Scalar,
    num_heads: Scalar,
    weight: Pointer,
    epsilon: Scalar,
    rotation: Pointer,
    direction: Scalar,
    out: Pointer,
    slots: Pointer,
    address: Pointer,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMED: tl.constexpr,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    EVERY: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile's row is one head of one token. It goes to `out`, or else to the cache."""
    items, channels, live = tile_places(num_heads, WIDTH, ROWS, COLUMNS)
    rows = items // HEADS
    heads, inverse = x + rows * x_stride + items % HEADS * WIDTH, 1.0
    if weight is not None:
        part = tl.load(heads + channels, live & (channels < NORMED), 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(part * part, 1, keep_dims=True) / NORMED + epsilon)
    values = _normed(heads, channels, live, weight, inverse, NORMED)
    if rotation is not None:
        own = channels - FIRST
        inside = (own >= 0) & (own < 2 * PAIRS)
        if INTERLEAVED:
            pairs, leads, gap = own >> 1, own & 1 == 0, 1
        else:
            pairs, leads, gap = tl.where(own < PAIRS, own, own - PAIRS), own < PAIRS, PAIRS
        partners = tl.where(inside, channels + tl.where(leads, gap, -gap), 0)
        others = _normed(heads, partners, live & inside, weight, inverse, NORMED)
        cos = tl.load(rotation + rows * 2 * PAIRS + pairs, live & inside, 1.0)
        sin = tl.load(rotation + rows * 2 * PAIRS + PAIRS + pairs, live & inside, 0.0) * direction
        values = values * cos + others * tl.where(leads, -sin, sin)
    if out is not None:
        tl.store(out + items * WIDTH + channels, values, live)
    else:
        slot = tl.load(slots + rows, items < num_heads, -1).to(tl.int64)
        kept = (slot >= 0) & ((slot + 1) % EVERY == 0)
        slabs = layer_memory(address, ELEMENT) + slot // BLOCK_SIZE * block_stride(address)
        entries = slot % BLOCK_SIZE // EVERY
        store_heads(
            slabs, entries, channels, 0, values, values, kept, live & kept, BLOCK_SIZE // EVERY, STRIDE
        )


def turn(
    x: torch.Tensor,
    out: torch.Tensor,
    rotation: torch.Tensor,
    *,
    heads: int,
    first: int,
    interleaved: bool,
    backwards: bool,
) -> None:
    width = x.shape[1] // heads
    grid, tile = row_tile(len(x) * heads, width, whole=True)
    _turn_kernel[grid](
        *(x, x.stride(0), len(x) * heads, None, 0.0, rotation, -1.0 if backwards else 1.0, out, None, None),
        *(heads, width, 0, first, rotation.shape[1] // 2, interleaved, None, 0, 0, 0),
        **tile,
    )


def write(
    x: torch.Tensor,
    rotation: torch.Tensor | None = None,
    *,
    entries: Entries,
    slots: torch.Tensor,
    weight: torch.Tensor | None = None,
    epsilon: float = 0.0,
    first: int = 0,
    interleaved: bool = False,
) -> None:
    """A padding row's slot is -1."""
    store, cache = entries
    grid, tile = row_tile(len(x), store.width, whole=True)
    _turn_kernel[grid](
        *(x, x.stride(0), len(x), weight, epsilon, rotation, 1.0, None, slots, cache.address),
        HEADS=1,
        WIDTH=store.width,
        NORMED=0 if weight is None else len(weight),
        FIRST=first,
        PAIRS=0 if rotation is None else rotation.shape[1] // 2,
        INTERLEAVED=interleaved,
        ELEMENT=cache.element,
        BLOCK_SIZE=cache.block_size,
        EVERY=store.every,
        STRIDE=cache.head_stride,
        **tile,
    )
