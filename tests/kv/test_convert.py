"""Blocks converted between layouts and KV types, against what the back ends' own kernels write."""

import functools
import itertools
from array import array

import numpy as np
import pytest
from msgspec.structs import replace

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.cpu.backend import CpuBackend
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.weights import Dense
from greenroom.kv.codecs.block_values import any_layer_runs
from greenroom.kv.codecs.narrow_numbers import FP8_VALUES, to_fp8, to_int8
from greenroom.kv.convert import Converter, common_layout
from greenroom.spec.block_layout import KV_BYTES
from greenroom.spec.sampling import SamplingParams
from support.devices import triton_backend
from support.narrow_caches import fp8_edges, int8_edges

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
HEADS, DIM, TOKENS = 2, 24, 32
TABLE = np.random.default_rng(0).normal(size=(TOKENS, HEADS * DIM)).astype(np.float32)
WRITTEN = np.stack([TABLE, 2 * TABLE]).reshape(2, 1, TOKENS, HEADS, DIM).swapaxes(2, 3)
ERROR = {
    "float32": 1e-6,
    "float16": 2**-10,
    "bfloat16": 2**-7,
    "fp8": 2**-4,
    "int8": 1 / 250,
}  # of the largest
CACHES = [("cpu", dtype) for dtype in KV_BYTES] + [("triton", "float16"), ("triton", "int8")]


@functools.cache
def exported(name, dtype):
    """A layout, and a block of it that attention has filled."""
    backend = CpuBackend(1) if name == "cpu" else triton_backend()
    matrix, layer = backend.matrix(Dense("float32", TABLE)), AttentionLayer(0, HEADS, HEADS, DIM, 0.2)

    def forward(ops):
        keys, turn = ops.embed(matrix), ops.rotation(np.zeros(DIM // 2, np.float32), 1.0)
        return ops.attention(ops.embed(matrix), keys, ops.embed(matrix, 2.0), turn, layer)

    executor = backend.compile(forward, Capacity(TOKENS, 1, 1, TOKENS, dtype))
    state = SequenceState(array("i", range(TOKENS)), [array("i", [0])], backend.sampler(SamplingParams(), 1))
    executor.run([(state, 0, TOKENS, 0)])
    block = np.empty(executor.block_layout.size, np.uint8)
    if wait := executor.export_blocks([0], [block]):
        wait()
    return executor.block_layout, block.tobytes()


def values(layout, block):
    (run,) = any_layer_runs(layout)
    return run.read(block)


def converted(block, source, target):
    Converter(source, target).convert(block, result := memoryview(bytearray(b"\xff" * target.size)))
    return result


@pytest.mark.parametrize(("name", "dtype"), CACHES)
def test_a_converted_block_holds_what_the_back_end_would_have_written(name, dtype):
    (source, exact), (layout, block) = exported("cpu", "float32"), exported(name, dtype)
    own, ours = values(layout, block), values(layout, converted(exact, source, layout))
    assert np.abs(own - WRITTEN).max() <= ERROR[dtype] * np.abs(WRITTEN).max()
    np.testing.assert_allclose(ours, own, rtol=1e-6)


def test_every_cache_reads_every_other_also_through_a_tier():
    for pair in itertools.product(CACHES, repeat=2):
        (source, block), (target, _) = (exported(*each) for each in pair)
        common = common_layout(source)
        assert common == common_layout(target) == exported("triton", "float16")[0]
        bound = (ERROR[source.dtype] + ERROR[target.dtype] + ERROR["float16"]) * np.abs(WRITTEN).max()
        for result in (
            converted(block, source, target),
            converted(converted(block, source, common), common, target),
        ):
            assert np.abs(values(target, result) - WRITTEN).max() <= bound, pair


def test_every_code_and_tie_of_the_8_bit_types_is_as_defined():
    heads, expected = fp8_edges()
    assert np.array_equal(FP8_VALUES[to_fp8(heads.clip(-448, 448))], expected)
    heads, expected = int8_edges()
    codes, scales = to_int8(heads)
    assert np.array_equal(codes * scales[:, None], expected)


@pytest.mark.parametrize("dtype", KV_BYTES)
def test_an_overflow_saturates_and_a_nan_stays_one(dtype):
    (source, block), (target, _) = exported("cpu", "float32"), exported("cpu", dtype)
    numbers = np.frombuffer(block, np.float32).copy()
    numbers[:2] = -1e30, np.nan  # the first channel of the first two keys
    first, second = values(target, converted(numbers.tobytes(), source, target))[0, 0, 0, :2, 0]
    assert -np.inf < first <= -448 and np.isnan(second)


def test_blocks_of_another_shape_are_refused():
    layout, _ = exported("cpu", "float16")
    for other in (replace(layout, block_size=16), replace(layout, layers=layout.layers * 2)):
        with pytest.raises(ValueError, match="another number of tokens, layers or heads"):
            Converter(layout, other)
