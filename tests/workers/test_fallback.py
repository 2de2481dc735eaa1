"""The transformers back end: it matches transformers' own forward pass, or it refuses."""

import functools
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from greenroom.cli.hub import find_checkpoint
from greenroom.kernels.transformers import attention, interface
from greenroom.kernels.transformers.backend import TransformersBackend
from greenroom.kv.convert import Converter
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import DeviceMemory
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.workers.lone_sequence import LoneSequence
from support import family_checks
from support.checkpoints import write_checkpoint
from support.engine import Engine, oracle_logits
from support.tiny_fallback import TINY

TOKENS = family_checks.TOKENS[:70]
engine_of = functools.partial(Engine, threads=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, TINY[name](folder)

    return save


def edited(folder, tmp_path, **fields):
    copy = shutil.copytree(folder, tmp_path / "edited")
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return copy


def distance(engine, model, chunk=37):
    return np.abs(engine.logits(TOKENS, chunk) - oracle_logits(model, TOKENS)).max()


@pytest.mark.parametrize("name", TINY)
def test_logits_match_in_whole_prefill_odd_chunks_and_decode(saved, name, caplog):
    folder, model = saved(name)
    engine = engine_of(folder)
    assert "slower" in caplog.text and "bit for bit" in caplog.text
    for chunk in (len(TOKENS), 13, 1):
        assert distance(engine, model, chunk) < 1e-3, chunk


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("gemma2", {"softcap": None}),
        ("gemma2", {"scaling": None}),
        ("gemma2", {"sliding_window": None, "attention_mask": None}),
        ("granite_swa", {"s_aux": None}),
    ],
    ids=str,
)
def test_each_argument_of_attention_bites(saved, name, dropped, monkeypatch):
    def careless(module, query, key, value, attention_mask, **others):
        arguments = others | {"attention_mask": attention_mask} | dropped
        return interface._attention(module, query, key, value, **arguments)

    folder, model = saved(name)
    engine = engine_of(folder)
    registered = interface.transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(registered, interface.IMPLEMENTATION, careless)
    assert distance(engine, model) > 1e-2


def test_a_long_span_is_cut_into_tiles(saved, monkeypatch):
    monkeypatch.setattr(attention, "_TILE_SCORES", 300)
    folder, model = saved("gemma2")
    assert distance(engine_of(folder), model, len(TOKENS)) < 1e-3


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_batches_with_prefix_hits_guesses_and_preemption_match(saved, name):
    folder, model = saved(name)
    greedy = SamplingParams(temperature=0, logprobs=1)
    submits = [replace(each, sampling=greedy) for each in family_checks.requests(1, 6, 90, new_tokens=24)]
    engine = engine_of(folder, BatchOptions(max_num_batched_tokens=33), kv_cache_bytes=1 << 20)
    engine.runner.executor._cache.blocks.fill_(0xFF)  # NaN, wherever nothing has been written
    first = engine.generate(submits)
    guessed = engine.generate(submits, lambda id, generated: [*first[id][0][generated:][:3], 5])
    stats = engine.scheduler.take_stats()
    assert stats.prefix_hits > 0
    assert 0 < stats.accepted_tokens < stats.draft_tokens

    small = engine_of(folder, kv_cache_bytes=15 * engine.runner.executor.block_layout.size)
    preempted = small.generate(submits)
    assert small.scheduler.take_stats().preemptions > 0
    for submit in submits:
        tokens = first[submit.sequence_id][0]
        logits = oracle_logits(model, submit.token_ids + tokens)[len(submit.token_ids) - 1 : -1]
        expected = torch.from_numpy(logits).log_softmax(-1).max(-1)
        for results in (first, guessed, preempted):
            tokens, scores, _ = results[submit.sequence_id]
            assert tokens == expected.indices.tolist()
            assert [score.logprob for score in scores] == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_a_built_in_model_can_be_forced_and_its_blocks_are_what_their_layout_says(tiny):
    forced, native = (
        engine_of(tiny, backend=backend, dtype="float32") for backend in ("transformers", "cpu")
    )
    assert forced.cache.numerics.startswith("transformers/")
    assert forced.cache.model_key != native.cache.model_key
    expected = native.logits(TOKENS)[64:]

    for source, target in ((native, forced), (forced, native)):
        exporter, importer = source.runner.executor, target.runner.executor
        exporter.run(LoneSequence(source.runner, source.cache, TOKENS).spans(0, 64, 64, has_outputs=False))
        theirs = [np.empty(exporter.block_layout.size, np.uint8) for _ in range(4)]
        ours = [np.empty(importer.block_layout.size, np.uint8) for _ in range(4)]
        exporter.export_blocks([0, 1, 2, 3], theirs)
        for block, converted in zip(theirs, ours, strict=True):
            Converter(exporter.block_layout, importer.block_layout).convert(block.data, converted.data)
        importer.import_blocks([7, 8, 9, 10], ours)
        sequence = LoneSequence(target.runner, target.cache, TOKENS)
        for index in range(4):
            sequence.state.block_tables[0][index] = 7 + index
        importer.run(sequence.spans(64, 70, 64, has_outputs=True))
        assert np.abs(importer.logits(6) - expected).max() < 1e-3


def test_naming_the_back_end_admits_settings_that_the_built_in_family_refuses(tiny, tmp_path):
    folder = str(edited(tiny, tmp_path, hidden_act="gelu"))
    with pytest.raises(SetupError, match="gelu"):
        find_checkpoint(folder)
    assert find_checkpoint(folder, backend="transformers").config.family == "transformers"


def test_block_keys_cover_every_setting(saved, tmp_path):
    folder, _ = saved("gpt2")
    other = edited(folder, tmp_path, activation_function="relu")
    assert engine_of(folder).cache.model_key != engine_of(other).cache.model_key


def test_16_bit_weights_pass_the_trials(saved):
    folder, model = saved("gpt2")
    engine = engine_of(folder, dtype="bfloat16")
    assert engine.cache.dtype == "bfloat16"
    assert distance(engine, model) < 0.5


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"architectures": ["GPT2ForTokenClassification"]}, "does not generate text"),
        ({"model_type": "distilbert"}, "no decoder of text"),
        ({"model_type": "falcon", "alibi": True}, "ALiBi"),
        ({"model_type": "gpt_neox_japanese"}, "bypasses"),
        ({"model_type": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv"] * 2}, "keep a state"),
        ({"is_causal": False}, "not causal"),
        ({"n_layer": 3}, "lack the tensor transformer.h.2"),
        ({"n_inner": 64}, "another shape"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_served_is_refused(saved, tmp_path, fields, reason):
    with pytest.raises(SetupError, match=reason):
        engine_of(edited(saved("gpt2")[0], tmp_path, **fields))


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2}, "off those of its own forward pass"),
        ("doge", {}, "makes an attention mask or bias of its own"),
        ("camembert", {"is_decoder": True}, "does not count positions from 0"),
        ("llama4_text", {"floor_scale": 999, "no_rope_layer_interval": 2}, "length of transformers' own"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_trials_find_what_a_configuration_does_not_show(tmp_path, family, settings, reason):
    small = {"decoder_ffn_dim": 32, "head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 32}
    write_checkpoint(tmp_path, family, tie_word_embeddings=False, **small, **settings)
    with pytest.raises(SetupError, match=reason):
        engine_of(tmp_path)


def test_rope_that_depends_on_the_length_is_served_only_where_it_is_fixed(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    model = write_checkpoint(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=80)
    with pytest.raises(SetupError, match="Add --max-model-len 80"):
        engine_of(tmp_path)
    assert distance(engine_of(tmp_path, max_model_len=80), model) < 1e-3


def test_a_checkpoints_own_code_is_never_run(saved, tmp_path):
    own_code = {
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "attn_implementation": "own",
        "transformers_weights": "own.safetensors",
    }
    folder, model = saved("gpt2")
    known = edited(folder, tmp_path, **own_code)
    (known / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert distance(engine_of(known), model) < 1e-3
    with pytest.raises(SetupError, match="own code is never run"):
        engine_of(edited(known, tmp_path / "again", model_type="own"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exact": True}, "cannot honour --exact"),
        ({"quantization": "q8_0"}, "cannot honour --quantization"),
        ({"kv_cache_dtype": "int8"}, "cannot read a KV cache of int8"),
        ({"backend": "cpu"}, "Leave out --backend"),
        ({"enforce_eager": True, "device": "cpu"}, "--enforce-eager is for a GPU"),
        ({"device": "cuda:99"}, "finds no cuda:99"),
    ],
    ids=str,
)
def test_options_that_it_cannot_honour_are_refused(saved, options, message):
    with pytest.raises(SetupError, match=message):
        engine_of(saved("gpt2")[0], **options)


def test_without_the_extra_the_error_says_how_to_get_it(saved, tiny, monkeypatch):
    folder, _ = saved("gpt2")
    monkeypatch.setitem(sys.modules, "transformers", None)
    for path, backend in ((folder, None), (tiny, "transformers")):
        with pytest.raises(SetupError, match=r"pip install 'greenroom\[transformers\]'"):
            engine_of(path, backend=backend)
    engine_of(tiny)


def test_on_a_gpu_the_cache_takes_the_budget_less_a_steps_memory(saved, monkeypatch):
    memory = DeviceMemory(total=10**9, free=9 * 10**8, context=10**8, tensors=0, code=0)
    monkeypatch.setattr(TransformersBackend, "on_gpu", True)
    monkeypatch.setattr(TransformersBackend, "gpu_memory", lambda self: memory)
    engine = engine_of(saved("gpt2")[0], kv_cache_bytes=None, gpu_memory_utilization=0.5)
    assert 10**8 < engine.cache.num_blocks * engine.runner.executor.block_layout.size < 3 * 10**8
