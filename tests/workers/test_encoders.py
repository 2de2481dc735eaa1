"""Encoders against transformers, and the promise for them."""

import random
import threading

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from greenroom.kernels.cpu.backend import CpuBackend, instruction_sets
from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import BatchOptions, WorkerOptions
from greenroom.workers import startup
from support.encoders import MAX_LENGTH, VOCAB_SIZE, write_encoder, write_modules

BATCH = BatchOptions(max_num_batched_tokens=1024)
POOLINGS = {
    "mean": lambda rows: rows.mean(0),
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.amax(0),
    "lasttoken": lambda rows: rows[-1],
}


def start(folder, backend_object=None, batch=BATCH, **options):
    options = WorkerOptions(**{"threads": 1} | options)
    _, executor, _ = startup.start_encoder(read_checkpoint(folder), options, batch, backend_object)
    return lambda sequences: executor.encode(sequences).copy()


def random_sequences(lengths=(1, 2, 16, 17, 45, 256, MAX_LENGTH), seed=0):
    rng = random.Random(seed)
    return [
        ([rng.randrange(2, VOCAB_SIZE) for _ in range(length)], rng.choice([None, length // 2, length // 3]))
        for length in lengths
    ]


@torch.inference_mode()
def run_transformers(model, tokens, second_segment):
    types = torch.zeros(1, len(tokens), dtype=torch.long)
    if second_segment is not None and model.config.type_vocab_size > 1:
        types[:, second_segment:] = 1
    return model(torch.tensor([tokens]), token_type_ids=types)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_embeddings_match_transformers(tmp_path, pooling, normalize, backend):
    model, sequences = write_encoder(tmp_path), random_sequences()
    write_modules(tmp_path, {"pooling_mode": pooling}, *["Normalize"] * normalize)
    rows = [run_transformers(model, *sequence).last_hidden_state[0] for sequence in sequences]
    expected = torch.stack([POOLINGS[pooling](own) for own in rows])
    expected = torch.nn.functional.normalize(expected) if normalize else expected
    np.testing.assert_allclose(start(tmp_path, backend=backend)(sequences), expected, atol=2e-5)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_scores_match_transformers(tmp_path, family, backend):
    model, sequences = write_encoder(tmp_path, family, scores=True), random_sequences()
    expected = torch.cat([run_transformers(model, *sequence).logits for sequence in sequences])
    np.testing.assert_allclose(start(tmp_path, backend=backend)(sequences), expected, atol=2e-5)


def test_the_oldest_names_of_norms_are_read(tmp_path):
    write_encoder(tmp_path)
    expected, path = start(tmp_path)(random_sequences()), tmp_path / "model.safetensors"
    tensors = load_file(path).items()
    save_file(
        {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in tensors},
        path,
    )
    assert np.array_equal(start(tmp_path)(random_sequences()), expected)


@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "q8_0"}], ids=str)
def test_the_bits_depend_on_no_batch_thread_count_or_instruction_set(tmp_path, scores, options):
    write_encoder(tmp_path, scores=scores, intermediate_size=96)
    rng = random.Random(1)
    sequences = random_sequences(
        [rng.choice([rng.randint(1, 40), rng.randint(1, MAX_LENGTH)]) for _ in range(12)]
    )
    for family in (["portable"], [isa for isa in instruction_sets() if isa != "portable"]):
        alone = {}
        for threads, isa in ((threads, isa) for threads in (1, 3) for isa in family):
            encode = start(
                tmp_path, CpuBackend(threads, isa), BatchOptions(max_num_batched_tokens=4096), **options
            )
            alone = alone or {index: encode([own]).tobytes() for index, own in enumerate(sequences)}
            for size in (2, 5, 12):
                chosen = rng.sample(range(len(sequences)), size)
                rows = encode([sequences[index] for index in chosen])
                assert [row.tobytes() for row in rows] == [alone[index] for index in chosen]


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"dtype": "float16"}, 0.01), ({"quantization": "q8_0"}, 0.1), ({"quantization": "q4_0"}, 0.6)],
)
def test_smaller_weights_change_the_result_a_little(tmp_path, options, tolerance):
    write_encoder(tmp_path, hidden_size=96, intermediate_size=128)
    exact, rounded = (start(tmp_path, **own)(random_sequences()) for own in ({}, options))
    assert 0 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < tolerance


def test_packed_weights_are_used_again(tmp_path, caplog):
    write_encoder(tmp_path, scores=True)
    caplog.set_level("INFO")
    expected = start(tmp_path, weight_cache="map")(random_sequences())
    for thread in threading.enumerate():
        if thread.name == "packed-cache":
            thread.join()
    assert np.array_equal(start(tmp_path, weight_cache="map")(random_sequences()), expected)
    assert "Using the packed weights" in caplog.text


def test_a_step_holds_one_whole_sequence_whatever_the_budget(tmp_path):
    write_encoder(tmp_path)
    longest = random_sequences([MAX_LENGTH])
    small = start(tmp_path, batch=BatchOptions(max_num_batched_tokens=1))
    assert np.array_equal(small(longest), start(tmp_path)(longest))


@pytest.mark.parametrize(
    "tokens", [[], [-1], [VOCAB_SIZE], [5] * (MAX_LENGTH + 1)], ids=lambda own: str(own[:2])
)
def test_the_kernels_refuse_what_would_read_outside_a_table(tmp_path, tokens):
    write_encoder(tmp_path)
    with pytest.raises(IndexError):
        start(tmp_path)([(tokens, None)])


def test_limits_that_cannot_be_met_are_refused(tmp_path, monkeypatch):
    write_encoder(tmp_path, "roberta")
    with pytest.raises(SetupError, match=f"more than the model's limit, {MAX_LENGTH}"):
        start(tmp_path, max_model_len=MAX_LENGTH + 1)
    monkeypatch.setattr(startup, "free_memory", lambda: 1000)
    with pytest.raises(SetupError, match="Too little memory"):
        start(tmp_path)
