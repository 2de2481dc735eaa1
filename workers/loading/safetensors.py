"""Tensors of a safetensors checkpoint, as views of its files."""

import re
from collections import Counter

import numpy as np
from numpy.typing import DTypeLike

from greenroom.kernels.weights import NUMPY_TYPES, Array, Dense, Weight
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.safetensors_index import TensorInfo

FLOAT_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


def map_bytes(info: TensorInfo) -> Array:
    """Each tensor has its own mapping, so its pages leave this process as soon as it is packed."""
    return np.asarray(np.memmap(info.path, np.uint8, "r", info.start, info.end - info.start))


def map_array(name: str, info: TensorInfo, dtype: DTypeLike) -> Array:
    try:
        return map_bytes(info).view(dtype).reshape(info.shape)
    except ValueError:
        raise SetupError(f"The tensor {name} in {info.path} is damaged.", "Download it again.") from None


def _unused_tensors(checkpoint: Checkpoint) -> set[str]:
    """A vision tower, layers that draft further tokens, and a copy of a tied head."""
    config, names = checkpoint.config, checkpoint.tensors
    has_towers = any("language_model." in name for name in names)
    has_embedding = any("embed_tokens." in name for name in names)

    def is_unused(name: str) -> bool:
        if name.startswith(("lm_head.", "language_model.lm_head.")):
            return config.tie_word_embeddings and has_embedding
        if (has_towers and "language_model." not in name) or "mtp" in name.split("."):
            return True
        layer = _LAYER.search(name)
        return layer is not None and int(layer[1]) >= config.num_hidden_layers

    return set(filter(is_unused, names))


class SafetensorsSource:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors
        self._unused = _unused_tensors(checkpoint)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def census(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for name, info in self._tensors.items():
            if info.dtype in FLOAT_FORMATS and name not in self._unused:
                counts[FLOAT_FORMATS[info.dtype]] += info.elements
        return counts

    def read(self, name: str) -> Weight:
        info = self._tensors[name]
        if info.dtype not in FLOAT_FORMATS:
            raise SetupError(f"The tensor {name} has the type {info.dtype}, which is not supported.")
        format = FLOAT_FORMATS[info.dtype]
        return Dense(format, map_array(name, info, NUMPY_TYPES[format]))
