"""The KV cache, and the kernels that fill it and move its blocks.

An attention layer's part of a block is [keys, values][head] of slabs. A slab is [token][channel], followed in
int8 by a float32 scale for each token. Kernels find the memory through a table of addresses, so graphs can
be captured before it exists, and it can take just the memory that they leave. That is also how
a store can lie in the host's memory: a block then has two parts, under one number.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from greenroom.kernels.backend import Capacity
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.placing import Places
from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, from_fp8, row_tile, tile_places, to_fp8
from greenroom.spec.block_layout import KV_BYTES, PAGE_TOKENS, BlockLayout, head_bytes
from greenroom.spec.cache_shape import Store, Stripe
from greenroom.spec.sizes import round_up

_ELEMENTS = {
    "float32": tl.float32,
    "float16": tl.float16,
    "bfloat16": tl.bfloat16,
    "fp8": tl.uint8,
    "int8": tl.int8,
}
_COPY_WORDS = 2048
_SMALLEST, _LARGEST = (
    tl.constexpr(torch.finfo(torch.float32).tiny),
    tl.constexpr(torch.finfo(torch.float32).max),
)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest even integer in a float's low bits


@dataclass(frozen=True)
class LayerCache:
    address: torch.Tensor  # two int64: that of its part of block 0, and the elements from a block to the next
    group: int
    element: tl.dtype
    block_size: int
    head_stride: int  # a vector's channels, padded so that every entry's are aligned
    slab_stride: int  # one vector of every entry

    @property
    def torch_element(self) -> torch.dtype:
        name = next(name for name, element in _ELEMENTS.items() if element == self.element)
        return torch.uint8 if name == "fp8" else getattr(torch, name)


class _Part(NamedTuple):
    """Some bytes of every block."""

    is_on_host: bool
    offset: int  # in that memory's share of a block
    place: int  # in a whole block
    size: int


class KvCache:
    def __init__(self, device: Device, capacity: Capacity) -> None:
        self.dtype = capacity.kv_dtype
        self.block_size = capacity.block_size
        self.num_blocks = 0
        self._device = device
        self._places = Places(capacity)
        self._host_stores = capacity.host_stores
        self._addresses: list[tuple[torch.Tensor, Store]] = []

    def add(self, store: Store) -> LayerCache:
        address, place = self._device.empty((2,), torch.int64).zero_(), self._places.of(store)
        self._addresses.append((address, store))
        slab = store.entries(self.block_size) * head_bytes(store.width, place.dtype) // KV_BYTES[place.dtype]
        head_stride = round_up(store.width, PAGE_TOKENS)
        block_size = store.entries(self.block_size) if isinstance(store, Stripe) else self.block_size
        return LayerCache(address, place.group, _ELEMENTS[place.dtype], block_size, head_stride, slab)

    @property
    def block_bytes(self) -> int:
        return self._places.block_bytes

    @property
    def layout(self) -> BlockLayout:
        return self._places.layout("rows")

    def allocate(self, num_blocks: int) -> None:
        """The memory is not cleared: kernels read only what was written."""
        self.num_blocks = num_blocks
        parts, shares = self._divide()
        self._parts = list(parts.values()) if self._host_stores else [_Part(False, 0, 0, self.block_bytes)]
        self._memories = {
            is_on_host: (self._device.pinned if is_on_host else self._device.empty)(
                (num_blocks, size), torch.uint8
            )
            for is_on_host, size in shares.items()
        }
        self.memory = self._memories[False].view(-1) if shares else self._device.empty((0,), torch.uint8)
        for address, store in self._addresses:
            memory = self._memories[parts[store].is_on_host]
            address[0].fill_(memory.data_ptr() + parts[store].offset)
            address[1].fill_(memory.shape[1] // KV_BYTES[self._places.of(store).dtype])

    def _divide(self) -> tuple[dict[Store, _Part], dict[bool, int]]:
        """Each store's part, and the bytes of a block on the host and not."""
        parts, filled = {}, Counter[tuple[bool, int]]()
        for store in dict.fromkeys(store for _, store in self._addresses):
            place, is_on_host = self._places.of(store), store.id in self._host_stores
            size = store.block_bytes(self.block_size, self.dtype)
            parts[store] = _Part(is_on_host, filled[is_on_host, place.group], place.offset, size)
            filled[is_on_host, place.group] += size
        return parts, {side: max(filled[key] for key in filled if key[0] == side) for side, _ in filled}

    def gather(self, blocks: torch.Tensor, out: torch.Tensor) -> None:
        """Row i of `out`, of `block_bytes` bytes, becomes block blocks[i]."""
        self._copy(blocks, out, to_cache=False)

    def scatter(self, blocks: torch.Tensor, data: torch.Tensor) -> None:
        """The reverse of `gather`."""
        self._copy(blocks, data, to_cache=True)

    def _copy(self, blocks: torch.Tensor, data: torch.Tensor, to_cache: bool) -> None:
        if data.shape != (len(blocks), self.block_bytes) or not data.is_contiguous():
            raise ValueError(f"{len(blocks)} blocks need as many rows of {self.block_bytes} bytes")
        for is_on_host, offset, place, size in self._parts if len(blocks) else ():
            inside = self._memories[is_on_host].view(torch.int32)[:, offset // 4 :]
            outside = data.view(torch.int32)[:, place // 4 :]
            _copy_kernel[triton.cdiv(size // 4, _COPY_WORDS), len(blocks)](
                *(inside, inside.stride(0), blocks, outside, outside.stride(0), size // 4),
                TO_CACHE=to_cache,
                BLOCK=_COPY_WORDS,
            )


@triton.jit
def _copy_kernel(
    cache: Pointer,
    cache_stride: Scalar,
    blocks: Pointer,
    data: Pointer,
    data_stride: Scalar,
    count: Scalar,
    TO_CACHE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, words = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = cache + tl.load(blocks + index).to(tl.int64) * cache_stride + words
    outside, live = data + index * data_stride + words, words < count
    if TO_CACHE:
        tl.store(inside, tl.load(outside, live), live)
    else:
        tl.store(outside, tl.load(inside, live), live)


@triton.jit
def block_stride(address: Pointer) -> Scalar:
    return tl.multiple_of(tl.load(address + 1), 16)


@triton.jit
def layer_memory(address: Pointer, ELEMENT: tl.constexpr) -> Pointer:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(ELEMENT)), 16)


@triton.jit
def scale_places(slabs: Tile, tokens: Tile, BLOCK_SIZE: tl.constexpr, HEAD_STRIDE: tl.constexpr) -> Tile:
    return (slabs + BLOCK_SIZE * HEAD_STRIDE).to(tl.pointer_type(tl.float32)) + tokens


@triton.jit
def read_heads(
    slabs: Tile,
    tokens: Tile,
    inside: Tile,
    like: Tile,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> Tile:
    """A head for each token, with the width and type of `like`."""
    channels = tl.arange(0, like.shape[1])[None, :]
    values = tl.load(
        (slabs + tokens * HEAD_STRIDE)[:, None] + channels, inside[:, None] & (channels < DIM), 0
    )
    if values.dtype == tl.int8:
        scales = tl.load(scale_places(slabs, tokens, BLOCK_SIZE, HEAD_STRIDE), inside, 0.0)
        values = values.to(tl.float32) * scales[:, None]
    elif values.dtype == tl.uint8:
        values = from_fp8(values, NATIVE_FP8)
    if values.dtype != like.dtype:
        values = values.to(tl.float32).to(like.dtype)
    return values


@triton.jit
def _to_int8(values: Tile, scales: Tile) -> Tile:
    # A plain division is approximate on a card, and would break ties differently from other back ends.
    codes = tl.div_rn(values, tl.maximum(scales, _SMALLEST).to(tl.float32))
    codes = tl.minimum(tl.maximum(codes, -127.0), 127.0)
    return (codes + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def store_heads(
    slabs: Tile,
    tokens: Tile,
    channels: Tile,
    gap: Tile,
    first: Tile,
    second: Tile,
    kept: Tile,
    live: Tile,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
) -> None:
    """Each row of `first` and `second` is half a head, `gap` apart, and is zero where not live."""
    if slabs.dtype.element_ty == tl.int8:
        largest = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1, keep_dims=True)
        # A scale is always finite, so that a weight of zero hides its token.
        scales = tl.div_rn(tl.where(largest < _LARGEST, largest, _LARGEST), 127.0)
        tl.store(scale_places(slabs, tokens, BLOCK_SIZE, HEAD_STRIDE), scales, kept)
        first, second = _to_int8(first, scales), _to_int8(second, scales)
    elif slabs.dtype.element_ty == tl.uint8:
        first, second = to_fp8(first), to_fp8(second)
    places = slabs + tokens * HEAD_STRIDE + channels
    tl.store(places, first, live)
    tl.store(places + gap, second, live)


@triton.jit
def _rotated(heads: Tile, live: Tile, cos: Tile, sin: Tile, gap: Tile) -> Tile:
    first, second = tl.load(heads, live, 0.0).to(tl.float32), tl.load(heads + gap, live, 0.0).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit(do_not_specialize=["num_heads"])
def _rotate_and_write_kernel(
    q: Pointer,
    q_stride: Scalar,
    k: Pointer,
    k_stride: Scalar,
    v: Pointer,
    v_stride: Scalar,
    rotation: Pointer,
    slots: Pointer,
    address: Pointer,
    queries: Pointer,
    num_heads: Scalar,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TURNING: tl.constexpr,
    ELEMENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLAB_STRIDE: tl.constexpr,
    HAS_VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile's row is one head of one token, and its columns are the pairs that turn together."""
    HALF: tl.constexpr = DIM // 2
    items, pairs, live = tile_places(num_heads, HALF, ROWS, COLUMNS)
    rows, heads = items // HEADS, items % HEADS
    channels, gap, turns = pairs, HALF, live
    if TURNING < HALF:  # the channels after those that turn are paired up too, and turn by nothing
        channels = tl.where(pairs < TURNING, pairs, pairs + TURNING)
        gap, turns = tl.where(pairs < TURNING, TURNING, HALF - TURNING), live & (pairs < TURNING)
    columns = heads * DIM + channels
    cos = tl.load(rotation + rows * 2 * TURNING + pairs, turns, 1.0)
    sin = tl.load(rotation + rows * 2 * TURNING + TURNING + pairs, turns, 0.0)
    if q is not None:
        first, second = _rotated(q + rows * q_stride + columns, live, cos, sin, gap)
        tl.store(queries + items * DIM + channels, first, live)
        tl.store(queries + items * DIM + channels + gap, second, live)

    slot = tl.load(slots + rows, items < num_heads, -1).to(tl.int64)
    kept = (slot >= 0) & (heads < KV_HEADS)
    live &= kept
    keys = layer_memory(address, ELEMENT) + slot // BLOCK_SIZE * block_stride(address) + heads * SLAB_STRIDE
    first, second = _rotated(k + rows * k_stride + columns, live, cos, sin, gap)
    store_heads(keys, slot % BLOCK_SIZE, channels, gap, first, second, kept, live, BLOCK_SIZE, HEAD_STRIDE)
    if HAS_VALUES:
        values, source = keys + KV_HEADS * SLAB_STRIDE, v + rows * v_stride + columns
        first = tl.load(source, live, 0.0).to(tl.float32)
        second = tl.load(source + gap, live, 0.0).to(tl.float32)
        store_heads(
            values, slot % BLOCK_SIZE, channels, gap, first, second, kept, live, BLOCK_SIZE, HEAD_STRIDE
        )


def rotate_and_write(
    q: torch.Tensor | None,
    k: torch.Tensor,
    v: torch.Tensor,
    rotation: torch.Tensor,
    queries: torch.Tensor | None,
    *,
    slots: torch.Tensor,
    cache: LayerCache,
    layer: AttentionLayer,
    has_values: bool = True,
) -> None:
    """Rotates any q into `queries`, and k into the cache, beside v. A padding row's slot is -1."""
    heads, q_stride = (layer.kv_heads, 0) if q is None else (layer.heads, q.stride(0))
    grid, tile = row_tile(len(k) * heads, layer.head_dim // 2, whole=True)
    tile["num_warps"] *= 2  # a column is two channels
    _rotate_and_write_kernel[grid](
        *(q, q_stride, k, k.stride(0), v, v.stride(0), rotation, slots, cache.address, queries),
        len(k) * heads,
        HEADS=heads,
        KV_HEADS=layer.kv_heads,
        DIM=layer.head_dim,
        TURNING=rotation.shape[1] // 2,
        ELEMENT=cache.element,
        BLOCK_SIZE=cache.block_size,
        HEAD_STRIDE=cache.head_stride,
        SLAB_STRIDE=cache.slab_stride,
        HAS_VALUES=has_values,
        **tile,
    )
