"""Gemma 3 and gpt-oss: their arithmetic, their windows' memory, and their published checkpoints' forms."""

import copy
import functools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.families import parse_model_config
from greenroom.spec.options import BatchOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Submit
from greenroom.workers.loading.sources import open_source
from support.checkpoints import EOS
from support.devices import triton_backend
from support.engine import Engine, oracle_logits
from support.family_checks import TOKENS, check_logits, check_promise
from support.tiny_sliding import TINY, WINDOW

every_family = pytest.mark.parametrize("name", TINY)
SHORT = TOKENS[:40]
GEMMA_4B = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda name: (folder := tmp_path_factory.mktemp(name), TINY[name](folder)))


def edit(folder, tensors=lambda tensors: tensors, config=lambda config: config):
    path = folder / "model.safetensors"
    save_file(tensors({name: each.clone() for name, each in load_file(path).items()}), path)
    (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))


@every_family
def test_logits_match_transformers(written, name):
    check_logits(*written(name))


@every_family
def test_the_promise_holds(written, name):
    check_promise(written(name)[0], longest=150)


@every_family
def test_triton_matches_transformers(written, name):
    folder, model = written(name)
    backend = triton_backend(graphs=False)
    engine = Engine(folder, BatchOptions(max_num_seqs=1, max_num_batched_tokens=39), backend)
    assert np.abs(engine.logits(SHORT, 39) - oracle_logits(model, SHORT)).max() < 1e-3
    backend.device.check_guards()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma3_text", {"sliding_window": WINDOW + 1}),
        ("gemma3_text", {"rope_parameters": None}),
        ("gpt_oss", {"sliding_window": WINDOW + 1}),
        ("gpt_oss", {"swiglu_limit": 7.0}),
        ("gpt_oss", {"num_experts_per_tok": 3}),
    ],
    ids=str,
)
def test_the_tiny_settings_bite(written, name, change, tmp_path):
    folder = written(name)[0]
    edit(shutil.copytree(folder, tmp_path / "changed"), config=lambda config: config | change)
    assert np.abs(Engine(folder).logits(SHORT) - Engine(tmp_path / "changed").logits(SHORT)).max() > 0.01


@pytest.mark.parametrize(("name", "sliding_groups"), [("gemma3_text", 2), ("gpt_oss", 1)])
def test_a_long_sequence_holds_only_the_windows_of_its_sliding_layers(written, name, sliding_groups):
    engine = Engine(written(name)[0])
    engine.submit(Submit(0, (TOKENS * 4)[:1000], SamplingParams(), max_tokens=9))
    while not any(output.token_ids for output in engine.step()):
        pass
    engine.step()
    # A block holds 16 tokens of one layer. A window of 21 reaches into two blocks before the newest.
    assert engine.runner.executor.block_layout.size == 16 * 2 * 2 * 32 * 4
    assert engine.scheduler.pool.num_used == 63 + sliding_groups * 3


def test_gemmas_omitted_fields_are_those_of_transformers():
    spelt_out = AutoConfig.for_model(**copy.deepcopy(GEMMA_4B)).to_dict()
    config = parse_model_config(GEMMA_4B, "brief")
    assert config == parse_model_config(spelt_out, "spelt out")
    assert config.windows[:7] == (1024,) * 5 + (None, 1024)
    assert (config.rope.factor, config.details["sliding_rope"]["factor"]) == (8, None)


@pytest.mark.parametrize(
    "change",
    [
        {"final_logit_softcapping": 30.0},
        {"attn_logit_softcapping": 50.0},
        {"use_bidirectional_attention": True},
        {"hidden_activation": "relu"},
        {"layer_types": ["chunked_attention"] * 26},
    ],
    ids=str,
)
def test_a_gemma_that_cannot_be_served_exactly_is_refused(change):
    with pytest.raises(SetupError, match=f"{next(iter(change))}|relu"):
        parse_model_config({"model_type": "gemma3_text"} | change, "config.json")


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_gemma_that_reads_images_loads_its_text_model_alone(prefix, tmp_path):
    model = TINY["gemma3_text"](tmp_path)
    towers = {"vision_tower.patches.weight": torch.ones(9, 9), "multi_modal_projector.weight": torch.ones(9)}
    edit(
        tmp_path,
        lambda tensors: {prefix + name.removeprefix("model."): t for name, t in tensors.items()} | towers,
        lambda config: {"model_type": "gemma3", "eos_token_id": [7, 8], "text_config": config},
    )
    (tmp_path / "generation_config.json").unlink()
    engine = Engine(tmp_path)
    assert np.abs(engine.logits(SHORT) - oracle_logits(model, SHORT)).max() < 1e-3
    assert open_source(engine.checkpoint).census().total() == model.num_parameters()
    assert engine.checkpoint.eos_token_ids == (EOS, 7, 8)


@pytest.fixture
def four_bits(tmp_path):
    """A gpt-oss as it is published, and transformers' model with the weights that it decodes from that."""
    model = TINY["gpt_oss"](tmp_path)

    def quantized(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(100, 125, groups, dtype=torch.uint8)
            model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return tensors

    edit(tmp_path, quantized, lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}})
    return tmp_path, model


def test_mxfp4_experts_stay_in_four_bits_and_keep_their_values(four_bits):
    folder, model = four_bits
    source, stack = open_source(read_checkpoint(folder)), model.model.layers[1].mlp.experts.gate_up_proj
    up = source.read("model.layers.1.mlp.experts.3.up_proj.weight")
    assert up.format == "mxfp4" and np.array_equal(up.to_float32(), stack.detach()[3, :, 1::2].T)
    assert source.census()["mxfp4"] == 3 * stack.numel() and source.census().total() == model.num_parameters()

    expected = oracle_logits(model, SHORT)
    reference = Engine(folder, backend="reference", kv_cache_dtype="float32")
    assert np.abs(reference.logits(SHORT) - expected).max() < 1e-3
    # The native kernels round activations to 8 bits, which may send a token to another expert.
    assert np.median(np.abs(Engine(folder).logits(SHORT) - expected)) < 0.02 * expected.std()


@pytest.mark.parametrize(
    "damage",
    [lambda scales: scales[:, :, :1].clone(), lambda scales: scales.fill_(255)],
    ids=["shape", "nan"],
)
def test_damaged_mxfp4_is_refused(four_bits, damage):
    name = "model.layers.0.mlp.experts.down_proj_scales"
    edit(four_bits[0], lambda tensors: tensors | {name: damage(tensors[name])})
    with pytest.raises(SetupError, match="not MXFP4"):
        Engine(four_bits[0])
