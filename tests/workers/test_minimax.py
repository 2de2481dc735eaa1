import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from greenroom.spec.errors import SetupError
from greenroom.spec.families import parse_model_config
from support.engine import Engine
from support.family_checks import TOKENS, check_logits, check_promise
from support.tiny_sparse import write_minimax

# As the published checkpoint spells it.
PUBLISHED = {
    "rope_theta": 1000.0,
    "partial_rotary_factor": 0.5,
    "hidden_act": "swigluoai",
    "moe_layer_freq": [0, 1, 1],
    "sparse_attention_config": {
        "sparse_attention_freq": [0, 1, 1],
        "sparse_disable_index_value": [0, 1, 1],
        "sparse_num_index_heads": 2,
        "sparse_index_dim": 24,
        "sparse_block_size": 16,
        "sparse_topk_blocks": 3,
    },
}


@pytest.fixture(scope="module")
def minimax(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minimax")
    return folder, write_minimax(folder)


def test_it_matches_transformers_and_reads_only_what_it_selects(minimax):
    check_logits(*minimax)
    engine = Engine(minimax[0], threads=1)
    engine.logits(TOKENS)
    visible, read = engine.runner.executor.sparse_reads()
    assert 0 < read <= 2 * 2 * 48 * len(TOKENS) < visible / 3


def test_the_promise(minimax):
    check_promise(minimax[0], longest=200)


def test_the_published_names(minimax, tmp_path):
    folder, tensors = minimax[0], {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = "language_model." + name.replace(".indexer.", ".index_")
        if ".layers.0." not in name:
            name = name.replace("mlp.gate.e_", "mlp.e_").replace(".mlp.", ".block_sparse_moe.")
        if name.endswith("experts.gate_up_proj"):
            for index, (gate, up) in enumerate(np.split(each, 2) for each in tensor):
                stem = name.replace("gate_up_proj", str(index))
                tensors |= {f"{stem}.w1.weight": gate, f"{stem}.w3.weight": up}
        elif name.endswith("experts.down_proj"):
            tensors |= {name.replace("down_proj", f"{i}.w2.weight"): each for i, each in enumerate(tensor)}
        elif "gate_up" in name:
            gate, up = np.split(tensor, 2)
            tensors |= {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
        else:
            tensors[name] = tensor
    save_file(tensors, tmp_path / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    text = {k: v for k, v in text.items() if not k.startswith(("index_", "rope_")) and "layer_types" not in k}
    config = {"model_type": "minimax_m3_vl", "text_config": text | PUBLISHED}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    assert np.array_equal(*(Engine(each, threads=1).logits(TOKENS[:90]) for each in (folder, tmp_path)))


@pytest.mark.parametrize(
    "change",
    [
        {"index_n_heads": 1},
        {"index_block_size": 24},
        {"index_head_dim": 8},
        {"index_local_blocks": 4},
        {"layer_types": ["sliding_attention"] * 3},
        {"sparse_init_block": 1},
        {"sparse_disable_index_value": [0, 0, 1]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_cannot_be_served_exactly_is_refused(minimax, change):
    raw = json.loads((minimax[0] / "config.json").read_text())
    with pytest.raises(SetupError, match=next(iter(change))):
        parse_model_config(raw | change, "config.json")
