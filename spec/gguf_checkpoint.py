"""A GGUF file, described in the terms of the Hugging Face checkpoint that it was made from."""

import re
import struct
from pathlib import Path

import msgspec
from msgspec.structs import replace

from greenroom.spec.checkpoint import Checkpoint, GenerationDefaults
from greenroom.spec.errors import SetupError
from greenroom.spec.families import parse_model_config
from greenroom.spec.families.shared import Json
from greenroom.spec.gguf_header import REDOWNLOAD, part_names, read_header
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.safetensors_index import TensorInfo

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "granitemoe")  # Mistral's files say "llama"
_TYPES_WITH_EXPERTS = {"llama": "mixtral", "qwen3moe": "qwen3_moe", "granitemoe": "granitemoe"}

_OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "block_sparse_moe.router",
    "ffn_gate_exps": "block_sparse_moe.gate_proj",
    "ffn_up_exps": "block_sparse_moe.up_proj",
    "ffn_down_exps": "block_sparse_moe.down_proj",
}
_BIASED = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")

# The GGUF key of each field of config.json, of its RoPE parameters, and of generation_config.json.
_REQUIRED_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_OPTIONAL_KEYS = {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# A file has room for one id of each kind, but models end a turn in more ways, which only names reveal.
_END_TOKENS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"}


def read_gguf_checkpoint(path: Path) -> Checkpoint:
    parts = [path.with_name(name) for name in part_names(path.name)]
    path, headers = parts[0], [read_header(part) for part in parts]
    metadata = headers[0].metadata
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise SetupError(
            f"{path} is one of {count} parts, but its name does not say so.",
            "Keep the parts side by side, with names that end as -00001-of-00002.gguf does.",
        )
    stored = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    try:
        config = _model_config(metadata, stored, path)
        sampling = _renamed(_section(metadata, "general.sampling."), _SAMPLING_KEYS)
        defaults = msgspec.convert(sampling, GenerationDefaults)
        eos_token_ids = tuple(sorted(token for token in _end_ids(metadata) if 0 <= token < config.vocab_size))
    except KeyError as error:
        raise SetupError(f"{path} lacks {error}.", "Convert the model again, or use another file.") from None
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise SetupError(f"{path} has unusable metadata: {error}.", REDOWNLOAD) from None
    _check_expert_types(stored, path)
    stored.pop("rope_freqs.weight", None)  # it is now part of the configuration
    tensors = {_hugging_face_name(name, path): tensor for name, tensor in stored.items()}
    return Checkpoint(str(path), config, tensors, eos_token_ids, defaults, format="gguf")


def _section(metadata: Json, prefix: str) -> Json:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _renamed(section: Json, keys: dict[str, str]) -> Json:
    return {field: section[key] for field, key in keys.items() if key in section}


def _hugging_face_name(name: str, path: Path) -> str:
    """A tensor that no model would read is refused, since answers without it would be quietly wrong."""
    if match := _TENSOR_NAME.fullmatch(name):
        layer, part, kind = match.groups()
        prefix, names = (f"model.layers.{layer}.", _LAYER_NAMES) if layer else ("", _OUTER_NAMES)
        if part in names and (kind == "weight" or part in _BIASED):
            return f"{prefix}{names[part]}.{kind}"
    raise SetupError(
        f"{path} has the tensor {name}, so it is a variant that Greenroom does not support.",
        "Use another model.",
    )


def _check_expert_types(tensors: dict[str, TensorInfo], path: Path) -> None:
    """The experts op prepares its input once, for both the gate and the up matrices."""
    for name, gate in tensors.items():
        up = tensors.get(name.replace("ffn_gate_exps", "ffn_up_exps"), gate)
        if up.dtype != gate.dtype:
            raise SetupError(
                f"{path} has {name} in {gate.dtype} but its ffn_up_exps in {up.dtype}.",
                "Use a file in which the two have one type, as a plain Q4_K_M or Q8_0 file does.",
            )


def _model_config(metadata: Json, tensors: dict[str, TensorInfo], path: Path) -> ModelConfig:
    family = metadata["general.architecture"]
    own = _section(metadata, f"{family}.")
    if family not in _TYPES_WITH_EXPERTS and family in ARCHITECTURES and own.get("expert_count"):
        family += " with experts"
    if family not in ARCHITECTURES:
        raise SetupError(
            f"{path} has the architecture {family!r}, which Greenroom does not support.",
            f"Use a GGUF file of one of these: {', '.join(ARCHITECTURES)}.",
        )
    raw = {field: metadata[f"{family}.{key}"] for field, key in _REQUIRED_KEYS.items()}
    layers = {name.split(".")[1] for name in tensors if name.startswith("blk.")}
    if raw["num_hidden_layers"] != len(layers):
        raise ValueError(f"block_count is {raw['num_hidden_layers']}, but {len(layers)} layers have tensors")
    raw |= _renamed(own, _OPTIONAL_KEYS)
    head_dim = raw.setdefault("head_dim", raw["hidden_size"] // raw["num_attention_heads"])
    raw.setdefault("attention_multiplier", head_dim**-0.5)
    raw |= {
        "model_type": _TYPES_WITH_EXPERTS[family] if own.get("expert_count") else family,
        "norm_topk_prob": True,  # no key says so: the architecture always does it
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "partial_rotary_factor": own.get("rope.dimension_count", head_dim) / head_dim,
        "rope_parameters": _rope(own, tensors.get("rope_freqs.weight"), head_dim),
    }
    # No key declares these: a model has them if it has the tensors.
    return replace(
        parse_model_config(raw, str(path)),
        qkv_bias="blk.0.attn_q.bias" in tensors,
        output_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_up.bias" in tensors,
        qk_norm="blk.0.attn_q_norm.weight" in tensors,
    )


def _rope(own: Json, divisors: TensorInfo | None, head_dim: int) -> Json:
    rope = _renamed(own, _ROPE_KEYS)
    kind = own.get("rope.scaling.type", "linear")  # older files give a factor alone
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    if kind != "none" and (factor or kind != "linear"):
        rope |= {"rope_type": kind, "factor": factor}
    if own.get("rope.scaling.attn_factor", 1) != 1:
        raise SetupError("RoPE with rope.scaling.attn_factor is not supported.", "Use another model.")
    if divisors:
        if (divisors.dtype, divisors.shape) != ("F32", (head_dim // 2,)):
            raise ValueError("rope_freqs.weight must hold one F32 for each pair of channels")
        with Path(divisors.path).open("rb") as file:
            file.seek(divisors.start)
            rope["divisors"] = struct.unpack(f"<{divisors.elements}f", file.read(4 * divisors.elements))
    return rope


def _end_ids(metadata: Json) -> set[int]:
    own = _section(metadata, "tokenizer.ggml.")
    declared = [own[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in own]
    named = [index for index, token in enumerate(own.get("tokens", ())) if token in _END_TOKENS]
    return {*msgspec.convert(declared, list[int]), *named}
