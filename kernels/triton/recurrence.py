"""The recurrence of the gated delta net and of Mamba-2.

All rows are turned into updates at once. Then each program takes a strip of one span's state through
that span's updates, in registers: 8 value channels of a head, by all its key channels.
"""

import torch
import triton
import triton.language as tl

from greenroom.kernels.recurrent_ops import UNIT_EPSILON, RecurrentLayer
from greenroom.kernels.triton.cache import LayerCache, block_stride, layer_memory
from greenroom.kernels.triton.numerics import Pointer, Scalar, Tile, row_tile, softplus, tile_places
from greenroom.spec.cache_shape import MOST_STATE_GUESSES
from greenroom.spec.recurrent import TILE, Recurrence

_TILE, _MOST_GUESSES, _UNIT_EPSILON = map(tl.constexpr, (TILE, MOST_STATE_GUESSES, UNIT_EPSILON))
_KEYS_PER_WARP = 128  # a sum over the keys is then a few shuffles, with no barrier
_STRIP = tl.constexpr(8)  # few, to spread one prompt over the card, but a whole 32-byte sector of memory


def _constants(shape: Recurrence) -> dict[str, object]:
    return {
        "KEY_HEADS": shape.key_heads,
        "HEADS": shape.heads,
        "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim,
        "HEAD_DECAYS": shape.num_decays // shape.heads,
        "UPDATE": shape.update,
    }


@triton.jit
def _unit(heads: Tile) -> Tile:
    return heads * tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) + _UNIT_EPSILON)


@triton.jit(do_not_specialize=["num_heads"])
def _updates_kernel(
    updates: Pointer,
    q: Pointer,
    q_stride: Scalar,
    k: Pointer,
    k_stride: Scalar,
    v: Pointer,
    v_stride: Scalar,
    time: Pointer,
    time_stride: Scalar,
    beta: Pointer,
    beta_stride: Scalar,
    rates: Pointer,
    time_bias: Pointer,
    num_heads: Scalar,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_DECAYS: tl.constexpr,
    UPDATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile's row is one head of one token."""
    items, channels, _ = tile_places(num_heads, COLUMNS, ROWS, COLUMNS)
    rows, heads, exists = items // HEADS, items % HEADS, items < num_heads
    own = updates + rows * UPDATE.end

    columns, live = heads * KEY_DIM + channels, exists & (heads < KEY_HEADS) & (channels < KEY_DIM)
    keys = tl.load(k + rows * k_stride + columns, live, 0.0).to(tl.float32)
    queries = tl.load(q + rows * q_stride + columns, live, 0.0).to(tl.float32)
    if beta is not None:
        keys, queries = _unit(keys), _unit(queries) * KEY_DIM**-0.5
    tl.store(own + columns, keys, live)
    tl.store(own + UPDATE.queries + columns, queries, live)

    columns, live = heads * VALUE_DIM + channels, exists & (channels < VALUE_DIM)
    tl.store(own + UPDATE.values + columns, tl.load(v + rows * v_stride + columns, live).to(tl.float32), live)

    if HEAD_DECAYS == 1:
        columns, live = heads, exists
    else:
        columns, live = heads * KEY_DIM + channels, exists & (channels < KEY_DIM)
    times = tl.load(time + rows * time_stride + columns, live, 0.0).to(tl.float32)
    strengths = softplus(times + tl.load(time_bias + columns, live, 0.0))
    tl.store(own + UPDATE.decays + columns, tl.exp(tl.load(rates + columns, live, 0.0) * strengths), live)
    if beta is not None:
        strengths = 1 / (1 + tl.exp(-tl.load(beta + rows * beta_stride + heads, exists, 0.0).to(tl.float32)))
    tl.store(own + UPDATE.strengths + heads, strengths, exists)


def prepare_updates(
    updates: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    time: torch.Tensor,
    beta: torch.Tensor | None = None,
    *,
    layer: RecurrentLayer,
) -> None:
    shape = layer.shape
    grid, tile = row_tile(len(q) * shape.heads, max(shape.key_dim, shape.value_dim), whole=True)
    tile["num_warps"] *= 2
    strided = [each for x in (q, k, v, time, beta) for each in (x, 0 if x is None else x.stride(0))]
    _updates_kernel[grid](
        updates, *strided, layer.rates, layer.time_bias, len(q) * shape.heads, **_constants(shape), **tile
    )


@triton.jit
def _load_update(
    updates: Pointer, ring: Pointer, position: Scalar, start: Scalar, places: Tile, UPDATE: tl.constexpr
) -> Tile:
    """A replayed guess has no query. It reads its key for one, and the answer is dropped."""
    keys, values, decays, strength, live = places
    is_replay = position < start
    new = updates + (position - start).to(tl.int64) * UPDATE.end
    kept = ring + position % _MOST_GUESSES * UPDATE.queries
    # As integers, since AMD's compiler cannot choose between pointers into two tensors.
    own = tl.where(is_replay, kept.to(tl.int64), new.to(tl.int64))
    own = tl.multiple_of(own.to(tl.pointer_type(tl.float32)), 16)
    queries = tl.multiple_of(own + tl.where(is_replay, 0, UPDATE.queries), 16)
    return (
        tl.load(queries + keys, live, 0.0),
        tl.load(own + keys, live, 0.0),
        tl.load(own + UPDATE.values + values),
        tl.load(own + UPDATE.decays + decays),
        tl.load(own + UPDATE.strengths + strength),
    )


@triton.jit
def _scan_kernel(
    updates: Pointer,
    skip: Pointer,
    first_rows: Pointer,
    counts: Pointer,
    positions: Pointer,
    certain_ends: Pointer,
    table_starts: Pointer,
    words: Pointer,
    address: Pointer,
    out: Pointer,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_DECAYS: tl.constexpr,
    UPDATE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * VALUE_DIM
    count = tl.load(counts + tl.program_id(1))
    if count == 0:
        return
    row = tl.load(first_rows + tl.program_id(1)).to(tl.int64)
    start, certain_end = tl.load(positions + row), tl.load(certain_ends + row)
    table, end = words + tl.load(table_starts + row), start + count
    updates, out = updates + row * UPDATE.end, out + row * WIDTH

    channel = tl.program_id(0) * _STRIP
    head, lines, lanes = channel // VALUE_DIM, tl.arange(0, KEYS)[:, None], tl.arange(0, _STRIP)[None, :]
    live, strip = lines < KEY_DIM, (channel // _TILE * KEY_DIM + lines) * _TILE + channel % _TILE + lanes
    decays = head if HEAD_DECAYS == 1 else head * KEY_DIM + lines % KEY_DIM
    places = (head // (HEADS // KEY_HEADS) * KEY_DIM + lines, channel + lanes, decays, head, live)

    memory, stride = layer_memory(address, tl.float32), block_stride(address)
    before = memory + tl.load(table + tl.maximum(start - 1, 0) // BLOCK_SIZE).to(tl.int64) * stride
    state, ring = tl.load(before + strip, live & (start > 0), 0.0), before + KEY_DIM * WIDTH
    lag = tl.load((ring + _MOST_GUESSES * UPDATE.queries).to(tl.pointer_type(tl.int32)))
    first = tl.minimum(tl.maximum(lag, tl.maximum(start - _MOST_GUESSES, 0)), start)

    # Replays and new tokens share one loop, so that the compiler cannot round them differently.
    coming = _load_update(updates, ring, first, start, places, UPDATE)
    for position in range(first, end):
        query, key, value, decay, strength = coming
        # The next token's loads are under way while this one is computed.
        coming = _load_update(updates, ring, tl.minimum(position + 1, end - 1), start, places, UPDATE)
        state *= decay
        news = value - tl.sum(state * key, 0, keep_dims=True) if skip is None else value
        state += key * (news * strength)
        answer = tl.sum(state * query, 0, keep_dims=True)
        if skip is not None:
            answer += tl.load(skip + head) * value
        if position >= start:
            tl.store(out + (position - start).to(tl.int64) * WIDTH + channel + lanes, answer)
            if position + 1 == tl.minimum(certain_end, (position // BLOCK_SIZE + 1) * BLOCK_SIZE):
                block = tl.load(table + position // BLOCK_SIZE).to(tl.int64)
                tl.store(memory + block * stride + strip, state, live)


def scan(
    updates: torch.Tensor,
    out: torch.Tensor,
    *,
    first_rows: torch.Tensor,
    counts: torch.Tensor,
    positions: torch.Tensor,
    certain_ends: torch.Tensor,
    table_starts: torch.Tensor,
    words: torch.Tensor,
    cache: LayerCache,
    layer: RecurrentLayer,
    most_spans: int,
) -> None:
    """`first_rows` and `counts` are by span, and the other columns by row."""
    shape = layer.shape
    keys = triton.next_power_of_2(shape.key_dim)
    _scan_kernel[shape.value_width // _STRIP.value, min(len(out), most_spans)](
        *(updates, layer.skip, first_rows, counts, positions, certain_ends, table_starts, words),
        *(cache.address, out),
        **_constants(shape),
        BLOCK_SIZE=cache.block_size,
        KEYS=keys,
        num_warps=max(1, keys // _KEYS_PER_WARP),
    )
