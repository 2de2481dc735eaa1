"""Products, lookups and experts, in every weight format, against the reference back end."""

import numpy as np
import pytest
import torch

from greenroom.kernels.choice import open_backend
from greenroom.kernels.ops import GatedMlp, Routing
from greenroom.kernels.triton.matrices import Matrix
from greenroom.kernels.triton.product import product
from greenroom.kernels.weights import CODE_FORMATS, Quantized
from support.devices import (
    CARD,
    PoisonedDevice,
    assert_close,
    assert_matches_reference,
    one_span,
    random_table,
    run_ops,
    triton_backend,
)


def random_weight(seed, format, outputs, inputs):
    if format not in CODE_FORMATS:
        return random_table(seed, outputs, inputs, format, inputs**-0.5)
    rng, code = np.random.default_rng(seed), CODE_FORMATS[format]
    codes = rng.integers(len(code.levels), size=(outputs, inputs), dtype=np.uint8)
    if format == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # not a number
    scales, minimums = rng.normal(0, 200, (2, outputs, inputs // code.span)).astype(np.float16)
    multiplier = rng.uniform(0.5, 1) / (200 * np.abs(code.levels).max() * inputs**0.5)
    return Quantized(format, codes, scales, minimums if code.has_minimums else None, multiplier)


def projection(format, outputs, inputs, dtype="float32", bias=False):
    def build(backend):
        table = backend.matrix(random_table(0, 130, inputs, dtype))
        offsets = random_table(2, 1, outputs).values[0] if bias else None
        matrix = backend.matrix(random_weight(1, format, outputs, inputs), offsets)
        return lambda ops: ops.linear(ops.embed(table), matrix)

    return build


@pytest.mark.parametrize("format", [*CODE_FORMATS, "float32", "float16", "bfloat16"])
def test_each_format_multiplies_and_is_looked_up(format):
    assert_matches_reference(projection(format, 33, 288, "float16", bias=True), one_span(3), "float16")

    def lookup(backend):
        table = backend.matrix(random_weight(0, format, 3, 544))
        return lambda ops: ops.embed(table, 2.0)

    assert_matches_reference(lookup, one_span(3))


@pytest.mark.parametrize("format", ["q8_0", "q4_1", "fp8"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_row_counts_at_the_edge_of_every_tile(format, dtype):
    assert_matches_reference(projection(format, 129, 96, dtype), one_span(1, 16, 17, 64, 65, 129), dtype)


@pytest.mark.parametrize("exact", [False, True], ids=["torch", "exact"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (77, 60), (64, 128), (65, 129)])
def test_dense_products_of_odd_sizes(outputs, inputs, exact):
    build, backend = (
        projection("float16", outputs, inputs, "float16", bias=True),
        triton_backend(exact, False),
    )
    assert_matches_reference(build, one_span(2, 65), "float16", backend)


@pytest.mark.skipif(bool(CARD), reason="a card uses whichever way it has")
def test_both_ways_of_widening_fp8_give_the_same_bits():
    results = [
        run_ops(triton_backend(converts_fp8=native), projection("fp8", 40, 64), one_span(2))
        for native in (False, True)
    ]
    assert np.array_equal(*results)


@pytest.mark.parametrize("formats", [("q4_0",) * 3, ("q4_1", "q4_1", "q6_k"), ("float32",) * 3], ids=str)
def test_matrices_that_share_an_input_keep_their_own_outputs(formats):
    for index in range(3):

        def build(backend, index=index):
            table = backend.matrix(random_table(0, 2, 64))
            matrices = [
                backend.matrix(random_weight(i, each, 5 + 7 * i, 64)) for i, each in enumerate(formats)
            ]
            return lambda ops: ops.linears(ops.embed(table), matrices)[index]

        assert_matches_reference(build, one_span(2))


@pytest.mark.parametrize("format", ["bfloat16", "q4_0"])
def test_an_exact_row_does_not_depend_on_its_place_or_its_company(format):
    build, tokens = projection(format, 70, 320, "bfloat16"), [7, *range(100), 7]
    steps = [[([7], [], 0, 1)], [(tokens, [], 0, len(tokens))]]
    rows = run_ops(triton_backend(exact=True), build, steps, activation_dtype="bfloat16")
    assert all(np.array_equal(rows[0], rows[place]) for place in (1, 9, -1))


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_quantising_on_the_device_follows_the_reference(format, stored):
    weight = random_table(0, 300, 96, stored)
    weight.values[3, :32] = 0
    ours, expected = (
        each.quantize(weight, format) for each in (triton_backend(), open_backend("reference", 1))
    )
    assert np.array_equal(ours.codes, expected.codes) and np.array_equal(ours.scales, expected.scales)


@pytest.mark.parametrize(
    ("format", "count", "top_k", "rows"),
    [("float32", 5, 2, (1, 40)), ("q4_0", 3, 3, (2,)), ("q8_0", 9, 1, (3,)), ("float32", 1, 1, (1,))],
)
def test_experts_with_idle_ones_ties_and_padding(format, count, top_k, rows):
    def build(backend):
        table = random_table(0, 40, 32)
        table.values[0] = 0  # every expert ties
        table, router = backend.matrix(table), backend.matrix(random_table(1, count, 32))
        shapes = ((64, 32), (64, 32), (32, 64))
        experts = [
            GatedMlp(
                *(backend.matrix(random_weight(3 * e + i, format, *shape)) for i, shape in enumerate(shapes))
            )
            for e in range(count)
        ]

        def forward(ops):
            x = ops.embed(table)
            return ops.experts(x, ops.linear(x, router), experts, Routing(top_k), 2.0, add_to=x)

        return forward

    assert_matches_reference(build, one_span(*rows), backend=triton_backend())


def test_a_product_reads_and_writes_beyond_32_bit_offsets():
    """The last of three experts starts 2^32 codes in, and its rows lie 2^31 elements apart."""
    device, outputs, inputs, far = PoisonedDevice(), 16, 32, 1 << 31
    weight, x = random_weight(0, "q8_0", outputs, inputs), random_table(1, 2, inputs, "float16").values

    def spread(values, stride):
        memory = device.empty((len(values) * stride - stride + inputs,), values.dtype)
        return memory.as_strided(values.shape, (stride, 1)).copy_(values)

    def thrice(values):
        return torch.from_numpy(np.concatenate([values] * 3)).to(routes.device)

    routes = device.empty((3, 3), torch.int32).copy_(torch.tensor([[0, 0, 0], [0, 0, 0], [2, 1, 0]]))
    multipliers = thrice(np.full(outputs, weight.multiplier, np.float32))
    matrix = Matrix(
        "q8_0", inputs, spread(thrice(weight.codes), far // outputs), thrice(weight.scales), None, multipliers
    )
    out = device.empty((2, outputs), torch.float16)
    product(spread(torch.from_numpy(x), far), out, routes, matrix=matrix, device=device, exact=False)
    device.check_guards()
    assert_close(out.cpu().float().numpy(), x.astype(np.float32) @ weight.to_float32().T, "float16")
