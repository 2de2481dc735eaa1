"""The Triton back end's parallel ops, against the reference back end and its own whole ops."""

import random

import numpy as np
import pytest

from greenroom.kernels.choice import open_backend
from greenroom.kernels.latent_ops import LatentLayer
from greenroom.kernels.ops import SILU, AttentionLayer, GatedMlp, Routing
from greenroom.spec.cache_shape import Store, Stripe
from support.devices import (
    assert_close,
    assert_matches_reference,
    one_span,
    random_table,
    run_ops,
    triton_backend,
)

HEADS, DIM, VOCABULARY = 4, 16, 50
TOKENS = random.Random(0).choices(range(VOCABULARY), k=600)
BLOCKS = random.Random(0).sample(range(30), 30)
# The last steps have so many keys that they are split, and merged again.
STEPS = [[(TOKENS, BLOCKS, start, count)] for start, count in ((0, 1), (1, 2), (3, 577), (580, 1), (581, 5))]


def plain_stripe(ops, q, k, v, index):
    layer = AttentionLayer(0, HEADS, 2, DIM, 0.25, stripe=(index, 2))
    return ops.parallel.attend_stripe(q, k, v, ops.rotation(np.full(DIM // 2, 0.1, np.float32), 1.0), layer)


def latent_stripe(ops, q, k, v, index):
    store = Stripe.of(Store(0, "latent", 1, 2 * DIM), index, 2)
    ops.latent.write(store, k)
    return ops.parallel.attend_latent_stripe(q, LatentLayer(HEADS, 0.25, store), q)


@pytest.mark.parametrize(
    ("attend", "index", "exact"),
    [(plain_stripe, 1, False), (plain_stripe, 0, True), (latent_stripe, 1, False)],
)
def test_attention_to_a_stripe(attend, index, exact):
    def build(backend):
        tables = [
            backend.matrix(random_table(seed, VOCABULARY, n * DIM)) for seed, n in enumerate((HEADS, 2, 2))
        ]
        return lambda ops: ops.draft.join(attend(ops, *map(ops.embed, tables), index))

    steps = STEPS if attend is plain_stripe else [*STEPS[:2], [(TOKENS, BLOCKS, 3, 40)]]
    backends = (triton_backend(exact, graphs=False, processors=8), open_backend("reference", 1))
    actual, expected = (run_ops(backend, build, steps, num_blocks=30, block_size=32) for backend in backends)
    assert (actual[:index, -HEADS:] == -np.inf).all()  # the first position is in no later stripe
    assert_close(actual[index:], expected[index:])


def test_a_part_of_an_embedding():
    def build(backend):
        table = backend.matrix(random_table(0, 10, 32))
        return lambda ops: ops.parallel.embed_part(table, 20, 2.0)

    rows = assert_matches_reference(build, one_span(40))
    assert np.flatnonzero(rows.any(1)).tolist() == list(range(20, 30))


@pytest.mark.parametrize("graphs", [False, True])
def test_an_exchange_gets_the_rows_of_each_step_and_no_others(graphs):
    seen = []

    def double(x, out):
        seen.append(len(x))
        return lambda: out.copy_(2 * x)

    def build(backend):
        table = backend.matrix(random_table(0, 40, 32))
        return lambda ops: ops.add(*ops.parallel.exchange([x := ops.embed(table)], [32], double), x)

    rows = run_ops(triton_backend(graphs=graphs), build, one_span(3, 21))
    assert seen == [3, 21] and np.array_equal(rows[3:], 3 * random_table(0, 40, 32).values[:21])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_experts_elsewhere_give_the_same_bits(dtype):
    def read_experts(backend):
        shapes = ((48, 32), (48, 32), (32, 48))
        return [
            GatedMlp(
                *(
                    backend.matrix(random_table(3 * id + n, *shape, dtype, 0.3))
                    for n, shape in enumerate(shapes)
                )
            )
            for id in range(5)
        ]

    other = triton_backend(exact=True)
    theirs = read_experts(other)

    def call(x, chosen, results):
        order = np.unravel_index(np.argsort(chosen, axis=None, kind="stable"), chosen.shape)
        results[order] = other.run_experts(x, chosen, theirs, SILU, dtype)

    def outputs(is_here):
        def build(backend):
            table, router = (backend.matrix(random_table(20, rows, 32, dtype)) for rows in (40, 5))

            def forward(ops):
                logits = ops.linear(x := ops.embed(table), router)
                if is_here:
                    return ops.experts(x, logits, read_experts(backend), Routing(2), 0.5, x)
                return ops.parallel.experts_elsewhere(x, logits, Routing(2), 0.5, x, call)

            return forward

        return run_ops(
            triton_backend(exact=True, graphs=False), build, one_span(1, 19), activation_dtype=dtype
        )

    # The interpreter's lock is held while the exchange runs, so the other device must not wait for it.
    other.device.submit = lambda work: work()
    other.device.event = lambda: type("Done", (), {"synchronize": lambda self: None})()
    assert np.array_equal(outputs(is_here=False), outputs(is_here=True))
