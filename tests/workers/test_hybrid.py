"""Qwen3.5, Granite 4 and Kimi Linear, whose layers keep states."""

import json
from functools import cache

import pytest
from safetensors.torch import load_file, save_file

from greenroom.cli.plan.figures import read_model
from greenroom.spec.errors import SetupError
from greenroom.spec.families import parse_model_config
from support.checkpoints import write_checkpoint
from support.engine import Engine
from support.family_checks import TOKENS, check_logits, check_promise
from support.tiny_hybrid import GRANITE_DENSE, TINY


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, TINY[name](folder)

    return write


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", TINY)
def test_logits_match_transformers(tiny, name):
    folder, model = tiny(name)
    assert Engine(folder).cache.block_size <= 64
    check_logits(folder, model, TOKENS[:150])


@pytest.mark.parametrize("name", ["qwen3_5", "granite_hybrid", "kimi_linear"])
def test_no_way_of_serving_changes_a_bit(tiny, name):
    check_promise(tiny(name)[0], longest=200)


def test_the_text_model_of_a_checkpoint_that_reads_images_is_served(tiny, tmp_path):
    folder, model = tiny("qwen3_5_moe")
    tensors = load_file(folder / "model.safetensors")
    prefix = "model.language_model."
    renamed = {
        name.replace(prefix, "model.").replace("model.", prefix): each for name, each in tensors.items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    config = {"model_type": "qwen3_5_moe", "text_config": read_config(folder)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").symlink_to(folder / "tokenizer.json")
    check_logits(tmp_path, model, TOKENS[:20])


def test_a_granite_with_attention_alone_may_name_any_sizes_for_mamba(tmp_path):
    settings = GRANITE_DENSE | {"layer_types": ["attention"] * 2, "mamba_n_heads": 8}
    check_logits(tmp_path, write_checkpoint(tmp_path, "granitemoehybrid", **settings), TOKENS[:20])


@pytest.mark.parametrize("name", TINY)
def test_a_plan_counts_every_weight(tiny, name):
    folder, _ = tiny(name)
    stored = sum(tensor.numel() for tensor in load_file(folder / "model.safetensors").values())
    assert read_model(folder / "config.json")[1].total() == stored


def test_kimis_published_names_mean_what_those_of_transformers_do(tiny):
    saved = read_config(tiny("kimi_linear")[0])
    renamed = {
        "max_position_embeddings": "model_max_length",
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "num_experts_per_token",
    }
    published = {
        renamed.get(name, name): value
        for name, value in saved.items()
        if not name.startswith("linear_") and not name.endswith("layer_types")
    }
    linear = {"kda_layers": [1, 3], "num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 4}
    published |= {"linear_attn_config": linear, "first_k_dense_replace": 1}
    assert parse_model_config(published, "config.json") == parse_model_config(saved, "config.json")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qwen3_5", {"attention_bias": True}, "attention_bias"),
        ("qwen3_5", {"linear_key_head_dim": 24}, "multiples of 16"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "must divide"),
        ("qwen3_5", {"linear_conv_kernel_dim": 0}, "taps"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("granite_hybrid", {"layer_types": ["mamba"] * 3}, "no attention layer"),
        ("granite_hybrid", {"mamba_n_groups": 2}, "mamba_n_groups"),
        ("granite_hybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("granite_hybrid", {"shared_intermediate_size": -1}, "shared_size"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
    ],
)
def test_what_cannot_be_served_exactly_is_refused(tiny, name, change, cause):
    with pytest.raises(SetupError, match=cause):
        parse_model_config(read_config(tiny(name)[0]) | change, "config.json")
