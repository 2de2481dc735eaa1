"""Attention to the chosen runs alone. Each row has its own, so a tile is the heads that share a KV head."""

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.cache import block_stride, layer_memory, read_heads
from greenroom.kernels.triton.numerics import Pointer, Scalar
from greenroom.kernels.triton.run_buffer import RunBuffer
from greenroom.kernels.triton.runs import SparseLayer, group_places, selects
from greenroom.kernels.triton.softmax import empty_part, extend, normalise


@triton.jit
def _run_attention_kernel(
    tables: Pointer,
    positions: Pointer,
    prompt_lengths: Pointer,
    words: Pointer,
    q: Pointer,
    chosen: Pointer,
    address: Pointer,
    sinks: Pointer,
    out: Pointer,
    scale: Scalar,
    buffer: Pointer,
    homes: Pointer,
    MOST: tl.constexpr,
    RUN: tl.constexpr,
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
    TO_VALUES: tl.constexpr = KV_HEADS * SLAB_STRIDE
    row, kv_head = tl.program_id(0), tl.program_id(1)
    if selects(row, tables, positions, prompt_lengths) == 0:
        return
    places, live = group_places(row, kv_head, GROUP, KV_HEADS, DIM, QUERIES, CHANNELS)
    queries, position = tl.load(q + places, live, 0.0), tl.load(positions + row)
    table, own = words + tl.load(tables + row), (row.to(tl.int64) * KV_HEADS + kv_head) * (1 + MOST)
    memory, stride = layer_memory(address, ELEMENT), block_stride(address)
    end = tl.load(chosen + own) * RUN
    if buffer is not None:  # AMD's compiler cannot choose between two pointers, so it is a distance
        to_buffer = (buffer.to(tl.int64) - memory.to(tl.int64)) // (ELEMENT.primitive_bitwidth // 8)

    peak, weight, sums = empty_part(QUERIES, CHANNELS)
    for first in range(0, end, KEYS):
        indices = first + tl.arange(0, KEYS)
        tokens = tl.load(chosen + own + 1 + indices // RUN, indices < end, 0) * RUN + indices % RUN
        inside = (indices < end) & (tokens <= position)
        blocks = tl.load(table + tokens // BLOCK_SIZE, inside, 0).to(tl.int64) * stride
        if buffer is not None:
            home = tl.load(homes + own + 1 + indices // RUN, inside, -1)
            tokens = tl.where(home >= 0, home * RUN + indices % RUN, tokens)
            held = tl.multiple_of(to_buffer, 16) + (tokens // BLOCK_SIZE).to(tl.int64) * (2 * TO_VALUES)
            blocks = tl.where(home >= 0, held, blocks)
        slabs, tokens = memory + blocks + kv_head * SLAB_STRIDE, tokens % BLOCK_SIZE
        keys = read_heads(slabs, tokens, inside, queries, DIM, BLOCK_SIZE, HEAD_STRIDE, NATIVE_FP8)
        values = read_heads(
            slabs + TO_VALUES, tokens, inside, queries, DIM, BLOCK_SIZE, HEAD_STRIDE, NATIVE_FP8
        )
        peak, weight, sums = extend(peak, weight, sums, queries, keys, values, inside[None, :], scale)
    heads = kv_head * GROUP + tl.minimum(tl.arange(0, QUERIES), GROUP - 1)
    tl.store(out + places, normalise(peak, weight, sums, sinks, heads), live)


def attend_to_runs(
    queries: torch.Tensor,
    chosen: torch.Tensor,
    out: torch.Tensor,
    homes: torch.Tensor | None = None,
    *,
    layer: SparseLayer,
    sinks: torch.Tensor | None,
    buffer: RunBuffer | None,
) -> None:
    _run_attention_kernel[len(queries), layer.shape.kv_heads](
        *(*layer.rows, layer.inputs.words, queries, chosen, layer.cache.address, sinks, out),
        *(layer.shape.scale, buffer and buffer.memory, homes),
        MOST=layer.most,
        RUN=layer.run,
        GROUP=layer.group,
        QUERIES=max(16, triton.next_power_of_2(layer.group)),
        KEYS=layer.keys_at_once(queries),
        num_stages=2,
        enable_fp_fusion=False,  # so that reading through a buffer changes no bit
        **layer.geometry(),
    )
