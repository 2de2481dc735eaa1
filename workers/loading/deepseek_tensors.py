"""DeepSeek V4's tensors, shown under the names that transformers gives them.

The published checkpoints use shorter names. Their quantised layers have a `.scale` of bare exponents, and
their experts are in MXFP4, two codes to each signed byte.
"""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from greenroom.kernels.weights import GROUP, Dense, Weight
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.safetensors_index import TensorInfo
from greenroom.workers.loading.safetensors import map_array
from greenroom.workers.loading.weights import TensorSource

# Runs of whole words between dots, replaced in this order.
_RENAMED = {
    "embed": "embed_tokens",
    "head": "lm_head",
    "hc_head_(fn|base|scale)": r"hc_head.hc_\1",
    "hc_(attn|ffn)_(fn|base|scale)": r"\1_hc.\2",
    "attn": "self_attn",
    "ffn": "mlp",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    r"(self_attn|compressor)\.norm": r"\1.kv_norm",
    r"self_attn\.indexer(\.compressor)?": "self_attn.compressor.indexer",
    r"indexer\.weights_proj": "indexer.scorer.weights_proj",
    "attn_sink": "sinks",
    "ape": "position_bias",
    "q_norm": "q_a_norm",
    "w(q_a|q_b|kv|gate|o_a|o_b)": r"\1_proj",
    r"gate\.bias": "gate.e_score_correction_bias",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_PATTERNS = [(re.compile(rf"(?<![^.])(?:{old})(?![^.])"), new) for old, new in _RENAMED.items()]
_INTEGERS = {"I32": np.int32, "I64": np.int64}


def _usual_name(name: str) -> str:
    for pattern, new in _PATTERNS:
        name = pattern.sub(new, name)
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


def _usual_tensors(stored: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    tensors = {_usual_name(name): info for name, info in stored.items()}
    for name in list(tensors):
        layer, _, part = name.rpartition(".")
        if part in ("scale", "weight_scale_inv") and (weight := tensors.get(f"{layer}.weight")):
            tensors[f"{layer}.weight_scale"] = tensors.pop(name)
            if weight.dtype == "I8":
                tensors[f"{layer}.weight_packed"] = replace(tensors.pop(f"{layer}.weight"), dtype="U8")
    return tensors


class DeepseekTensors:
    def __init__(self, checkpoint: Checkpoint, open_source: Callable[[Checkpoint], TensorSource]) -> None:
        self._tensors = _usual_tensors(checkpoint.tensors)
        if quantization := checkpoint.quantization:
            quantization = replace(quantization, tiles=(*quantization.tiles, (1, GROUP)))
        self._source = open_source(replace(checkpoint, tensors=self._tensors, quantization=quantization))

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def census(self) -> Counter[str]:
        return self._source.census()

    def read(self, name: str) -> Weight:
        if name.endswith(".tid2eid") and (info := self._tensors[name]).dtype in _INTEGERS:
            return Dense("float32", map_array(name, info, _INTEGERS[info.dtype]).astype(np.float32))
        return self._source.read(name)
