"""The families with latent attention, against transformers and against themselves."""

import json
import shutil
from functools import cache

import numpy as np
import pytest

from support.engine import Engine
from support.family_checks import TOKENS, check_logits, check_promise
from support.tiny_deepseek import TINY

SHORT = TOKENS[:70]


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
