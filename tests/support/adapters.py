"""Random LoRA adapters in PEFT's format, written without torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from greenroom.spec.checkpoint import read_checkpoint

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def adapter_tensors(model_folder, seed=0, rank=4, targets=PROJECTIONS, spread=0.1):
    rng, tensors = np.random.default_rng(seed), {}
    for name, info in sorted(read_checkpoint(Path(model_folder)).tensors.items()):
        module = name.removesuffix(".weight")
        if module.endswith(targets) and ".experts." not in module:
            for part, shape in (("A", (rank, info.shape[1])), ("B", (info.shape[0], rank))):
                values = rng.normal(0, spread, shape).astype(np.float32)
                tensors[f"base_model.model.{module}.lora_{part}.weight"] = values
    return tensors


def save_adapter(folder, tensors, **config):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    return folder


def write_adapter(folder, model_folder, seed=0, rank=4, targets=PROJECTIONS, spread=0.1, **config):
    settings = {"task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    return save_adapter(
        folder, adapter_tensors(model_folder, seed, rank, targets, spread), **settings | config
    )
