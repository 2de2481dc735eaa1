"""The convolution and the recurrence, on every back end: across blocks, from snapshots and after guesses."""

from array import array

import numpy as np
import pytest

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.choice import open_backend
from greenroom.kernels.recurrent_ops import RecurrentLayer
from greenroom.spec.recurrent import Convolution, Recurrence
from greenroom.spec.sampling import SamplingParams
from support.devices import assert_close, random_table, triton_backend

SHAPES = {
    "delta": Recurrence(1, 1, 48, 32),
    "by_channel": Recurrence(2, 2, 32, 16, decays_by_channel=True),
    "mamba": Recurrence(1, 2, 16, 16),
}
TEXT, WRONG = list(range(19)), [31] * 8
BRANCH = [*TEXT[:16], 29, 30]
# A span is (tokens, blocks, start, count, guesses).
WHOLE = [[(TEXT, [4, 0], 0, 19, 0)], [(BRANCH, [4, 1], 16, 2, 0)]]
GUESSED = [
    [(TEXT, [4], 0, 2, 0)],
    [(TEXT[:3] + WRONG, [4], 2, 9, 8)],  # none is accepted
    [(TEXT[:6] + WRONG, [4], 3, 4, 3)],  # some are
    [(TEXT, [4], 6, 10, 8)],  # all are, and they fill the block
    [(TEXT, [4, 0], 16, 1, 0), (BRANCH, [4, 1], 16, 1, 0)],
    [(BRANCH, [4, 1], 17, 1, 0), (TEXT, [4, 0], 17, 2, 1)],
]


def build(backend, name):
    shape, rng = SHAPES[name], np.random.default_rng(0)
    convolution = Convolution("conv", 4, (shape.key_width, shape.key_width, shape.value_width))
    widths = (convolution.width, shape.num_decays, shape.heads)
    tables = [backend.matrix(random_table(seed, 32, width)) for seed, width in enumerate(widths)]

    def vector(size, low=-1.0, high=1.0):
        return backend.vector(rng.uniform(low, high, size).astype(np.float32))

    kernel, skip = vector(5 * convolution.width), vector(shape.heads) if name == "mamba" else None
    layer = RecurrentLayer(0, shape, vector(shape.num_decays, -0.1, 0), vector(shape.num_decays), skip)

    def forward(ops):
        x, time, beta = map(ops.embed, tables)
        q, k, v = ops.recurrent.convolve(x, kernel, convolution, 0)
        return ops.recurrent.recur(q, k, v, time, beta if skip is None else None, layer)

    return forward


def run(backend, name, steps):
    """The output for each token of TEXT, and then for the last two of BRANCH."""
    executor = backend.compile(build(backend, name), Capacity(21, 1, num_blocks=8, block_size=16))
    sampler, outputs = backend.sampler(SamplingParams(), 1), {}
    for step in steps:
        spans = [
            (SequenceState(array("i", tokens), [array("i", blocks)], sampler, num_guesses=guesses), *rows, 0)
            for tokens, blocks, *rows, guesses in step
        ]
        executor.run(spans)
        tokens = [token for own, _, start, count, _ in step for token in own[start : start + count]]
        outputs |= zip(tokens, executor.logits(len(tokens)).copy(), strict=True)
    return np.stack([outputs[token] for token in TEXT + BRANCH[16:]])


@pytest.mark.parametrize("name", SHAPES)
def test_every_back_end_gives_the_same_however_a_sequence_is_cut(name):
    reference, device = open_backend("reference", 1), triton_backend()
    expected = run(reference, name, WHOLE)
    assert_close(run(reference, name, GUESSED), expected)
    for backend in (open_backend("cpu", 2), device):
        whole = run(backend, name, WHOLE)
        assert_close(whole, expected)
        assert np.array_equal(run(backend, name, GUESSED), whole)
    device.device.check_guards()
