"""Every weight format on every instruction set, against numpy and the gguf package."""

from array import array

import gguf
import numpy as np
import pytest

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.choice import open_backend
from greenroom.kernels.cpu.backend import CpuBackend, instruction_sets
from greenroom.kernels.weights import CODE_FORMATS, NUMPY_TYPES, Dense, Quantized
from greenroom.spec.sampling import SamplingParams


def random_weight(rng, format, outputs, inputs):
    if format in NUMPY_TYPES:
        return Dense("float32", rng.standard_normal((outputs, inputs), np.float32)).convert(format)
    code = CODE_FORMATS[format]
    codes = rng.integers(0, len(code.levels), (outputs, inputs), np.uint8)
    codes[0] = len(code.levels) - 1  # against the largest activations, where narrow sums would overflow
    scales, minimums = rng.uniform(-1, 1, (2, outputs, inputs // code.span)).astype(np.float16)
    return Quantized(format, codes, scales, minimums if code.has_minimums else None, 0.25)


def run(backend, forward, rows):
    executor = backend.compile(forward, Capacity(rows, rows, 1, 16, "float32"))
    state = SequenceState(array("i", range(rows)), [], backend.sampler(SamplingParams(), rows))
    executor.run([(state, 0, rows, rows)])
    return executor.logits(rows).copy()


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("format", [*NUMPY_TYPES, *CODE_FORMATS])
def test_products_and_lookups(format, isa):
    rng, backend = np.random.default_rng(0), CpuBackend(2, isa)
    weight, bias = random_weight(rng, format, 70, 96), rng.standard_normal(70, np.float32)
    # Activations that 8 bits hold exactly, so that any error is the kernel's.
    x = rng.integers(-127, 128, (20, 96)).astype(np.float32)
    x[:, ::32], x[0], x[1] = 127, 127, -127
    table, matrix = backend.matrix(Dense("float32", x)), backend.matrix(weight, bias)

    def product(ops):
        return ops.linear(ops.output_rows(ops.embed(table)), matrix)

    result = run(backend, product, 20)
    expected = x.astype(np.float64) @ weight.to_float32().T + bias
    np.testing.assert_allclose(result, expected, atol=2e-6 * np.abs(expected).max())
    for rows in range(1, 20):
        assert np.array_equal(run(backend, product, rows), result[:rows])
    looked_up = run(backend, lambda ops: ops.output_rows(ops.embed(matrix)), 70)
    np.testing.assert_array_equal(looked_up, weight.to_float32())


@pytest.mark.parametrize("name", [*instruction_sets(), "reference"])
@pytest.mark.parametrize("stored", NUMPY_TYPES)
@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantising_gives_what_gguf_gives(format, stored, name):
    weight = random_weight(np.random.default_rng(1), stored, 40, 128)
    weight.values[3] = 0
    backend = open_backend(name, 1) if name == "reference" else CpuBackend(2, name)
    kind = gguf.GGMLQuantizationType[format.upper()]
    expected = gguf.dequantize(gguf.quantize(weight.to_float32(), kind), kind)
    np.testing.assert_array_equal(backend.quantize(weight, format).to_float32(), expected)


def test_narrow_floats_are_those_of_torch():
    import torch

    values = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    rounded = Dense("float32", values.numpy()).convert("bfloat16").to_float32()
    np.testing.assert_array_equal(rounded, values.bfloat16().float().numpy())
    fp8 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(CODE_FORMATS["fp8"].levels[~np.isnan(fp8)], fp8[~np.isnan(fp8)])


@pytest.mark.parametrize(
    ("tokens", "blocks", "span"),
    [
        ([1, 9999], [0], (0, 2, 1)),
        ([1, 2], [10**6], (0, 2, 1)),
        ([1] * 20, [0], (0, 20, 1)),
        ([1], [0], (0, 2, 1)),
    ],
    ids=["token", "block", "short table", "span"],
)
def test_a_step_that_would_leave_its_memory_is_refused(tiny, tokens, blocks, span):
    from support.engine import Engine

    runner = Engine(tiny).runner
    state = SequenceState(
        array("i", tokens), [array("i", blocks)], runner.backend.sampler(SamplingParams(), 1)
    )
    with pytest.raises(IndexError):
        runner.executor.run([(state, *span)])
