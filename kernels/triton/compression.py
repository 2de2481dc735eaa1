"""Pools each group of tokens into one entry, once its last token has come."""

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.entries import Entries, find_entries, open_store
from greenroom.kernels.triton.numerics import Pointer, Scalar

_TILE_ELEMENTS = 4096


@triton.jit
def _compress_kernel(
    words: Pointer,
    positions: Pointer,
    value_tables: Pointer,
    value_address: Pointer,
    gate_tables: Pointer,
    gate_address: Pointer,
    bias: Pointer,
    out: Pointer,
    dim: Scalar,
    EVERY: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    end, table = tl.load(positions + row) + 1, tl.load(value_tables + row)
    if (table < 0) | (end % EVERY != 0):
        return
    offsets, channels = tl.arange(0, TOKENS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tokens = end - GROUPS * EVERY + offsets
    exists = (tokens >= 0) & (tokens < end)
    tokens, live = tl.maximum(tokens, 0), exists[:, None] & (channels < dim)[None, :]
    columns = (offsets // EVERY * dim)[:, None] + channels[None, :]
    value_store = open_store(words + table, value_address, tl.float32)
    gate_store = open_store(words + tl.load(gate_tables + row), gate_address, tl.float32)
    values, _ = find_entries(value_store, tokens, exists, BLOCK_SIZE, STRIDE)
    gates, _ = find_entries(gate_store, tokens, exists, BLOCK_SIZE, STRIDE)
    logits = tl.load(gates[:, None] + columns, live, float("-inf"))
    logits += tl.load(bias + (offsets % EVERY * GROUPS * dim)[:, None] + columns, live, 0.0)
    shares = tl.exp(logits - tl.max(logits, 0)[None, :])
    pooled = tl.sum(shares * tl.load(values[:, None] + columns, live, 0.0), 0) / tl.sum(shares, 0)
    tl.store(out + row * dim + channels, pooled, channels < dim)


def compress(
    out: torch.Tensor,
    *,
    values: Entries,
    gates: Entries,
    value_tables: torch.Tensor,
    gate_tables: torch.Tensor,
    words: torch.Tensor,
    positions: torch.Tensor,
    bias: torch.Tensor,
    every: int,
) -> None:
    rows, dim = out.shape
    groups = values.store.width // dim
    tokens = triton.next_power_of_2(groups * every)
    columns = min(triton.next_power_of_2(dim), max(1, _TILE_ELEMENTS // tokens))
    _compress_kernel[rows, triton.cdiv(dim, columns)](
        *(words, positions, value_tables, values.cache.address, gate_tables, gates.cache.address),
        *(bias, out, dim),
        EVERY=every,
        GROUPS=groups,
        BLOCK_SIZE=values.cache.block_size,
        STRIDE=values.cache.head_stride,
        TOKENS=tokens,
        COLUMNS=columns,
        num_warps=8,
    )
