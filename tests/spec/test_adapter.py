"""Reading PEFT's folders."""

import random

import numpy as np
import pytest

from greenroom.spec.adapter import CONFIG_FILE, WEIGHTS_FILE, read_adapter
from greenroom.spec.errors import SetupError
from support.adapters import save_adapter

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
TENSORS = {A: np.ones((8, 6), np.float32), B: np.ones((5, 8), np.float32)}


def test_the_id_covers_what_decides_answers_and_nothing_else(tmp_path):
    def id_of(name, tensors=TENSORS, **config):
        return read_adapter(save_adapter(tmp_path / name, tensors, **config)).content_id()

    plain = id_of("plain")
    assert plain == id_of("copy", lora_dropout=0.1, base_model_name_or_path="x", lora_alpha=8, later=None)
    others = {
        id_of("alpha", lora_alpha=9),
        id_of("rslora", use_rslora=True),
        id_of("values", TENSORS | {B: 2 * TENSORS[B]}),
        id_of("module", {name.replace("q_proj", "k_proj"): each for name, each in TENSORS.items()}),
    }
    assert len(others | {plain}) == 5


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "lora_only"},
        {"lora_bias": True},
        {"fan_in_fan_out": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"target_parameters": ["experts.down_proj"]},
        {"alora_invocation_tokens": [1, 2]},
        {"layer_replication": [[0, 1]]},
        {"use_a_later_variant": True},
        {"use_rslora": "yes"},
        {"rank_pattern": {"(": 8}},
        {"alpha_pattern": {"q_proj": None}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_is_refused_by_name(setting, tmp_path):
    with pytest.raises(SetupError, match=next(iter(setting))):
        read_adapter(save_adapter(tmp_path / "a", TENSORS, **setting))


FAULTS = {
    "no tensors": ({}, {}),
    "lacks lora_B": ({A: TENSORS[A]}, {}),
    "lora_magnitude_vector": (TENSORS | {f"{Q}.lora_magnitude_vector": np.ones(5)}, {}),
    "twice": (TENSORS | {A.removeprefix("base_model.model."): TENSORS[A]}, {}),
    "the type I8": (TENSORS | {A: np.ones((8, 6), np.int8)}, {}),
    r"the shape \(0,\)": (TENSORS | {A: np.ones(0, np.float32)}, {}),  # as a sharded trainer leaves them
    "the rank 4": (TENSORS, {"r": 4}),
    "the alpha nan": (TENSORS, {"lora_alpha": float("nan")}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_in_the_tensors_is_named(cause, tmp_path):
    tensors, config = FAULTS[cause]
    with pytest.raises(SetupError, match=cause):
        read_adapter(save_adapter(tmp_path, tensors, **config))


def test_missing_files_are_named(tmp_path):
    with pytest.raises(SetupError, match="There is no folder"):
        read_adapter(tmp_path / "nowhere")
    with pytest.raises(SetupError, match=f"has no {CONFIG_FILE}"):
        read_adapter(tmp_path)
    (save_adapter(tmp_path, TENSORS) / WEIGHTS_FILE).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(SetupError, match="pickled"):
        read_adapter(tmp_path)


def test_damage_is_never_a_traceback(tmp_path):
    rng, refused = random.Random(0), 0
    save_adapter(tmp_path, TENSORS, r=8, lora_alpha=16, rank_pattern={"q_proj": 8}, bias="none")
    whole = {name: (tmp_path / name).read_bytes() for name in (CONFIG_FILE, WEIGHTS_FILE)}
    for _ in range(400):
        data = bytearray(whole[name := rng.choice(list(whole))])
        data[rng.randrange(min(len(data), 300))] = rng.choice(b'0129-[]{}",\\\xff')
        (tmp_path / name).write_bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
        try:
            read_adapter(tmp_path).content_id()
        except SetupError:
            refused += 1
        (tmp_path / name).write_bytes(whole[name])
    assert refused > 200
