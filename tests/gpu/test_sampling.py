"""The sampling kernels against the reference sampler, which sorts."""

import random
from array import array

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.choice import open_backend
from greenroom.kernels.noise import gumbel_noise, position_key
from greenroom.kernels.triton import drawing, sampler
from greenroom.kernels.triton.device import download, upload
from greenroom.kernels.weights import Dense
from greenroom.spec.sampling import SamplingParams
from support.devices import PoisonedDevice, triton_backend


def sample(backend, logits, sequences, outputs):
    """Every row has the same logits. A sequence is (params, tokens, prompt length, masks)."""
    table = backend.matrix(Dense("float32", np.tile(logits, (8, 1))))
    rows = outputs * len(sequences)
    capacity = Capacity(rows, rows, 1, 16, max_length=max(len(each[1]) for each in sequences))
    executor = backend.compile(lambda ops: ops.embed(table), capacity)
    spans = [
        (
            SequenceState(array("i", tokens), [], backend.sampler(params, prompt), masks),
            len(tokens) - outputs,
            outputs,
            outputs,
        )
        for params, tokens, prompt, masks in sequences
    ]
    return executor.run(spans)


def assert_same_samples(logits, sequences, outputs):
    backend = triton_backend(graphs=False)
    (tokens, scores), (expected, expected_scores) = (
        sample(each, logits, sequences, outputs) for each in (backend, open_backend("reference", 1))
    )
    backend.device.check_guards()
    assert tokens == expected
    assert scores.keys() == expected_scores.keys()
    for row, own in scores.items():
        other = expected_scores[row]
        assert (own.rank, own.top_ids) == (other.rank, other.top_ids)
        assert [own.logprob, *own.top_logprobs] == pytest.approx(
            [other.logprob, *other.top_logprobs], abs=2e-5
        )
    return tokens


def random_sequence(rng, logits):
    best = int(logits.argmax())
    params = SamplingParams(
        seed=rng.getrandbits(64),
        choice=rng.randrange(3),
        temperature=rng.choice([0, 0.3, 1, 2]),
        top_k=rng.choice([0, 0, 1, 20, 4500, 10**6]),
        top_p=rng.choice([1, 1, 0.951, 0.301, 1e-30]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        repetition_penalty=rng.choice([1, 1.5]),
        presence_penalty=rng.choice([0, -1]),
        frequency_penalty=rng.choice([0, 0.75]),
        logit_bias=rng.choice([(), tuple({3: 8.0, best: -100.0}.items())]),
        min_tokens=rng.choice([0, 2, 9]),
        stop_token_ids=(best, best),
        logprobs=rng.choice([None, 0, 3]),
        prompt_logprobs=rng.choice([None, 2]),
    )
    words = -(-len(logits) // 32)
    masks = np.random.default_rng(best).integers(-(2**31), 2**31, (rng.randint(1, 2), words), np.int32)
    return params, rng.choices(range(8), k=10), rng.choice([4, 9, 10]), rng.choice([None, None, masks])


@pytest.mark.parametrize("size", [16, 511, 512, 4097, 9000])
@pytest.mark.parametrize("ties", [False, True])
def test_any_mix_of_options_gives_the_reference_tokens_and_scores(size, ties):
    rng = random.Random(size + ties)
    logits = np.random.default_rng(size).normal(0, rng.choice([0.5, 4]), size).astype(np.float32)
    logits = logits.round() if ties else logits
    assert_same_samples(logits, [random_sequence(rng, logits) for _ in range(8)], outputs=3)


def test_top_k_where_all_the_best_share_a_lane():
    logits = np.zeros(3 * 4096, np.float32)
    logits[7::4096] = [3.0, 3.2, 3.1]
    sequences = [(SamplingParams(seed=1, top_k=2, temperature=5), [0] * 8, 1, None)]
    drawn = set(assert_same_samples(logits, sequences, outputs=8))
    assert len(drawn) > 1 and drawn <= {4103, 8199}


def test_long_histories_in_more_rows_and_copies_than_fit_at_once(monkeypatch):
    monkeypatch.setattr(sampler, "_SPARE_WORDS", 0)
    monkeypatch.setattr(sampler, "_ADJUSTING_PROGRAMS", 1)
    rng, params = (
        random.Random(0),
        SamplingParams(temperature=0, frequency_penalty=0.1, repetition_penalty=1.1),
    )
    sequences = [(params, rng.choices(range(8), k=1100), 513, None) for _ in range(5)]
    assert len(set(assert_same_samples(np.linspace(1, -1, 8, dtype=np.float32), sequences, outputs=2))) > 1


def test_a_grammar_that_has_ended_outranks_min_tokens():
    params, only_five = SamplingParams(min_tokens=9, stop_token_ids=(5,), logprobs=20), np.int32([[1 << 5]])
    assert assert_same_samples(np.zeros(16, np.float32), [(params, [0], 1, only_five)], outputs=1) == [5]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(value):
    sequences = [
        (SamplingParams(logprobs=2, **more), [0], 1, None) for more in ({}, {"top_k": 3}, {"top_p": 0.5})
    ]
    for broken in (slice(None), slice(3, 9)):
        logits = np.zeros(50, np.float32)
        logits[broken] = value
        tokens, scores = sample(triton_backend(graphs=False), logits, sequences, outputs=1)
        assert all(0 <= id < 50 for id in [*tokens, *(id for each in scores.values() for id in each.top_ids)])


@triton.jit
def _noise_kernel(key, out, SIZE: tl.constexpr):
    ids = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + ids, drawing.gumbel_noise(ids, key))


def test_the_noise_is_the_shared_noise():
    device, size = PoisonedDevice(), 1 << 17
    key = upload(device, torch.from_numpy(np.uint64([position_key(2**64 - 5, 77)]).view(np.int32)))
    out = device.empty((size,), torch.float32)
    _noise_kernel[size // 4096,](key, out, SIZE=4096)
    assert np.abs(download(device, out).numpy() - gumbel_noise(2**64 - 5, 77, size)).max() < 5e-6
