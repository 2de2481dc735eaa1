"""Reads a drafting head: in the `speculators` format, in transformers' for DFlash, or a model's own."""

import re
from pathlib import Path
from typing import cast, get_args

import msgspec
from msgspec.structs import replace

from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.families import parse_model_config
from greenroom.spec.families.shared import Json, layer_windows
from greenroom.spec.head_checks import check_fit, check_target, check_tensors, read_token_ids
from greenroom.spec.head_config import EMBEDDING, LM_HEAD, HeadCheckpoint, Kind, Switches
from greenroom.spec.model_config import ModelConfig, Size
from greenroom.spec.safetensors_index import TensorInfo, index_safetensors
from greenroom.spec.text_files import read_json_object

OWN_LAYERS = "mtp"  # in place of a drafter's name
_KIND = "speculators_model_type"
_TRANSFORMERS_DFLASH = "muse_glimmer_assistant"
# Heads in their authors' own formats pass for a Llama or a Qwen, but for these fields.
_UNCONVERTED = ("draft_vocab_size", "dflash_config")
_DEEPSEEKS = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa")
_QWENS = ("qwen3", "qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_DEFAULTS: dict[str, Json] = {
    "dspark": {
        "sample_from_anchor": True,
        "markov_rank": 256,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
}
# Heads are loaded by the names of `speculators`, and MTP layers by DeepSeek's. The first that fits holds.
_NAMES = {
    r"embed_tokens\.": "model.embed_tokens.",
    r"encoder\.fc\.": "fc.",
    r"encoder\.output_norm_enc\.": "hidden_norm.",
    r"(mtp\.pre_fc_norm_embedding|mtp_layers\.0\.token_layernorm)\.": "layers.0.enorm.",
    r"(mtp\.pre_fc_norm_hidden|mtp_layers\.0\.hidden_layernorm)\.": "layers.0.hnorm.",
    r"(mtp\.fc|mtp_layers\.0\.input_proj)\.": "layers.0.eh_proj.",
    r"(mtp\.norm|mtp_layers\.0\.final_layernorm)\.": "layers.0.shared_head.norm.",
    r"mtp[._]layers\.": "layers.",
}


def is_head(raw: Json) -> bool:
    return _has_known_format(raw) or any(field in raw for field in _UNCONVERTED)


def _has_known_format(raw: Json) -> bool:
    return _KIND in raw or raw.get("model_type") == _TRANSFORMERS_DFLASH


def read_head_config(folder: Path, target: Checkpoint) -> HeadCheckpoint:
    """It has no tensors yet, so a head that cannot run is refused before they are fetched."""
    path = folder / "config.json"
    raw = read_json_object(path)
    if not _has_known_format(raw):
        raise SetupError(
            f"{folder} is a drafting head, but not in the speculators format.",
            "Convert it with `speculators convert`, from the package of that name.",
        )
    if raw.get(_KIND, "dflash") not in get_args(Kind):
        raise SetupError(
            f"{folder} is a drafting head of the kind {raw[_KIND]!r}, which is not supported.",
            f"Use one of: {', '.join(get_args(Kind))}.",
        )
    if raw.get("quantization_config"):
        raise SetupError(
            f"The drafting head {folder} is stored quantised, which is not supported.",
            "Use its original weights, with --draft-quantization if you like.",
        )
    check_target(target)
    try:
        head = _parse(raw if _KIND in raw else _as_speculators(raw, target.config), folder, target.config)
    except KeyError as error:
        raise SetupError(f"{path} lacks the field {error}.", "Add it, or download it again.") from None
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise SetupError(f"{path} is not a usable configuration of a drafting head: {error}.") from None
    check_fit(head, target)
    return head


def read_head(folder: Path, target: Checkpoint) -> HeadCheckpoint:
    head, stored = read_head_config(folder, target), index_safetensors(folder)
    vocab_size = target.config.vocab_size
    size = read_json_object(folder / "config.json").get("draft_vocab_size", vocab_size)
    token_ids = () if size == vocab_size else read_token_ids(folder, stored, size, vocab_size)
    tensors = _renamed(stored, head.first_layer)
    if head.kind not in ("eagle3", "peagle"):  # the others are trained with the model's own
        for name in (EMBEDDING,) if token_ids else (EMBEDDING, LM_HEAD):
            tensors.pop(name, None)
    head = replace(head, weights=replace(head.weights, tensors=tensors), token_ids=token_ids)
    check_tensors(head)
    return head


def read_own_layers(target: Checkpoint) -> HeadCheckpoint:
    """The first MTP layer makes every guess, also where a checkpoint has more."""
    check_target(target)
    count = target.config.num_hidden_layers
    layer = f"model.layers.{count}."
    tensors = {
        name: info
        for name, info in _renamed(target.tensors, count).items()
        if name.startswith(layer)
        and not name.startswith((f"{layer}embed_tokens.", f"{layer}shared_head.head."))
    }
    if target.config.family not in (*_DEEPSEEKS, *_QWENS) or f"{layer}eh_proj.weight" not in tensors:
        raise SetupError(
            f"{target.path} has no MTP layer that Greenroom can run.",
            "Those of DeepSeek V3 and V3.2, GLM's DSA models, Qwen3.5 and Qwen3-Next work, from safetensors "
            "that still hold them. Otherwise name a head or a draft model.",
        )
    tensors = {name: info for name, info in tensors.items() if ".indexer." not in name}  # it attends to all
    config = _after(count, target.config, [None])
    weights = Checkpoint(target.path, config, tensors, format=target.format, quantization=target.quantization)
    switches = Switches(reads_normed_state=True)
    return HeadCheckpoint(kind="mtp", weights=weights, first_layer=count, taps=(count,), switches=switches)


def _parse(raw: Json, folder: Path, target: ModelConfig) -> HeadCheckpoint:
    kind, count = cast(Kind, raw[_KIND]), target.num_hidden_layers
    given = {name: value for name, value in raw.items() if value is not None}
    switches = msgspec.convert(_DEFAULTS.get(kind, {}) | given, Switches)
    config = _layer_config(kind, {"model_type": "qwen3"} | raw["transformer_layer_config"], folder)
    if given.get("target_hidden_size", config.hidden_size) != config.hidden_size:
        raise ValueError("a target_hidden_size other than the head's own hidden size is not supported")
    windows, most = list(config.windows), None
    if kind == "mtp":
        taps, windows = [config.num_hidden_layers], [None]
    elif kind in ("eagle3", "peagle"):
        taps = given.get("eagle_aux_hidden_state_layer_ids") or [2, count // 2, count - 3]
    else:
        taps, most = (
            given["aux_hidden_state_layer_ids"],
            switches.block_size - (not switches.sample_from_anchor),
        )
    if kind == "peagle":
        most = raw["speculators_config"]["proposal_methods"][0]["speculative_tokens"]
    if most is not None and "mask_token_id" not in given:
        raise KeyError("mask_token_id")
    if not taps or most == 0 or switches.markov_rank < 0:
        raise ValueError("it must read a layer, guess a token, and have no negative markov_rank")
    if switches.enable_confidence_head and switches.confidence_head_with_markov and not switches.markov_rank:
        raise ValueError("confidence_head_with_markov needs a markov_rank")
    return HeadCheckpoint(
        kind=kind,
        weights=Checkpoint(str(folder), _after(count, config, windows), {}),
        first_layer=count,
        taps=msgspec.convert(taps, tuple[int, ...]),
        switches=switches,
        most_guesses=msgspec.convert(most, Size | None),
    )


def _layer_config(kind: Kind, raw: Json, folder: Path) -> ModelConfig:
    is_block = kind in ("dflash", "dspark")
    families = _QWENS if kind == "mtp" else ("llama", "qwen3")
    if raw["model_type"] not in families:
        raise ValueError(
            f"its layers are of the type {raw['model_type']!r}, not one of: {', '.join(families)}"
        )
    if "sliding_attention" in (ropes := raw.get("rope_parameters") or {}):
        raw = raw | {"rope_parameters": ropes["sliding_attention"]}  # which serves all its layers
    config = parse_model_config(raw, str(folder / "config.json"))
    if kind == "mtp":
        return config
    windows = layer_windows(raw, raw.get("sliding_window"), first_sliding=config.num_hidden_layers)
    if len(windows) != config.num_hidden_layers:
        raise ValueError("layer_types must have one entry for each layer")
    config = replace(config, windows=msgspec.convert(windows, tuple[Size | None, ...]))
    # DFlash has Qwen3's layers whatever their type, and counts a window without the newest token.
    wider = tuple(window and window + 1 for window in config.windows)
    return replace(config, qk_norm=True, mlp_bias=False, windows=wider) if is_block else config


def _as_speculators(raw: Json, target: ModelConfig) -> Json:
    return {
        _KIND: "dflash",
        "transformer_layer_config": raw | {"model_type": "qwen3", "vocab_size": target.vocab_size},
        "aux_hidden_state_layer_ids": [index + 1 for index in raw["target_layer_ids"]],
        "block_size": raw["block_size"],
        "mask_token_id": raw["mask_token_id"],
        "sliding_window_non_causal": True,
        "anchors_windows": False,
    }


def _after(count: int, config: ModelConfig, windows: list[int | None]) -> ModelConfig:
    """For layers with these windows that follow `count` of the model's."""
    all_windows = (*[None] * count, *windows)
    return replace(
        config, num_hidden_layers=len(all_windows), windows=all_windows, stores=(), tie_word_embeddings=False
    )


def _renamed(tensors: dict[str, TensorInfo], first_layer: int) -> dict[str, TensorInfo]:
    def rename(name: str) -> str:
        for old, new in _NAMES.items():
            if found := re.match(old, name):
                name = new + name[found.end() :]
                break
        return re.sub(r"^layers\.(\d+)", lambda found: f"model.layers.{first_layer + int(found[1])}", name)

    return {rename(name): info for name, info in tensors.items()}
