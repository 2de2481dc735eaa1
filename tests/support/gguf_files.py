"""Tiny GGUF files, written by the `gguf` package so that their layout and names are the real ones."""

import json
from pathlib import Path

import gguf
import numpy as np

from support.checkpoints import CHAT_TEMPLATE, EOS

Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def write_file(path, architecture="llama", metadata=None, tensors=None, **writer_options):
    """Each tensor is an array, or its bytes and their type. Metadata that is None is left out."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in (metadata or {}).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokenizer_metadata(folder: Path, pre="gpt-2"):
    """The GGUF form of a byte-level tokenizer.json."""
    source = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token for token in source["added_tokens"]}
    texts = {index: text for text, index in source["model"]["vocab"].items()}
    texts |= {index: token["content"] for index, token in added.items()}
    kinds = {index: "CONTROL" if token["special"] else "USER_DEFINED" for index, token in added.items()}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in source["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [texts[index] for index in range(len(texts))],
        "tokenizer.ggml.token_type": [int(gguf.TokenType[kinds.get(i, "NORMAL")]) for i in range(len(texts))],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def _model_metadata(config, architecture, head_dim):
    keys, rope = gguf.Keys, config["rope_parameters"]
    scaled = rope["rope_type"] in ("linear", "yarn")
    metadata = {
        keys.LLM.BLOCK_COUNT: config["num_hidden_layers"],
        keys.LLM.CONTEXT_LENGTH: config["max_position_embeddings"],
        keys.LLM.EMBEDDING_LENGTH: config["hidden_size"],
        keys.LLM.FEED_FORWARD_LENGTH: config["intermediate_size"],
        keys.LLM.EXPERT_COUNT: config.get("num_local_experts") or config.get("num_experts"),
        keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.get("moe_intermediate_size"),
        keys.LLM.EXPERT_USED_COUNT: config.get("num_experts_per_tok"),
        keys.LLM.EMBEDDING_SCALE: config.get("embedding_multiplier"),
        keys.LLM.RESIDUAL_SCALE: config.get("residual_multiplier"),
        keys.LLM.LOGIT_SCALE: config.get("logits_scaling"),
        keys.Attention.SCALE: config.get("attention_multiplier"),
        keys.Attention.HEAD_COUNT: config["num_attention_heads"],
        keys.Attention.HEAD_COUNT_KV: config["num_key_value_heads"],
        keys.Attention.KEY_LENGTH: config.get("head_dim"),
        keys.Attention.LAYERNORM_RMS_EPS: config["rms_norm_eps"],
        keys.Rope.DIMENSION_COUNT: head_dim,
        keys.Rope.FREQ_BASE: rope["rope_theta"],
        keys.Rope.SCALING_TYPE: rope["rope_type"] if scaled else None,
        keys.Rope.SCALING_FACTOR: rope["factor"] if scaled else None,
        keys.Rope.SCALING_ORIG_CTX_LEN: rope.get("original_max_position_embeddings") if scaled else None,
    }
    return {key.format(arch=architecture): value for key, value in metadata.items()}


def _model_tensors(folder, config, architecture, head_dim):
    from safetensors.torch import load_file

    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], config["num_hidden_layers"])
    stored = {
        name: tensor.float().numpy() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    for source, values in stored.items():
        if ".experts." in source:
            if ".experts.0." in source:
                each = (source.replace(".experts.0.", f".experts.{expert}.") for expert in range(len(stored)))
                stack = np.stack([stored[name] for name in each if name in stored])
                name = source.replace(".experts.0.", ".experts.")
                if ".block_sparse_moe." in name:
                    name = name.replace("model.", "").replace("block_sparse_moe", "feed_forward")
                yield names.get_name(name, try_suffixes=(".weight",)), stack
            continue
        if source.endswith("input_linear.weight"):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                yield f"blk.{source.split('.')[2]}.ffn_{part}_exps.weight", half
            continue
        if architecture in ("llama", "granitemoe") and ("q_proj" in source or "k_proj" in source):
            within_head = [pair + half * head_dim // 2 for pair in range(head_dim // 2) for half in (0, 1)]
            values = values[[head + row for head in range(0, len(values), head_dim) for row in within_head]]
        yield names.get_name(source, try_suffixes=(".weight", ".bias")), values


def convert(folder: Path, path: Path, kind=Type.F32, metadata=None, tensors=None, **writer_options):
    """Converts a checkpoint from `write_checkpoint`. `metadata` and `tensors` add to it or replace."""
    config = json.loads((folder / "config.json").read_text())
    architecture = {"mistral": "llama", "mixtral": "llama"}.get(
        kind_of := config["model_type"], kind_of
    ).replace("_", "")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    converted = {
        name: values if values.ndim == 1 or "gate_inp" in name else (gguf.quantize(values, kind), kind)
        for name, values in _model_tensors(folder, config, architecture, head_dim)
    }
    metadata = _model_metadata(config, architecture, head_dim) | tokenizer_metadata(folder) | (metadata or {})
    kept = {name: tensor for name, tensor in (converted | (tensors or {})).items() if tensor is not None}
    return write_file(path, architecture, metadata, kept, **writer_options)


def random_blocks(kind, shape, seed=0, unit=1e-3):
    """Bytes with every code and step at random, which also covers types that `gguf` cannot quantise to."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (np.prod(shape) // block_weights, block_bytes), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = random.integers(-6, 6, len(blocks)) + 127 + int(np.log2(unit))
    else:
        affine = kind in (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K)
        floats = slice(-2, None) if kind == Type.Q6_K else slice(4 if affine else 2)
        halves = random.uniform(-unit, unit, (len(blocks), 1 + affine)).astype(np.float16)
        blocks[:, floats] = halves.view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)
