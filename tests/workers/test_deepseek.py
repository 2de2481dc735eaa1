"""The families with latent attention, against transformers and against themselves."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.spec.errors import SetupError
from greenroom.spec.families import parse_model_config
from support.engine import Engine, oracle_logits
from support.family_checks import TOKENS, check_logits, check_promise
from support.tiny_deepseek import TINY

SHORT = TOKENS[:70]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, TINY[name](folder)

    return write


def edited(folder, copy, **changes):
    shutil.copytree(folder, copy)
    (copy / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return copy


@pytest.mark.parametrize("name", TINY)
def test_logits_match_transformers(written, name):
    check_logits(*written(name))


@pytest.mark.parametrize("name", TINY)
def test_no_way_of_serving_changes_a_bit(written, name):
    check_promise(written(name)[0])


@pytest.mark.parametrize(
    "changes",
    [
        {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2, "norm_topk_prob": False},
        {"attention_bias": True, "kv_lora_rank": 20, "qk_nope_head_dim": 10, "rope_parameters": None},
    ],
)
def test_variants_of_v3_match_transformers(tmp_path, changes):
    check_logits(tmp_path, TINY["deepseek_v3"](tmp_path, **changes), SHORT)


def test_selecting_everything_equals_dense_attention_and_selecting_less_does_not(written, tmp_path):
    folder, model = written("deepseek_v32")
    dense = Engine(edited(folder, tmp_path / "dense", model_type="deepseek_v3")).logits(SHORT)
    everything = Engine(edited(folder, tmp_path / "all", index_topk=len(SHORT))).logits(SHORT)
    assert np.array_equal(everything, dense)
    sparse, top_k = Engine(folder).logits(SHORT), model.config.index_topk
    assert np.array_equal(sparse[:top_k], dense[:top_k])
    assert np.abs(sparse - dense).max() > 0.1


@pytest.mark.parametrize("change", [{"sliding_window": 4096}, {"index_topk": 4096}, {"swiglu_limit": 100.0}])
def test_the_limits_of_the_tiny_v4_bite(written, tmp_path, change):
    folder, _ = written("deepseek_v4")
    unlimited = Engine(edited(folder, tmp_path / "model", **change)).logits(SHORT)
    assert np.abs(Engine(folder).logits(SHORT) - unlimited).max() > 0.02


def test_the_published_spelling_of_v4s_configuration_means_the_same(written):
    saved = json.loads((written("deepseek_v4")[0] / "config.json").read_text())
    newer = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor")
    published = {name: value for name, value in saved.items() if name not in newer} | {
        "compress_ratios": [0, 4, 128, 0],
        "num_hash_layers": 1,
        "rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 512},
    }
    assert parse_model_config(published, "published") == parse_model_config(saved, "saved")


def in_fp8(weight):
    """The codes, a power of two for each block of 128 by 128, and what they stand for."""
    rows, columns = weight.shape
    scales = 2.0 ** torch.randint(-10, -6, (-(-rows // 128), -(-columns // 128)))
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def in_fp4(weight):
    scales = 2.0 ** torch.randint(-5, -3, (len(weight), weight.shape[1] // 32))
    spread = scales.repeat_interleave(32, 1)
    sizes = (weight.abs() / spread)[..., None].sub(E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (weight < 0)).to(torch.uint8)
    return (
        (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8),
        scales,
        weight.sign() * E2M1[sizes] * spread,
    )


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_weights_load_in_their_published_names_and_formats(tmp_path, name):
    """Nothing is selected, and every expert is, so that rounding cannot flip a choice."""
    sizes = {"v_head_dim": 32, "n_group": 1, "topk_group": 1} if name == "deepseek_v32" else {}
    model = TINY[name](tmp_path / "plain", index_topk=64, n_routed_experts=3, **sizes)
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    folder = edited(tmp_path / "plain", tmp_path / "fp8", quantization_config=quantization)
    plain, stored = load_file(folder / "model.safetensors"), {}
    for key, tensor in plain.items():
        layer = key.removesuffix(".weight")
        if tensor.ndim < 2 or layer == key or re.search(r"embed|head|gate$|weights_proj", layer):
            stored[key] = tensor.clone()
        elif name == "deepseek_v32":
            stored[key], stored[f"{layer}.weight_scale_inv"], plain[key] = in_fp8(tensor)
        else:
            stored[key], scales, plain[key] = (in_fp4 if ".experts." in key else in_fp8)(tensor)
            stored[f"{layer}.scale"] = scales.to(torch.float8_e8m0fnu)
    if name == "deepseek_v4":
        short = {
            "model.": "",
            "embed_tokens": "embed",
            "hc_head.hc": "hc_head",
            ".attn.norm": ".attn.kv_norm",
        }
        for old, new in short.items():
            stored = {key.replace(old, new): tensor for key, tensor in stored.items()}
    save_file(stored, folder / "model.safetensors")
    save_file(plain, tmp_path / "plain" / "model.safetensors")
    expected = oracle_logits(
        type(model).from_pretrained(tmp_path / "plain", attn_implementation="eager"), SHORT[:30]
    )
    # The CPU rounds the inputs of 4-bit products.
    for backend, tolerance in (("reference", 1e-3), ("cpu", 0.3 if name == "deepseek_v4" else 1e-3)):
        logits = Engine(folder, backend=backend, kv_cache_dtype="float32").logits(SHORT[:30])
        assert np.abs(logits - expected).max() < tolerance


@pytest.mark.parametrize(
    ("experts", "cause"), [([0, 1, 7], "does not exist"), ([2, 1, 2], "one expert twice")]
)
def test_a_bad_table_of_experts_is_refused(written, tmp_path, experts, cause):
    path = edited(written("deepseek_v4")[0], tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.layers.0.ffn.gate.tid2eid"][9] = torch.tensor(experts)
    save_file(tensors, path)
    with pytest.raises(SetupError, match=cause):
        Engine(path.parent)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"n_group": 5}, "equal groups"),
        ("deepseek_v32", {"index_head_dim": 4}, "qk_rope_head_dim"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "first layer"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0, 8, 128]}, "compress_ratios"),
        ("deepseek_v4", {"o_groups": 5}, "o_groups"),
        ("deepseek_v4", {"n_shared_experts": 2}, "shared expert"),
    ],
)
def test_a_configuration_that_cannot_be_served_is_refused(written, name, change, cause):
    with pytest.raises(SetupError, match=cause):
        parse_model_config(json.loads((written(name)[0] / "config.json").read_text()) | change, name)
