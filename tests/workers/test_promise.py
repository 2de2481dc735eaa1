"""One request, one answer: tokens and log-probabilities, compared with == against a plain run."""

import random

import pytest

from greenroom.kernels.cpu.backend import CpuBackend, instruction_sets
from greenroom.kv.sizing import kv_bytes_per_token
from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.options import BatchOptions
from support.checkpoints import write_checkpoint
from support.engine import Engine
from support.family_checks import ALONE, requests

MODELS = {
    "llama": ("llama", {"dtype": "bfloat16"}, {}),
    "llama-q8": ("llama", {}, {"quantization": "q8_0"}),
    "qwen3-q4": ("qwen3", {}, {"quantization": "q4_0"}),
    "mistral-window": ("mistral", {"sliding_window": 70, "dtype": "float16"}, {}),
    "qwen3_moe": ("qwen3_moe", {}, {}),
    "granitemoe-q8": ("granitemoe", {}, {"quantization": "q8_0"}),
    "llama-fp8-cache": ("llama", {}, {"kv_cache_dtype": "fp8"}),
    "mistral-int8-cache": ("mistral", {"sliding_window": 300}, {"kv_cache_dtype": "int8"}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    family, overrides, options = MODELS[request.param]
    folder = tmp_path_factory.mktemp("promise")
    write_checkpoint(folder, family, **overrides)
    return folder, {"kv_cache_dtype": "float16"} | options


@pytest.mark.parametrize("seed", range(4))
def test_batch_chunks_threads_and_cache_hits_change_no_bit(model, seed):
    (folder, options), rng, submits = model, random.Random(seed), requests(seed)
    expected = Engine(folder, ALONE, threads=1, **options).generate(submits)
    batch = BatchOptions(
        max_num_seqs=rng.randint(2, 10),
        max_num_batched_tokens=[7, 33, 100, 512][seed],
        block_size=rng.choice([16, 48]),
    )
    engine = Engine(folder, batch, threads=1 + seed, **options)
    assert engine.generate(submits) == expected
    assert engine.generate(submits[::-1]) == expected
    assert engine.scheduler.take_stats().prefix_hits > 0


@pytest.mark.parametrize("caching", [True, False])
def test_preemption_changes_no_bit(model, caching):
    (folder, options), submits = model, requests(7, longest=30, new_tokens=120)
    expected = Engine(folder, ALONE, **options).generate(submits)
    size = 256 * kv_bytes_per_token(read_checkpoint(folder).config, options["kv_cache_dtype"])
    engine = Engine(folder, BatchOptions(enable_prefix_caching=caching), kv_cache_bytes=size, **options)
    assert engine.generate(submits) == expected
    assert engine.scheduler.take_stats().preemptions > 0


def test_speculation_changes_no_bit(model):
    (folder, options), rng, submits = model, random.Random(3), requests(3)
    expected = Engine(folder, ALONE, **options).generate(submits)

    def guess(id, generated):
        return expected[id][0][generated:][: rng.randint(0, 20)] + [5] * rng.randint(0, 3)

    engine = Engine(folder, **options)
    assert engine.generate(submits, guess) == expected
    stats = engine.scheduler.take_stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens


def test_instruction_sets_with_one_numerics_id_agree(model):
    (folder, options), by_numerics = model, {}
    for isa in instruction_sets():
        for threads, batch in ((1, ALONE), (2, BatchOptions(max_num_batched_tokens=50))):
            backend = CpuBackend(threads, isa)
            results = Engine(folder, batch, backend, **options).generate(requests(1, count=4))
            assert by_numerics.setdefault(backend.numerics, results) == results, isa


def test_smollm_keeps_the_promise(smol):
    submits = requests(0, count=4, longest=300, vocab_size=49152, new_tokens=12)
    expected = Engine(smol, ALONE, threads=1, quantization="q8_0").generate(submits)
    engine = Engine(smol, BatchOptions(max_num_batched_tokens=61), quantization="q8_0")
    assert engine.generate(submits) == expected


def test_the_cache_key_follows_the_weights_and_the_numerics(tiny, tmp_path):
    write_checkpoint(tmp_path, dtype="bfloat16")
    key = Engine(tiny).cache.model_key
    assert Engine(tmp_path, threads=1).cache.model_key == key
    assert Engine(tiny, quantization="q8_0").cache.model_key != key
    assert Engine(tiny, kv_cache_dtype="float32").cache.model_key != key
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    assert Engine(tmp_path).cache.model_key != key
