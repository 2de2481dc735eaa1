"""Gates and the routing of experts, in the native and Triton kernels against the reference back end."""

import numpy as np
import pytest

from greenroom.kernels.choice import open_backend
from greenroom.kernels.ops import GELU_TANH, GatedMlp, Gating, Routing
from support.devices import assert_matches_reference, one_span, random_table, triton_backend

CLAMPED = Gating(slope=1.702, limit=0.8, shift=1.0)


@pytest.fixture(params=["cpu", "triton"])
def backend(request):
    return open_backend("cpu", 2) if request.param == "cpu" else triton_backend(graphs=False)


def matrices(backend, seed, *shapes):
    return [backend.matrix(random_table(seed + i, *shape, spread=0.4)) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("gating", [GELU_TANH, CLAMPED], ids=["gelu", "clamped"])
def test_a_gated_mlp(backend, gating):
    def build(backend):
        table, gate, up, down = matrices(backend, 0, (9, 24), (37, 24), (37, 24), (24, 37))
        return lambda ops: ops.linear(ops.swiglu(ops.embed(table), gate, up, gating), down)

    assert_matches_reference(build, one_span(1, 9), backend=backend)


@pytest.mark.parametrize(("function", "columns"), [("sigmoid", 37), ("silu", 37), ("sigmoid", 1)])
def test_a_gate_and_a_sum(backend, function, columns):
    def build(backend):
        table, gate = matrices(backend, 0, (9, 37), (columns, 37))

        def forward(ops):
            x = ops.embed(table, 8.0)
            return ops.add(x, ops.gated(x, ops.linear(x, gate), function))

        return forward

    assert_matches_reference(build, one_span(1, 9), backend=backend)


@pytest.mark.parametrize(
    ("routing", "has_bias"),
    [
        (Routing(3, normalized=False), False),
        (Routing(3, scoring="sigmoid", groups=4, top_groups=2), True),
        (Routing(2, normalized=False, scoring="sigmoid"), False),
        (Routing(4, scoring="sqrt_softplus"), True),
    ],
    ids=["softmax", "groups", "sigmoid", "softplus"],
)
def test_each_way_to_route(backend, routing, has_bias):
    def build(backend):
        table, router = matrices(backend, 0, (12, 32), (12, 32))
        experts = [GatedMlp(*matrices(backend, 3 * e, *[(32, 32)] * 3)) for e in range(1, 13)]
        bias = backend.vector(np.linspace(-0.3, 0.3, 12, dtype=np.float32)) if has_bias else None

        def forward(ops):
            x = ops.embed(table)
            return ops.experts(
                x, ops.linear(x, router), experts, routing._replace(bias=bias), 2.0, x, CLAMPED
            )

        return forward

    assert_matches_reference(build, one_span(12), backend=backend)
