"""Norms, sums, activations and angles against the reference back end."""

import numpy as np
import pytest

from greenroom.kernels.backend import Capacity
from support.devices import assert_matches_reference, one_span, random_table, triton_backend


def vector(backend, seed, size):
    return backend.vector(random_table(seed, 1, size).values[0])


@pytest.mark.parametrize(
    ("width", "size"), [(1, 1), (60, 60), (1024, 1024), (1025, 1025), (96, 32), (30, 10)]
)
def test_rms_norm_of_rows_and_of_heads(width, size):
    def build(backend):
        table, weight = backend.matrix(random_table(0, 3, width)), vector(backend, 1, size)
        return lambda ops: ops.rms_norm(ops.embed(table, 3.0), weight, 1e-3)

    assert_matches_reference(build, one_span(1, 3))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_a_norm_adds_the_residual_and_leaves_the_sum_for_the_next_layer(kind, dtype):
    def build(backend):
        table, matrix = (backend.matrix(random_table(seed, 70, 70, dtype, 0.2)) for seed in range(2))
        weight, bias = vector(backend, 2, 70), vector(backend, 3, 70)

        def forward(ops):
            x = ops.embed(table)
            x = ops.linear(x, matrix, 0.5, add_to=x)
            normed = ops.rms_norm(x, weight, 1e-5) if kind == "rms" else ops.layer_norm(x, weight, bias, 1e-5)
            return ops.linear(normed, matrix, 2.0, add_to=x)

        return forward

    assert_matches_reference(build, one_span(5), dtype)


@pytest.mark.parametrize("width", [1, 1024, 1030])
@pytest.mark.parametrize("function", ["swiglu", "gelu", "tanh"])
def test_activations_near_zero_and_far_from_it(function, width):
    def build(backend):
        sizes = np.float32([[0], [0.1], [1], [60]])
        table = random_table(0, 4, 8)
        table.values[:] *= sizes
        table, gate, up = (
            backend.matrix(each) for each in (table, *(random_table(s, width, 8) for s in (1, 2)))
        )
        if function == "swiglu":
            return lambda ops: ops.swiglu(ops.embed(table), gate, up)
        return lambda ops: ops.activated(ops.embed(table), gate, function)

    assert_matches_reference(build, one_span(3))
    assert_matches_reference(build, one_span(4))


@pytest.mark.parametrize("pairs", [1, 5, 64])
def test_angles_far_into_a_sequence(pairs):
    frequencies = (5e5 ** -(np.arange(pairs) / pairs)).astype(np.float32)
    step = [([0] * 131_072, [], start, 2) for start in (0, 4095, 131_070)]
    assert_matches_reference(lambda backend: lambda ops: ops.rotation(frequencies, 1.2), [step])


def test_an_empty_step_writes_nothing():
    backend = triton_backend()
    table = backend.matrix(random_table(0, 4, 8))
    backend.device.warm_up = backend.device.capture = lambda works: None
    executor = backend.compile(lambda ops: ops.embed(table), Capacity(4, 4, 1, 16))
    assert executor.run([]) == ([], {})
    assert np.isnan(executor.logits(4)).all()
