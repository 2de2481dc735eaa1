"""The native sampler against the reference, and the reference against transformers and statistics."""

import random
from array import array

import numpy as np
import pytest
import torch

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.choice import open_backend
from greenroom.kernels.cpu.backend import CpuBackend, instruction_sets
from greenroom.kernels.weights import Dense
from greenroom.spec.sampling import SamplingParams


def sample(backend, logits, params, history, prompt_length):
    """Samples after each position of the history, from the same logits, through a model that is a table."""
    table = backend.matrix(Dense("float32", np.tile(logits, (max(history) + 1, 1))))
    rows = len(history)
    executor = backend.compile(
        lambda ops: ops.output_rows(ops.embed(table)), Capacity(rows, rows, 1, 16, "float32")
    )
    state = SequenceState(array("i", history), [], backend.sampler(params, prompt_length))
    return executor.run([(state, 0, rows, rows)])


@pytest.mark.parametrize("isa", instruction_sets())
def test_native_equals_reference(isa):
    native, reference = CpuBackend(2, isa), open_backend("reference", 1)
    for seed in range(100):
        rng = random.Random(seed)
        size = rng.choice([30, 1000, 5003])
        logits = np.random.default_rng(seed).normal(0, rng.choice([0.5, 4]), size).astype(np.float32)
        logits = logits.round() if seed % 5 == 0 else logits  # ties everywhere
        params = SamplingParams(
            seed=rng.getrandbits(64),
            choice=rng.randrange(3),
            temperature=rng.choice([0, 0.3, 1, 2]),
            top_k=rng.choice([0, 0, 1, 40, 10**6]),
            top_p=rng.choice([1, 1, 0.951, 0.301, 1e-6]),
            min_p=rng.choice([0, 0, 0.05, 1]),
            repetition_penalty=rng.choice([1, 1.5]),
            presence_penalty=rng.choice([0, -1]),
            frequency_penalty=rng.choice([0, 0.75]),
            logit_bias=rng.choice([(), ((3, 8.0), (int(logits.argmax()), -100.0))]),
            min_tokens=rng.choice([0, 6]),
            stop_token_ids=(int(logits.argmax()),),
            logprobs=rng.choice([0, 5]),
            prompt_logprobs=rng.choice([None, 2]),
        )
        history = rng.choices(range(8), k=16)
        (tokens, scores), (expected, expected_scores) = (
            sample(b, logits, params, history, 4) for b in (native, reference)
        )
        assert tokens == expected, params
        assert scores.keys() == expected_scores.keys()
        for row, own in scores.items():
            other = expected_scores[row]
            assert (own.rank, own.top_ids) == (other.rank, other.top_ids)
            assert [own.logprob, *own.top_logprobs] == pytest.approx(
                [other.logprob, *other.top_logprobs], abs=1e-5
            )


@pytest.mark.parametrize(
    "fields",
    [{}, {"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.2}, {"top_k": 8, "top_p": 0.7}],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_defines(fields):
    import transformers

    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    logits = np.random.default_rng(0).normal(0, 1, 20).astype(np.float32)
    warped = torch.tensor(logits)[None]
    for name, value in fields.items():
        warped = warpers[name](value)(None, warped)
    draws = 40_000
    expected = warped[0].softmax(0).numpy() * draws
    tokens, _ = sample(CpuBackend(2), logits, SamplingParams(seed=1, **fields), [0] * draws, 1)
    counts, possible = np.bincount(tokens, minlength=20), expected > 0
    assert not counts[~possible].any()
    chi_square = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert chi_square < 43.8  # the 99.9th percentile at 19 degrees of freedom


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("fields", [{}, {"top_k": 3}, {"top_p": 0.5}], ids=str)
def test_broken_logits_still_give_a_token_of_the_vocabulary(value, fields):
    for broken in (slice(None), slice(3, 9)):
        logits = np.zeros(50, np.float32)
        logits[broken] = value
        tokens, _ = sample(CpuBackend(1), logits, SamplingParams(logprobs=3, **fields), [0] * 4, 1)
        assert all(0 <= token < 50 for token in tokens)
