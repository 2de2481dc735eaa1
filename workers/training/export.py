"""Writes a head in the format of the `speculators` library."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.text_files import read_json_object
from greenroom.workers.training.head import Head
from greenroom.workers.training.lessons import POSITIONS
from greenroom.workers.training.shape import EPSILON, ROPE_THETA, HeadShape
from greenroom.workers.training.work_folder import write_json, write_whole

_TYPE_NAMES = {torch.bfloat16: "BF16", torch.int64: "I64", torch.bool: "BOOL"}


def export(head: Head, folder: Path, checkpoint: Checkpoint, model_name: str) -> None:
    tensors = {name: weight.to(torch.bfloat16) for name, weight in _weights(head).items()}
    # Given no embedding, speculators 0.9 may run on uninitialised memory. Our server shares the model's.
    tensors["embed_tokens.weight"] = head.embedding.to(torch.bfloat16)
    if head.shape.vocabulary < checkpoint.config.vocab_size:
        ids = head.token_ids.cpu()
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.isin(torch.arange(checkpoint.config.vocab_size), ids)
    write_whole(folder / "model.safetensors", _safetensors(tensors))
    write_json(folder / "config.json", _config(head.shape, checkpoint, model_name))


@torch.no_grad()
def _weights(head: Head) -> dict[str, Tensor]:
    hidden, layer = head.shape.hidden, "layers.0"
    # The channels' scales stay in the norms, so that a server rounds activations that have no outliers.
    scales = head.state_scales.to(torch.bfloat16)
    weights = {f"fc_norm.{index}": each for index, each in enumerate(torch.split(scales, hidden))}
    weights["fc"] = head.fc @ head.state_basis * (head.state_scales / scales)
    for name, matrix in (("q", head.q), ("k", head.k), ("v", head.v)):
        of_token, of_state = torch.split(matrix, hidden, 1)
        weights[f"{layer}.self_attn.{name}_proj"] = torch.cat([of_token @ head.embedding_basis, of_state], 1)
    weights[f"{layer}.self_attn.o_proj"] = head.o
    for name, matrix in (("gate", head.gate), ("up", head.up), ("down", head.down)):
        weights[f"{layer}.mlp.{name}_proj"] = matrix
    for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        weights[f"{layer}.{name}"] = torch.ones(hidden)
    weights |= {"norm": torch.ones(hidden), "lm_head": head.lm_head @ head.out}
    return {f"{name}.weight": weight for name, weight in weights.items()}


def _config(shape: HeadShape, checkpoint: Checkpoint, model_name: str) -> dict[str, Any]:
    path = Path(checkpoint.path)
    described = read_json_object(path / "config.json") if path.is_dir() else {}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "dtype": "bfloat16",
        "draft_vocab_size": shape.vocabulary,
        "eagle_aux_hidden_state_layer_ids": shape.taps,
        "fc_norm": True,
        "norm_before_residual": True,
        "norm_output": True,
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": POSITIONS}],
            "verifier": {"name_or_path": model_name, "architectures": described.get("architectures") or []},
        },
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": checkpoint.config.vocab_size,
            "hidden_size": shape.hidden,
            "intermediate_size": shape.inner,
            "num_hidden_layers": 1,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.heads,
            "head_dim": shape.head_dim,
            "hidden_act": "silu",
            "max_position_embeddings": checkpoint.config.max_position_embeddings,
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
            "tie_word_embeddings": False,
        },
    }


def _safetensors(tensors: dict[str, Tensor]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    body = bytearray()
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # which aligns them
        start = len(body)
        body += tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()
        header[name] = {
            "dtype": _TYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, len(body)],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + body
