"""Tensors of a safetensors checkpoint, as views of its files."""

from collections import Counter

import numpy as np
from numpy.typing import DTypeLike

from greenroom.kernels.weights import NUMPY_TYPES, Array, Dense, Weight
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.safetensors_index import TensorInfo

FLOAT_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def map_bytes(info: TensorInfo) -> Array:
    """Each tensor has its own mapping, so its pages leave this process as soon as it is packed."""
    return np.asarray(np.memmap(info.path, np.uint8, "r", info.start, info.end - info.start))


def map_array(name: str, info: TensorInfo, dtype: DTypeLike) -> Array:
    try:
        return map_bytes(info).view(dtype).reshape(info.shape)
    except ValueError:
        raise SetupError(f"The tensor {name} in {info.path} is damaged.", "Download it again.") from None


class SafetensorsSource:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def census(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for info in self._tensors.values():
            if info.dtype in FLOAT_FORMATS:
                counts[FLOAT_FORMATS[info.dtype]] += info.elements
        return counts

    def read(self, name: str) -> Weight:
        info = self._tensors[name]
        if info.dtype not in FLOAT_FORMATS:
            raise SetupError(f"The tensor {name} has the type {info.dtype}, which is not supported.")
        format = FLOAT_FORMATS[info.dtype]
        return Dense(format, map_array(name, info, NUMPY_TYPES[format]))
