"""The 8-bit KV caches of the native kernels, on every instruction set."""

from array import array

import numpy as np
import pytest
import torch

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.cpu.backend import CpuBackend, instruction_sets
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.weights import Dense
from greenroom.kv.sizing import kv_bytes_per_token
from greenroom.spec.sampling import SamplingParams
from support.engine import Engine
from support.narrow_caches import fp8_edges, int8_edges, read_back

every_isa = pytest.mark.parametrize("isa", instruction_sets())
HEADS, DIM, TOKENS = 2, 24, 41


def run_attention(backend, kv_dtype, table, fill):
    """The executor and its results, for a cache whose every byte starts as `fill`."""
    matrix, layer = backend.matrix(Dense("float32", table)), AttentionLayer(0, HEADS, HEADS, DIM, 0.2)
    angles = np.zeros(DIM // 2, np.float32)
    executor = backend.compile(
        lambda ops: ops.attention(*[ops.embed(matrix)] * 3, ops.rotation(angles, 1.0), layer),
        Capacity(TOKENS, 1, 2, 32, kv_dtype),
    )
    executor.import_blocks([0, 1], [np.full(executor.block_layout.size, fill, np.uint8)] * 2)
    sampler = backend.sampler(SamplingParams(), 1)
    executor.run([(SequenceState(array("i", range(TOKENS)), [array("i", [1, 0])], sampler), 0, TOKENS, 0)])
    return executor, executor.logits(TOKENS).copy()


@pytest.fixture
def table():
    return np.random.default_rng(0).normal(size=(TOKENS, HEADS * DIM)).astype(np.float32)


@every_isa
@pytest.mark.parametrize(("kv_dtype", "edges"), [("fp8", fp8_edges), ("int8", int8_edges)])
def test_every_code_and_tie_is_read_back_as_defined(isa, kv_dtype, edges):
    heads, expected = edges()
    assert np.array_equal(read_back(CpuBackend(1, isa), heads, kv_dtype), expected)


@every_isa
@pytest.mark.parametrize("kv_dtype", ["fp8", "int8"])
def test_neither_unwritten_slots_nor_a_later_overflow_reach_a_result(isa, kv_dtype, table):
    backend = CpuBackend(1, isa)
    _, expected = run_attention(backend, kv_dtype, table, 0)
    table[-1, :3] = np.inf, -np.inf, np.nan
    for fill in (0xFF, 0x7F):  # as a scale, NaN and 3e38
        assert np.array_equal(run_attention(backend, kv_dtype, table, fill)[1][:-1], expected[:-1])


def test_an_int8_block_is_laid_out_as_described(table):
    executor, _ = run_attention(CpuBackend(1), "int8", table, 0)
    block = np.empty(executor.block_layout.size, np.uint8)
    executor.export_blocks([1], [block])
    pages = torch.from_numpy(block).view(2, HEADS, 2, -1)
    codes, scales = pages[..., :-64].view(torch.int8), pages[..., -64:].view(torch.float32)
    keys, values = codes[:, :, 0].unflatten(-1, (32, 16)).mT, codes[:, :, 1].unflatten(-1, (16, 32))
    heads = torch.from_numpy(table[:32]).view(2, 16, HEADS, DIM).transpose(1, 2)
    expected = heads.abs().amax(-1) / 127
    for own_codes, own_scales in zip((keys, values), scales.unbind(2), strict=True):
        assert torch.equal(own_scales, expected)
        assert torch.equal(own_codes[..., :DIM].float(), (heads / expected[..., None]).round())


@pytest.mark.parametrize("kv_dtype", ["fp8", "int8"])
def test_sizing_counts_the_bytes_that_a_block_takes(tiny, kv_dtype):
    engine = Engine(tiny, kv_cache_dtype=kv_dtype)
    layout = engine.runner.executor.block_layout
    assert layout.size == layout.block_size * kv_bytes_per_token(engine.checkpoint.config, kv_dtype)
