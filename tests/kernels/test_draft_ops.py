"""The ops and passes of drafting heads, on the reference and native back ends, against plain NumPy."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.choice import open_backend
from greenroom.kernels.cpu.backend import CpuBackend, instruction_sets
from greenroom.kernels.draft_ops import Pass, Ring
from greenroom.kernels.latent_ops import LatentLayer
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.weights import Dense
from greenroom.spec.cache_shape import Store
from greenroom.spec.sampling import SamplingParams

WIDTH, LENGTH, BLOCKS = 24, 300, 19
TABLE = np.random.default_rng(0).normal(size=(2 * LENGTH, WIDTH)).astype(np.float32)
ROWS = TABLE.reshape(2, LENGTH, WIDTH)  # by slot and position
CAPACITY = Capacity(LENGTH, LENGTH, 2 * BLOCKS, 16)
# (slot, start, count). The spans begin at 0, end inside pages, and cross the segment's edge at 256.
STEPS = [[(0, 0, 1), (1, 0, 21)], [(0, 1, 236), (1, 21, 3)], [(1, 24, 1), (0, 237, 30)], [(0, 267, 8)]]


@pytest.fixture(scope="module", params=["reference", *instruction_sets()])
def backend(request):
    return open_backend("reference", 1) if request.param == "reference" else CpuBackend(2, request.param)


@pytest.fixture
def table(backend):
    return backend.matrix(Dense("float32", TABLE))


def sequence(backend, slot, params=None, **fields):
    """Its embeddings are ROWS[slot]."""
    tokens, blocks = range(slot * LENGTH, (slot + 1) * LENGTH), range(slot, 2 * BLOCKS, 2)
    sampler = backend.sampler(params or SamplingParams(), 1)
    return SequenceState(array("i", tokens), [array("i", blocks)], sampler, slot=slot, **fields)


def run(backend, executor, step, **fields):
    executor.run([(sequence(backend, slot, **fields), start, count, 0) for slot, start, count in step])


def assert_attends(backend, forward, attend_span):
    """Rows come back through a ring, since a model's own must be as wide as its vocabulary."""
    ring = Ring("results", 2, LENGTH, WIDTH)
    executor = backend.compile(lambda ops: ops.draft.remember(ring, forward(ops)), CAPACITY)
    for step in STEPS:
        run(backend, executor, step)
        for slot, start, count in step:
            expected = attend_span(ROWS[slot], start, start + count)
            actual = executor.remembered(ring)[slot, start : start + count]
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def attention(query, keys, scale):
    weights = np.exp(keys.astype(np.float64) @ query * scale)
    return weights @ keys / weights.sum()


@pytest.mark.parametrize(
    ("fields", "visible"),
    [
        ({"first_key": 1}, lambda p, start, end: (min(p, 1), p + 1)),
        ({"first_key": 18, "window": 40}, lambda p, start, end: (max(min(p, 18), p - 39), p + 1)),
        ({"sees_ahead": True}, lambda p, start, end: (0, end)),
        ({"sees_ahead": True, "window": 5}, lambda p, start, end: (max(0, p - 4), end)),
        ({"is_anchored": True, "window": 9}, lambda p, start, end: (max(0, start - 8), p + 1)),
        (
            {"first_key": 1, "sees_ahead": True, "is_anchored": True, "window": 20},
            lambda p, start, end: (max(min(p, 1), start - 19), end),
        ),
    ],
    ids=["first", "first-window", "ahead", "ahead-window", "anchored", "all"],
)
def test_a_query_sees_the_keys_that_its_layer_says(backend, table, fields, visible):
    layer, still = AttentionLayer(0, 1, 1, WIDTH, 0.05, **fields), np.zeros(WIDTH // 2, np.float32)
    assert_attends(
        backend,
        lambda ops: ops.attention(*[ops.embed(table)] * 3, ops.rotation(still, 1.0), layer),
        lambda x, start, end: [
            attention(x[p], x[slice(*visible(p, start, end))], 0.05) for p in range(start, end)
        ],
    )


@pytest.mark.parametrize("reach", [None, 6])
def test_latent_attention_hides_the_tokens_before_its_first_key(backend, table, reach):
    store = Store(0, "entries", 1, WIDTH, reach=reach)
    layer = LatentLayer(1, 0.05, *((None, store) if reach else (store, None)), first_key=2)

    def forward(ops):
        ops.latent.write(store, x := ops.embed(table))
        return ops.latent.attend(x, layer)

    assert_attends(
        backend,
        forward,
        lambda x, start, end: [
            attention(x[p], x[max(min(p, 2), p - (reach or p)) : p + 1], 0.05) for p in range(start, end)
        ],
    )


@pytest.mark.parametrize("kv_dtype", ["float32", "fp8", "int8"])
def test_a_pass_attends_to_what_the_model_only_wrote(backend, table, kv_dtype):
    layer, ring = AttentionLayer(1, 2, 2, WIDTH // 2, 0.3), Ring("results", 2, 8, WIDTH)
    frequencies, weight = np.linspace(0.1, 1, 4, dtype=np.float32), backend.vector(TABLE[0])

    def inputs(ops):
        x = ops.embed(table)
        return ops.rms_norm(x, weight, 1e-6), x, ops.rotation(frequencies, 1.0)

    def write(ops):
        k, v, rotation = inputs(ops)
        ops.draft.write(v, k, rotation, replace(layer, index=0))  # so that the pass's store is not the first
        ops.draft.write(k, v, rotation, layer)

    def attend(ops):
        ops.draft.remember(ring, ops.attention(ops.embed(table), *inputs(ops), layer))

    results = []
    for forward in (write, attend):
        model, (own,) = backend.compile_with(
            forward, replace(CAPACITY, kv_dtype=kv_dtype), [Pass(attend, 8, 0)]
        )
        for step in STEPS[:-1]:
            run(backend, model, step)
        run(backend, own, STEPS[-1])
        results.append(own.remembered(ring)[0])
    assert results[0].all() and np.array_equal(*results)


def test_rows_are_recalled_from_their_span_or_the_ring_or_as_zeros(backend, table):
    ring, results = Ring("states", 2, 4, WIDTH), Ring("results", 2, LENGTH, 2 * WIDTH)

    def forward(ops):
        x = ops.embed(table)
        ops.draft.remember(results, ops.draft.join([ops.draft.recall(ring, by, x) for by in (-1, -3)]))
        ops.draft.remember(ring, x)

    def look(ops):
        ops.draft.remember(results, ops.draft.join([ops.draft.recall(ring, by) for by in (-1, 1)]))

    model, (own,) = backend.compile_with(forward, CAPACITY, [Pass(look, 2, 0)])
    assert not own.remembered(ring).any()
    for step in STEPS:
        run(backend, model, step)
    padded = np.pad(ROWS, ((0, 0), (3, 0), (0, 0)))
    expected = np.concatenate([padded[:, 2:-1], padded[:, :-3]], axis=-1)
    for slot, end in enumerate((275, 25)):
        assert np.array_equal(model.remembered(results)[slot, :end], expected[slot, :end])
    assert np.array_equal(own.remembered(ring)[1], ROWS[1, [24, 21, 22, 23]])

    run(backend, own, [(1, 22, 2)], first_remembered=22)
    expected = [[np.zeros(WIDTH), ROWS[1, 23]], [ROWS[1, 22], ROWS[1, 24]]]
    assert np.array_equal(model.remembered(results)[1, 22:24], np.reshape(expected, (2, -1)))


def test_joined_and_filled_rows_are_padded_for_a_product(backend, table):
    vector, weights = TABLE[1, :11], TABLE.reshape(-1)[: 5 * 59].reshape(5, 59)
    matrix, ring = backend.matrix(Dense("float32", weights)), Ring("results", 2, 9, 5)

    def forward(ops):
        x = ops.embed(table)
        ops.draft.spread(x, np.arange(WIDTH), 64)  # leaves infinities in memory that is used again
        normed = ops.rms_norm(x, backend.vector(TABLE[0]), 0.0)
        joined = ops.draft.join([x, ops.draft.fill(backend.vector(vector)), normed])
        ops.draft.remember(ring, ops.linear(joined, matrix))

    run(backend, executor := backend.compile(forward, CAPACITY), [(1, 0, 9)])
    x = ROWS[1, :9]
    normed = x / np.sqrt((x**2).mean(1, keepdims=True)) * TABLE[0]
    expected = np.hstack([x, np.tile(vector, (9, 1)), normed]) @ weights.T
    np.testing.assert_allclose(executor.remembered(ring)[1], expected, atol=1e-4)


@pytest.mark.parametrize("fields", [{"temperature": 0}, {}, {"top_k": 40}, {"top_p": 0.9}], ids=str)
@pytest.mark.parametrize("kept", [3, WIDTH])
def test_a_spread_vocabulary_is_sampled_as_if_the_rest_were_unlikely(backend, table, fields, kept):
    size, params = 2 * LENGTH + 7, SamplingParams(seed=5, logprobs=4, **fields)
    columns = np.random.default_rng(1).permutation(size)[:kept].astype(np.int32)
    whole = np.full((len(TABLE), size), -1e4, np.float32)
    whole[:, columns] = TABLE[:, :kept]
    narrow, wide = (
        backend.matrix(Dense("float32", each)) for each in (np.eye(kept, WIDTH, dtype="f"), whole)
    )

    def guess(ops):
        return ops.draft.spread(ops.linear(ops.output_rows(ops.embed(table)), narrow), columns, size)

    model, (own,) = backend.compile_with(
        lambda ops: ops.output_rows(ops.embed(wide)), CAPACITY, [Pass(guess, 12, 7)]
    )
    spans = [(sequence(backend, 0, params), 3, 8, 6), (sequence(backend, 1, params), 0, 4, 1)]
    (tokens, scores), (expected, expected_scores) = own.run(spans), model.run(spans)
    assert tokens == expected
    assert np.array_equal(own.logits(7), np.where(model.logits(7) == -1e4, -np.inf, model.logits(7)))
    for row, other in expected_scores.items():
        assert scores[row].top_ids[:kept] == other.top_ids[:kept]
        assert scores[row].top_logprobs[:kept] == pytest.approx(other.top_logprobs[:kept])


def test_native_ops_refuse_what_would_reach_outside_their_memory():
    backend, ring = CpuBackend(1), Ring("states", 1, 4, WIDTH)

    def compiled(forward):
        return backend.compile(lambda ops: forward(ops.draft, ops.draft.fill(TABLE[0])), CAPACITY)

    remembers = compiled(lambda draft, x: draft.remember(ring, x))
    for executor in (remembers, compiled(lambda draft, x: draft.recall(ring, -1) and None)):
        with pytest.raises(IndexError, match="slot is outside"):
            run(backend, executor, [(1, 0, 1)])
    with pytest.raises(IndexError, match="no logits"):
        remembers.run([(sequence(backend, 0), 0, 1, 1)])
    with pytest.raises(IndexError, match="column is outside"):
        compiled(lambda draft, x: draft.spread(x, np.arange(WIDTH) + 1, WIDTH))
