"""Builds a model without reading a weight, to learn what a rank would load."""

import math
from collections.abc import Callable, Container, Sequence

from greenroom.kernels.ops import GatedMlp, Matrix, Vector
from greenroom.kernels.weights import Array, Weight
from greenroom.spec.parallel import Share
from greenroom.workers.loading.counting import blank
from greenroom.workers.loading.shares import ExpertReader
from greenroom.workers.loading.weights import Weights, layer_number, stored_name


class WeighingWeights(Weights):
    def __init__(self, names: Container[str], share: Share) -> None:
        self.share = share
        self.sizes: dict[str, int] = {}  # of each matrix, in weights
        self.tensors: set[str] = set()  # that it would read
        self.expert_readers: dict[int, ExpertReader] = {}  # by layer
        self._names = names  # of the checkpoint's tensors

    def __contains__(self, name: str) -> bool:
        return stored_name(self._names, name) in self._names

    def experts(self, block: str, count: int, read: ExpertReader) -> Sequence[GatedMlp]:
        self.expert_readers[layer_number(block)] = read
        return super().experts(block, count, read)

    def as_vector(self, values: Array) -> Vector:
        return None

    def _load(self, key: str, load: Callable[[], Weight], bias: Array | None) -> Matrix:
        self.sizes[key] = math.prod(load().shape)

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        self.tensors.add(name)
        return blank(shape)

    def _convert(self, weight: Weight) -> Weight:
        return weight


def weigh(names: Container[str], share: Share, build: Callable[[Weights], object]) -> WeighingWeights:
    build(weights := WeighingWeights(names, share))
    return weights


def weight_fraction(names: Container[str], share: Share, build: Callable[[Weights], object]) -> float:
    if share == Share():
        return 1.0
    own, whole = (sum(weigh(names, each, build).sizes.values()) for each in (share, Share()))
    return own / whole
