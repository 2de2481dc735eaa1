"""Scores every entry for every row, and selects the best by their bits, with no sort."""

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.entries import Entries, find_entries, open_store, read_entries, read_scales
from greenroom.kernels.triton.latent_attention import tile_width
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, dot

_SCORE_BYTES = 128 << 20  # rows go in batches whose scores fit
_KEYS, _CHUNK = 64, 1024


@triton.jit(do_not_specialize=["first_row"])
def _index_kernel(
    first_row: Scalar,
    positions: Pointer,
    tables: Pointer,
    ranks: Pointer,
    ranks_stride: Scalar,
    wanted: Scalar,
    words: Pointer,
    address: Pointer,
    q: Pointer,
    q_stride: Scalar,
    weights: Pointer,
    weights_stride: Scalar,
    EVERY: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ELEMENT: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    QUERIES: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Leaves integers in the order of the scores. NaN is -infinity."""
    row = (first_row + tl.program_id(0)).to(tl.int64)
    count, table = (tl.load(positions + row) + 1) // EVERY, tl.load(tables + row)
    if (table < 0) | (count <= wanted):
        return
    heads, channels = tl.arange(0, QUERIES), tl.arange(0, CHANNELS)[None, :]
    places = q + row * q_stride + heads[:, None] * DIM + channels
    queries = tl.load(places, (heads < HEADS)[:, None] & (channels < DIM), 0.0)
    shares = tl.load(weights + row * weights_stride + heads, heads < HEADS, 0.0).to(tl.float32)
    store = open_store(words + table, address, ELEMENT)
    for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        indices = first + tl.arange(0, KEYS)
        live = indices < count
        starts, scales = find_entries(store, indices, live, PER_BLOCK, STRIDE)
        keys = read_entries(starts, live, queries, DIM, NATIVE_FP8)
        scores = tl.sum(tl.maximum(dot(keys, tl.trans(queries), None), 0.0) * shares[None, :], 1)
        scores *= read_scales(starts, scales, live)
        bits = tl.where(scores == scores, scores, float("-inf")).to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        tl.store(ranks + tl.program_id(0).to(tl.int64) * ranks_stride + indices, ordered, live)


@triton.jit
def _lowest_kept(ranks: Pointer, count: Scalar, wanted: Scalar, CHUNK: tl.constexpr) -> Tile:
    """The lowest of the `wanted` highest ranks, a byte at a time, and how many of its equals are kept."""
    digits, prefix, left = tl.arange(0, 256), tl.full((), 0, tl.int64), wanted
    for byte in range(4):
        shift, counts = 24 - 8 * byte, tl.full((256,), 0, tl.int32)
        for first in range(0, count, CHUNK):
            indices = first + tl.arange(0, CHUNK)
            own = (tl.load(ranks + indices, indices < count, 0).to(tl.int64) + 2**31) >> shift
            counts += tl.histogram((own & 255).to(tl.int32), 256, (indices < count) & (own >> 8 == prefix))
        digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= left, digits, 0), 0)
        left -= tl.sum(tl.where(digits > digit, counts, 0), 0)
        prefix = prefix * 256 + digit
    return (prefix - 2**31).to(tl.int32), left


@triton.jit(do_not_specialize=["first_row", "wanted"])
def _select_kernel(
    first_row: Scalar,
    positions: Pointer,
    tables: Pointer,
    ranks: Pointer,
    ranks_stride: Scalar,
    wanted: Scalar,
    out: Pointer,
    EVERY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(0)).to(tl.int64)
    if tl.load(tables + row) < 0:
        return
    count, chosen = (tl.load(positions + row) + 1) // EVERY, out + row * wanted
    if count <= wanted:
        for first in range(0, count, CHUNK):
            indices = first + tl.arange(0, CHUNK)
            tl.store(chosen + indices, indices, indices < count)
    else:
        own = ranks + tl.program_id(0).to(tl.int64) * ranks_stride
        least, ties = _lowest_kept(own, count, wanted, CHUNK)
        taken = 0
        for first in range(0, count, CHUNK):
            indices = first + tl.arange(0, CHUNK)
            values = tl.load(own + indices, indices < count, -(2**31))
            equal = (values == least).to(tl.int32)
            kept = ((values > least) | ((equal != 0) & (tl.cumsum(equal, 0) <= ties))).to(tl.int32)
            tl.store(chosen + taken + tl.cumsum(kept, 0) - 1, indices, kept != 0)
            ties -= tl.sum(equal, 0)
            taken += tl.sum(kept, 0)


def room_for_scores(device: Device, max_rows: int, most_entries: int) -> torch.Tensor:
    width = max(1, triton.cdiv(most_entries, _KEYS)) * _KEYS
    return device.empty((max(1, min(max_rows, _SCORE_BYTES // (4 * width))), width), torch.int32)


def select(
    out: torch.Tensor,
    queries: torch.Tensor,
    weights: torch.Tensor,
    *,
    entries: Entries,
    tables: torch.Tensor,
    positions: torch.Tensor,
    words: torch.Tensor,
    ranks: torch.Tensor,
    device: Device,
) -> None:
    """A row of `out` gets as many indices as fit and the row sees."""
    (store, cache), heads = entries, weights.shape[1]
    for first in range(0, len(out), len(ranks)):
        rows = min(len(ranks), len(out) - first)
        common = (first, positions, tables, ranks, ranks.stride(0), out.shape[1])
        shares = min(ranks.shape[1] // _KEYS, triton.cdiv(4 * device.processors, rows))
        _index_kernel[rows, shares](
            *(*common, words, cache.address, queries, queries.stride(0), weights, weights.stride(0)),
            EVERY=store.every,
            HEADS=heads,
            DIM=store.width,
            ELEMENT=cache.element,
            PER_BLOCK=entries.per_block,
            STRIDE=cache.head_stride,
            NATIVE_FP8=device.converts_fp8,
            QUERIES=tile_width(heads),
            CHANNELS=tile_width(store.width),
            KEYS=_KEYS if queries.itemsize < 4 else 16,
            num_stages=3 if queries.itemsize < 4 else 1,
        )
        _select_kernel[rows,](*common, out, EVERY=store.every, CHUNK=_CHUNK, num_warps=8)
