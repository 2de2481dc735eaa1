"""Encoders against transformers."""

import random

import numpy as np
import pytest
import torch

from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.options import BatchOptions, WorkerOptions
from greenroom.workers.startup import start_encoder
from support.devices import triton_backend
from support.encoders import VOCAB_SIZE, write_encoder, write_modules

# Around the edge of attention's tile. The last is a pair of texts.
SEQUENCES = [
    (random.Random(length).choices(range(2, VOCAB_SIZE), k=length), second)
    for length, second in ((1, None), (32, None), (33, 20))
]


def encode(folder, steps, exact=False, **options):
    backend = triton_backend(exact)
    _, executor, _ = start_encoder(read_checkpoint(folder), WorkerOptions(**options), BatchOptions(), backend)
    rows = np.concatenate([executor.encode(step).copy() for step in steps])
    backend.device.check_guards()
    return rows


@torch.inference_mode()
def run_transformers(model):
    for tokens, second in SEQUENCES:
        types = torch.arange(len(tokens)) >= (second if second and model.config.type_vocab_size > 1 else 99)
        yield model(torch.tensor([tokens]), token_type_ids=types.long()[None])


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ("mean", lambda rows: rows.mean(0)),
        ("max", lambda rows: rows.amax(0)),
        ("lasttoken", lambda rows: rows[-1]),
    ],
    ids=["mean", "max", "last"],
)
def test_embeddings_match_transformers(tmp_path, pooling, pool):
    model = write_encoder(tmp_path, num_hidden_layers=1)
    write_modules(tmp_path, {"pooling_mode": pooling}, "Normalize")
    expected = torch.stack([pool(each.last_hidden_state[0]) for each in run_transformers(model)])
    np.testing.assert_allclose(
        encode(tmp_path, [SEQUENCES]), torch.nn.functional.normalize(expected), atol=2e-5
    )


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_scores_match_transformers(tmp_path, family):
    expected = torch.cat(
        [each.logits for each in run_transformers(write_encoder(tmp_path, family, scores=True))]
    )
    np.testing.assert_allclose(encode(tmp_path, [SEQUENCES]), expected, atol=5e-5)


def test_an_exact_embedding_is_the_same_in_any_batch(tmp_path):
    write_encoder(tmp_path, num_hidden_layers=1)
    write_modules(tmp_path, {"pooling_mode": "mean"})
    rows = encode(tmp_path, [SEQUENCES, SEQUENCES[2:]], exact=True, dtype="float16")
    assert np.array_equal(rows[2], rows[3])
