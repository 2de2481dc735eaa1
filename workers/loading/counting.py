"""Counts a model's weights without a checkpoint, by building it and noting what it asks for."""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from greenroom.kernels.ops import Matrix, Vector
from greenroom.kernels.weights import Array, Dense, Weight
from greenroom.workers.loading.weights import Weights

_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


@cache
def blank(shape: tuple[int, ...]) -> Dense:
    return Dense("float32", np.broadcast_to(np.float32(0), shape))


class CountingWeights(Weights):
    """It claims to hold no tensor, so a model that has a choice of names asks for the usual ones."""

    def __init__(self) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._exact: set[str] = set()

    def census(self, float_format: str, layer_format: Callable[[str], str | None]) -> Counter[str]:
        """As a TensorSource's. `layer_format` names that of a linear layer which is stored quantised."""
        counts: Counter[str] = Counter()
        by_layer: Counter[str] = Counter()  # a layer's experts are alike, and may be hundreds
        for name, shape in self._shapes.items():
            if len(shape) == 2 and name.endswith(".weight") and name not in self._exact:
                by_layer[_EXPERT.sub("0", name)] += math.prod(shape)
            else:
                counts[float_format] += math.prod(shape)
        for name, count in by_layer.items():
            counts[layer_format(name.removesuffix(".weight")) or float_format] += count
        return counts

    def __contains__(self, name: str) -> bool:
        return False

    def as_vector(self, values: Array) -> Vector:
        return None

    def exact_matrix(self, name: str, outputs: int, inputs: int, bias: Array | None = None) -> Matrix:
        self._exact.add(name)
        self._read(name, (outputs, inputs))

    def slices(
        self, name: str, shape: tuple[int, ...], indices: list[Any], bias: Array | None = None
    ) -> list[Matrix]:
        self._read(name, shape)
        return [None] * len(indices)

    def derived(
        self, name: str, shape: tuple[int, ...], parts: dict[str, Callable[[Array], Array]]
    ) -> list[Matrix]:
        self._read(name, shape)
        return [None] * len(parts)

    def _load(self, key: str, load: Callable[[], Weight], bias: Array | None) -> Matrix:
        load()

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        self._shapes[name] = shape
        return blank(shape)

    def _convert(self, weight: Weight) -> Weight:
        return weight
