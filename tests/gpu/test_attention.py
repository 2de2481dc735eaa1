"""RoPE, the cache write and paged attention, against the reference back end."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from greenroom.kernels.choice import open_backend
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.triton.attention_plan import SEGMENT
from support.devices import (
    CARD,
    assert_close,
    assert_matches_reference,
    random_table,
    run_ops,
    triton_backend,
)
from support.narrow_caches import fp8_edges, int8_edges, read_back

VOCABULARY = 97
BLOCKS = 200


def attention(heads=4, kv_heads=2, dim=16, window=None, sinks=False, dtype="float32", spread=1.0):
    def build(backend):
        widths = (heads * dim, kv_heads * dim, kv_heads * dim)
        tables = [
            backend.matrix(random_table(seed, VOCABULARY, width, dtype, spread if seed == 2 else 1))
            for seed, width in enumerate(widths)
        ]
        frequencies = (100 ** -(np.arange(dim // 2) / dim)).astype(np.float32)
        layer = AttentionLayer(0, heads, kv_heads, dim, dim**-0.5, window)
        sink = backend.vector(np.linspace(-3, 8, heads, dtype=np.float32)) if sinks else None
        return lambda ops: ops.attention(*map(ops.embed, tables), ops.rotation(frequencies, 1.0), layer, sink)

    return build


def traffic(*steps, block_size=16, first_block=0):
    """Each step gives a count for every sequence, which goes on from where it was. Blocks are shuffled."""
    rng, lengths = random.Random(0), [sum(counts) for counts in zip(*steps, strict=True)]
    free = rng.sample(range(first_block, first_block + BLOCKS), BLOCKS)
    sequences = [
        (rng.choices(range(VOCABULARY), k=length), [free.pop() for _ in range(-(-length // block_size))])
        for length in lengths
    ]
    starts, result = [0] * len(lengths), []
    for counts in steps:
        result.append([(*sequences[i], starts[i], count) for i, count in enumerate(counts) if count])
        starts = [start + count for start, count in zip(starts, counts, strict=True)]
    return result


# Prefill beside decode and verification, ending before, at and after the edges of blocks and tiles.
MIXED = traffic((1, 15, 70, 0), (1, 1, 58, 33), (14, 1, 1, 5), (1, 0, 1, 1))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(4, 2, 16), (2, 2, 10), (9, 3, 64), (7, 1, 80), (20, 1, 8), (2, 1, 128)]
)
def test_head_shapes(heads, kv_heads, dim):
    assert_matches_reference(attention(heads, kv_heads, dim), MIXED, num_blocks=BLOCKS)


@pytest.mark.parametrize("exact", [False, True], ids=["fast", "exact"])
@pytest.mark.parametrize(("window", "sinks"), [(1, False), (21, True), (64, False), (None, True)])
def test_windows_and_sinks(window, sinks, exact):
    build = attention(kv_heads=1, window=window, sinks=sinks)
    assert_matches_reference(build, MIXED, backend=triton_backend(exact), num_blocks=BLOCKS)


def test_a_sink_is_what_transformers_computes_for_gpt_oss():
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    tables = [random_table(seed, 9, 32) for seed in range(3)]
    module = SimpleNamespace(num_key_value_groups=1, sinks=torch.tensor([-1.0, 3.0]), training=False)
    q, k, v = (torch.from_numpy(table.values).view(1, 9, 2, 16).transpose(1, 2) for table in tables)
    expected, _ = eager_attention_forward(module, q, k, v, torch.full((1, 1, 9, 9), -1e9).triu(1), 0.25)

    def build(backend):
        own, sinks = [backend.matrix(table) for table in tables], backend.vector(module.sinks.numpy())
        layer, angles = AttentionLayer(0, 2, 2, 16, 0.25), np.zeros(8, np.float32)
        return lambda ops: ops.attention(*map(ops.embed, own), ops.rotation(angles, 1.0), layer, sinks)

    # The last is the native back end, where it is built.
    for backend in (triton_backend(), open_backend("reference", 1), open_backend(None, 1)):
        assert_close(run_ops(backend, build, [[(range(9), [0], 0, 9)]]), expected.reshape(9, 32).numpy())


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [("float16", "float16"), ("bfloat16", "bfloat16"), ("bfloat16", "float16"), ("float16", "float32")],
)
def test_narrow_activations_and_caches(dtype, kv_dtype):
    assert_matches_reference(
        attention(dim=32, dtype=dtype), MIXED, dtype, num_blocks=BLOCKS, kv_dtype=kv_dtype
    )


@pytest.mark.parametrize("spread", [0.01, 1, 300], ids=["subnormal", "normal", "saturated"])
@pytest.mark.parametrize("native", [None] if CARD else [False, True])
def test_fp8_cache(spread, native):
    backend = triton_backend() if native is None else triton_backend(converts_fp8=native)
    assert_matches_reference(
        attention(spread=spread), MIXED, backend=backend, num_blocks=BLOCKS, kv_dtype="fp8"
    )


@pytest.mark.parametrize(
    ("dtype", "dim", "window", "block_size"), [("float32", 10, None, 16), ("float16", 80, 21, 48)]
)
def test_int8_cache(dtype, dim, window, block_size):
    steps = traffic((1, 15, 70), (17, 1, 1), (1, 1, 5), block_size=block_size)
    build = attention(dim=dim, window=window, dtype=dtype, spread=30)
    limits = {"num_blocks": BLOCKS, "block_size": block_size, "kv_dtype": "int8"}
    actual = run_ops(triton_backend(graphs=False), build, steps, activation_dtype=dtype, **limits)
    # Even in float32, the last bit of a rotated key can tip its code.
    assert_close(actual, run_ops(open_backend("reference", 1), build, steps, **limits), "float16")


@pytest.mark.parametrize(("kv_dtype", "edges"), [("fp8", fp8_edges), ("int8", int8_edges)])
def test_every_code_and_tie_is_read_back_as_defined(kv_dtype, edges):
    heads, expected = edges()
    for backend in (triton_backend(graphs=False), open_backend("reference", 1)):
        assert np.array_equal(read_back(backend, heads, kv_dtype), expected)


@pytest.mark.parametrize("exact", [False, True], ids=["fast", "exact"])
@pytest.mark.parametrize(("window", "sinks"), [(None, True), (SEGMENT + 30, False)])
def test_split_contexts(window, sinks, exact):
    steps = traffic((2 * SEGMENT - 1, 0), (1, SEGMENT - 1), (1, 1), (3, 1), (70, 2))
    build = attention(heads=1, kv_heads=1, window=window, sinks=sinks, dtype="float16")
    backend = triton_backend(exact, processors=50)
    assert_matches_reference(build, steps, "float16", backend, num_blocks=BLOCKS, kv_dtype="float16")


@pytest.mark.parametrize(("window", "kv_dtype"), [(None, "float16"), (SEGMENT + 30, "float16"), (40, "int8")])
def test_exact_attention_is_the_same_whole_in_chunks_and_split(window, kv_dtype):
    build, length = (
        attention(heads=1, kv_heads=1, window=window, sinks=True, dtype="float16"),
        2 * SEGMENT + 20,
    )
    results = [
        run_ops(
            triton_backend(exact=True, processors=processors),
            build,
            traffic(*[(count,) for count in counts]),
            num_blocks=BLOCKS,
            kv_dtype=kv_dtype,
            activation_dtype="float16",
        )
        for processors, counts in ((1, [length]), (500, [SEGMENT - 5, 1, 9, SEGMENT + 7, 1, 7]))
    ]
    assert np.array_equal(*results)


def test_large_blocks_and_a_prefix_that_is_filled_in_the_same_step():
    ((first,),) = traffic((100,), block_size=48)
    second = ([*first[0][:96], 1, 2, 3], [*first[1][:2], BLOCKS], 96, 3)
    assert_matches_reference(attention(), [[second, first]], num_blocks=BLOCKS + 1, block_size=48)


@pytest.mark.parametrize("boundary", [1 << 31, 1 << 32])
def test_blocks_on_both_sides_of_a_32_bit_offset(boundary):
    build, block_elements = attention(kv_heads=2, dim=128), 2 * 2 * 16 * 128
    first_block = boundary // block_elements - BLOCKS // 2
    steps = [traffic((40, 70), (1, 1), first_block=first) for first in (first_block, 0)]
    far = run_ops(
        triton_backend(), build, steps[0], num_blocks=first_block + BLOCKS, max_length=99, kv_dtype="fp8"
    )
    near = run_ops(open_backend("reference", 1), build, steps[1], num_blocks=BLOCKS, kv_dtype="fp8")
    assert_close(far, near)


@pytest.mark.parametrize("blocks", [[0], [0, BLOCKS], [0, -1]], ids=str)
def test_a_bad_block_table_is_refused_on_the_host(blocks):
    with pytest.raises(IndexError, match="block table"):
        run_ops(triton_backend(), attention(), [[([0] * 20, blocks, 0, 20)]], num_blocks=BLOCKS)
