"""The ops and passes of drafting heads, against the reference back end."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.choice import open_backend
from greenroom.kernels.draft_ops import Pass, Ring
from greenroom.kernels.latent_ops import LatentLayer
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.triton.attention_plan import SEGMENT
from greenroom.spec.cache_shape import Store
from greenroom.spec.sampling import SamplingParams
from support.devices import CARD, assert_close, assert_matches_reference, random_table, triton_backend

TOKENS, DIM = 40, 16
FREQUENCIES = (100 ** -(np.arange(DIM // 2) / DIM)).astype(np.float32)
LAYER = AttentionLayer(0, 2, 1, DIM, 0.25)
RING = Ring("states", 3, 4, 2 * DIM)
CAPACITY = Capacity(SEGMENT + 8, 8, 3 * 17, 16, max_sequences=3)


def matrices(backend, *shapes):
    return [backend.matrix(random_table(seed, *shape, spread=0.3)) for seed, shape in enumerate(shapes)]


def sequence(backend, slot, **fields):
    tokens = array("i", np.random.default_rng(slot).integers(0, TOKENS, 17 * 16).tolist())
    sampler = backend.sampler(SamplingParams(temperature=1.0, seed=slot), 1)
    return SequenceState(tokens, [array("i", range(slot, 3 * 17, 3))], sampler, slot=slot, **fields)


def on_both(run, backend):
    actual = run(backend)
    backend.device.check_guards()
    return actual, run(open_backend("reference", 1))


@pytest.mark.parametrize(
    ("sight", "exact"),
    [
        ({"first_key": 1}, False),
        ({"first_key": 3, "window": 5, "is_anchored": True}, True),
        ({"sees_ahead": True, "first_key": 1}, True),
        ({"sees_ahead": True, "window": 5}, False),
        ({"sees_ahead": True, "window": 5, "is_anchored": True}, False),
    ],
    ids=str,
)
def test_what_a_query_sees_of_keys_that_another_pass_wrote(sight, exact):
    """The spans take several tiles, and the last one's keys are split inside it."""
    layer, out = replace(LAYER, **sight), Ring("out", 3, 32, 2 * DIM)

    def run(backend):
        q, k, v = matrices(backend, (TOKENS, 2 * DIM), (TOKENS, DIM), (TOKENS, DIM))

        def write(ops):
            ops.draft.write(ops.embed(v), ops.embed(k), ops.rotation(FREQUENCIES, 1.0), layer)
            return ops.output_rows(ops.embed(k))

        def attend(ops):
            inputs = map(ops.embed, (q, k, v))
            ops.draft.remember(out, ops.attention(*inputs, ops.rotation(FREQUENCIES, 1.0), layer))

        model, (block,) = backend.compile_with(write, CAPACITY, [Pass(attend, 48, 0)])
        short, long = sequence(backend, 0), sequence(backend, 2)
        model.run([(long, 0, SEGMENT - 10, 0)])
        assert block.run([(short, 0, 19, 0), (long, SEGMENT - 10, 18, 0)]) == ([], {})
        return model.remembered(out)

    assert_close(*on_both(run, triton_backend(exact, processors=50)))


@pytest.mark.parametrize("kind", ["lasting", "selected", "recent"])
def test_latent_attention_hides_the_first_keys(kind):
    store = Store(0, "latent", 1, DIM, reach=3 if kind == "recent" else None)
    layer = LatentLayer(2, 0.25, *((None, store) if kind == "recent" else (store,)), first_key=2)

    def build(backend):
        queries, entries, weights = matrices(backend, (TOKENS, 2 * DIM), (TOKENS, DIM), (TOKENS, 2))

        def forward(ops):
            ops.latent.write(store, ops.embed(entries))
            q = ops.embed(queries)
            selection = ops.latent.select(q, ops.embed(weights), store, 4) if kind == "selected" else None
            return ops.latent.attend(q, layer, selection=selection)

        return forward

    assert_matches_reference(build, [[(range(4), [0], 0, 4)]])


@pytest.mark.parametrize(("dtype", "graphs"), [("float32", True), ("bfloat16", False)])
def test_rings_keep_rows_across_steps_and_passes(dtype, graphs):
    seen = Ring("seen", 3, 8, 6 * DIM)

    def run(backend):
        table, wide, narrow = matrices(backend, (TOKENS, DIM), (2 * DIM, DIM), (3, DIM))
        vector = backend.vector(np.linspace(1, 2, 2 * DIM, dtype=np.float32))

        def forward(ops):
            x = ops.embed(table)
            _, sliced = ops.linears(x, [narrow, wide])
            normed = ops.rms_norm(ops.add(sliced, ops.draft.fill(vector)), vector, 1e-6)
            recalled = [ops.draft.recall(RING, -1, normed), ops.draft.recall(RING, 2, sliced)]
            ops.draft.remember(seen, ops.draft.join([*recalled, sliced]))
            ops.draft.remember(RING, normed)
            return ops.output_rows(x)

        def guess(ops):
            ops.draft.remember(RING, ops.draft.recall(RING, -2))

        capacity = replace(CAPACITY, activation_dtype=dtype)
        model, (other,) = backend.compile_with(forward, capacity, [Pass(guess, 4, 0)])
        first, resumed, rings = sequence(backend, 0), sequence(backend, 2, first_remembered=17), []
        for executor, spans in [
            (model, [(first, 0, 7, 0), (replace(resumed, first_remembered=0), 0, 4, 0)]),
            (model, [(resumed, 17, 1, 0), (first, 7, 2, 0)]),
            (other, [(first, 9, 1, 0), (resumed, 18, 2, 0)]),
        ]:
            executor.run(spans)
            rings += [executor.remembered(ring).flatten() for ring in (RING, seen)]
        return np.concatenate(rings)

    assert_close(*on_both(run, triton_backend(graphs=graphs)), dtype)


def small_head(backend, table, q, k, v, head):
    """As EAGLE is: the model's pass writes the keys, and another guesses from a smaller vocabulary."""
    layer = replace(LAYER, first_key=1)

    def forward(ops):
        x = ops.embed(table)
        keys, values = ops.linears(ops.draft.recall(RING, -1, x), [k, v])
        ops.draft.write(keys, values, ops.rotation(FREQUENCIES, 1.0), layer)
        ops.draft.remember(RING, x)
        return ops.linear(ops.output_rows(x), table)

    def guess(ops):
        parts = ops.linears(ops.draft.recall(RING, -1), [q, k, v])
        x = ops.add(ops.embed(table), ops.attention(*parts, ops.rotation(FREQUENCIES, 1.0), layer))
        ops.draft.remember(RING, x)
        return ops.draft.spread(ops.linear(ops.output_rows(x), head), np.arange(37, 2, -5), TOKENS)

    return backend.compile_with(forward, CAPACITY, [Pass(guess, 3, 3), Pass(guess, 2, 2)])


HEAD_SHAPES = [(outputs, 2 * DIM) for outputs in (TOKENS, 2 * DIM, DIM, DIM, 7)]


def test_a_pass_samples_from_a_spread_vocabulary():
    def run(backend):
        model, (guess, _) = small_head(backend, *matrices(backend, *HEAD_SHAPES))
        states = [sequence(backend, slot) for slot in range(3)]
        model.run([(state, 0, 3, 0) for state in states])
        tokens = [guess.run([(state, start, 1, 1) for state in states])[0] for start in (3, 4)]
        return tokens, guess.logits(3)

    (tokens, logits), (expected_tokens, expected) = on_both(run, triton_backend())
    assert tokens == expected_tokens
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_steps_in_flight_remember_tokens_that_the_host_has_not_seen():
    def run(backend):
        model, _ = small_head(backend, *matrices(backend, *HEAD_SHAPES))
        state = sequence(backend, 1)
        first, second = [(state, 0, 2, 1)], [(state, 2, 1, 1)]
        if hasattr(model, "forward"):
            model.forward(first)
            model.sample(first)
            state.tokens[2] = ~0
            model.forward(second)
        else:
            (state.tokens[2],), _ = model.run(first)
            model.run(second)
        return model.remembered(RING)

    assert_close(*on_both(run, triton_backend()))


def test_passes_hold_no_matrix_twice_and_their_graphs_are_counted(monkeypatch):
    backend, shapes = triton_backend(), []
    own, allocate = matrices(backend, *HEAD_SHAPES), backend.device.empty
    monkeypatch.setattr(backend.device, "empty", lambda *asked: shapes.append(asked[0]) or allocate(*asked))
    model, passes = small_head(backend, *own)
    assert [shape[0] for shape in shapes if shape[1:] == (2 * DIM,) and 8 < shape[0] < SEGMENT] == [2 * DIM]
    assert model.num_graphs - model.program.num_graphs == sum(each.program.num_graphs for each in passes) > 0


@pytest.mark.skipif(bool(CARD), reason="it watches the stand-in's queue")
def test_a_pass_with_no_logits_is_one_graph(monkeypatch):
    backend = triton_backend()
    (table,) = matrices(backend, (TOKENS, 2 * DIM))

    def attend(ops):
        x = ops.embed(table)
        return ops.attention(x, x, x, ops.rotation(FREQUENCIES, 1.0), replace(LAYER, kv_heads=2))

    passes = [Pass(lambda ops: ops.draft.remember(RING, attend(ops)), 8, 0)]
    (_, (block,)), submitted = backend.compile_with(attend, CAPACITY, passes), []
    monkeypatch.setattr(backend.device, "submit", lambda work: submitted.append(work) or work())
    block.run([(sequence(backend, 0), 0, 3, 0)])
    assert len(submitted) == 1 and block.remembered(RING)[0, :3].all()  # the copy of its inputs


@pytest.mark.parametrize("slot", [-1, RING.slots])
def test_a_slot_outside_a_ring_is_refused_on_the_host(slot):
    backend = triton_backend(graphs=False)
    model, _ = small_head(backend, *matrices(backend, *HEAD_SHAPES))
    with pytest.raises(IndexError, match="ring"):
        model.run([(replace(sequence(backend, 0), slot=slot), 0, 1, 1)])
