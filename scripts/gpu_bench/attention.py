"""Paged attention, with its RoPE and cache write, against torch's SDPA on contiguous keys and values."""

import random
from array import array
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from gpu_bench.rig import (
    BLOCK_SIZE,
    DTYPE,
    Figure,
    Peaks,
    RandomWeights,
    Scale,
    noise,
    seconds,
    seconds_in_graph,
)
from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.ops import AttentionLayer, Ops, Tensor
from greenroom.kernels.triton.backend import TritonBackend
from greenroom.kernels.triton.device import Device
from greenroom.spec.sizes import ceil_div
from greenroom.workers.models.rope import rope_frequencies

DECODE_TARGET = 0.8
_MOST_LAYERS = 8  # each with a cache of its own, so that none is read from the card's L2


def attention_figures(device: Device, scale: Scale, peaks: Peaks) -> Iterator[Figure]:
    config = scale.config
    for sequences, context in scale.attention_cases:
        elements = 2 * sequences * context * config.num_key_value_heads * config.head_dim
        case = f"decode attention, {sequences} x {context} tokens"
        for name, size, time, target in (
            (case, 2, _ours(device, scale, sequences, context, 1, "bfloat16"), DECODE_TARGET),
            (f"{case}, FP8 cache", 1, _ours(device, scale, sequences, context, 1, "fp8"), None),
            (f"{case}, SDPA", 2, _sdpa(device, scale, sequences, context, 1), None),
        ):
            yield Figure(name, 1e6 * time, "µs", elements * size / time / peaks.bytes_per_s, target)
    length = scale.prompt
    flops = 2 * length**2 * config.num_attention_heads * config.head_dim
    for name, time in (
        ("", _ours(device, scale, 1, length, length, "bfloat16")),
        (", SDPA", _sdpa(device, scale, 1, length, length)),
    ):
        yield Figure(
            f"prefill attention, {length} tokens{name}", 1e6 * time, "µs", flops / time / peaks.flops
        )


def _ours(device: Device, scale: Scale, sequences: int, context: int, count: int, kv_dtype: str) -> float:
    """Seconds for one layer. Its blocks are scattered."""
    config, backend = scale.config, TritonBackend(device, graphs=count == 1)
    heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    layers, hidden = min(_MOST_LAYERS, config.num_hidden_layers), 32
    weights = RandomWeights(backend, device, "bfloat16", heads * dim * hidden)
    table = weights.matrix("", 1, hidden)
    qkv = [weights.matrix("", each * dim, hidden) for each in (heads, kv_heads, kv_heads)]

    def forward(ops: Ops) -> Tensor:
        x, rotation = ops.embed(table, 50.0), ops.rotation(*rope_frequencies(config))
        q, k, v = ops.linears(x, qkv)
        for index in range(layers):
            ops.attention(q, k, v, rotation, AttentionLayer(index, heads, kv_heads, dim, dim**-0.5))
        return ops.output_rows(x)

    each = ceil_div(context, BLOCK_SIZE)
    limits = (sequences * each, BLOCK_SIZE, kv_dtype, sequences, context, "bfloat16")
    executor = backend.compile(forward, Capacity(sequences * count, sequences, *limits))
    if kv_dtype == "fp8":
        executor.cache.memory.random_(0x40)
    else:
        executor.cache.memory.view(DTYPE).normal_()
    blocks, tokens = (
        random.Random(0).sample(range(sequences * each), sequences * each),
        array("i", [0] * context),
    )
    tables = [array("i", blocks[first : first + each]) for first in range(0, len(blocks), each)]
    sizes = executor.inputs.stage(
        [(SequenceState(tokens, [own], None), context - count, count, 1) for own in tables], len(blocks)
    )
    executor.inputs.send()
    return seconds(device, partial(executor.program.submit, sizes), scale.repeats) / layers


def _sdpa(device: Device, scale: Scale, sequences: int, context: int, count: int) -> float:
    config = scale.config
    q = noise(device, sequences, config.num_attention_heads, count, config.head_dim)
    works = []
    for _ in range(min(_MOST_LAYERS, config.num_hidden_layers)):
        k, v = torch.unbind(noise(device, 2, sequences, config.num_key_value_heads, context, config.head_dim))
        works.append(partial(scaled_dot_product_attention, q, k, v, is_causal=count > 1, enable_gqa=True))
    return seconds_in_graph(device, list(works), scale.repeats) / len(works)
