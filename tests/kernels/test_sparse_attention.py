"""The native kernels of sparse attention, against their definitions and against dense attention."""

import numpy as np
import pytest

from greenroom.kernels.choice import open_backend
from greenroom.spec.sparsity import rocket_stages
from support.sparse_layers import run_layer

SPARSE = {"indexed": (32, 3, 1), "quest": 64, "rocketkv": 64, "skip-softmax": 40.0}
FULL = {"indexed": (32, 99, 1), "quest": 1024, "rocketkv": 1024, "skip-softmax": 0.0}
# Chunks that cut the voters and cross the prompt's end, beside decoding and guesses that prove wrong.
MIXED = [(530, (290, 225, 30, 1, 9, -7, 12)), (20, (20, 1, 100, 1, 0, 0, 5))]


def cpu(threads=1):
    return open_backend("cpu", threads)


@pytest.mark.parametrize("method", SPARSE)
def test_it_matches_the_definition(method):
    shape = {"heads": 6, "dim": 20, "sinks": method != "indexed"}
    actual, executor = run_layer(cpu(), method, SPARSE[method], MIXED, **shape)
    expected, _ = run_layer(open_backend("reference", 1), method, SPARSE[method], MIXED, **shape)
    assert np.abs(actual - expected).max() < 1e-4
    assert np.abs(actual - run_layer(cpu(), "dense", None, MIXED, **shape)[0]).max() > 0.01
    visible, read = executor.sparse_reads()
    assert read < visible * (1 if method == "skip-softmax" else 0.5)


@pytest.mark.parametrize(
    ("method", "setting", "kv_dtype"),
    [("indexed", (16, 2, 0), "int8"), ("quest", 64, "fp8"), ("rocketkv", 64, "int8")],
)
def test_narrow_caches(method, setting, kv_dtype):
    sequences = [(230, (230, 20))]
    actual, expected = (
        run_layer(backend, method, setting, sequences, kv_dtype=kv_dtype)[0]
        for backend in (cpu(), open_backend("reference", 1))
    )
    assert np.abs(actual - expected).max() < 0.05  # the last bit of a rotated key can tip its code


def test_rocketkv_ranks_a_long_prompts_runs_by_some_channels():
    assert rocket_stages(1600, 64, 32) == (1568, 24, 5, 25)
    actual, expected = (
        run_layer(backend, "rocketkv", 64, [(1600, (1600, 10))], heads=2, kv_heads=1, dim=32)[0]
        for backend in (cpu(), open_backend("reference", 1))
    )
    assert np.abs(actual - expected).max() < 1e-3


@pytest.mark.parametrize("kv_dtype", ["float32", "float16", "bfloat16", "fp8", "int8"])
@pytest.mark.parametrize("method", FULL)
def test_a_full_budget_gives_the_bits_of_dense_attention(method, kv_dtype):
    options = {"heads": 14, "dim": 40, "kv_dtype": kv_dtype}
    actual, _ = run_layer(cpu(), method, FULL[method], MIXED, **options)
    assert np.array_equal(actual, run_layer(cpu(), "dense", None, MIXED, **options)[0])


@pytest.mark.parametrize("kv_dtype", ["float16", "int8"])
@pytest.mark.parametrize("method", SPARSE)
def test_chunks_and_threads_change_no_bit(method, kv_dtype):
    whole, *others = (
        run_layer(cpu(threads), method, SPARSE[method], [(530, counts)], kv_dtype=kv_dtype)[0]
        for threads, counts in ((1, [600]), (2, [499] + [1] * 101), (1, [75] * 8))
    )
    assert all(np.array_equal(whole, other) for other in others)
