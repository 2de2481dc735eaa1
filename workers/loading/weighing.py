"""Builds a model without reading a weight, to learn what a rank would load."""

import math
from collections.abc import Callable, Sequence

from greenroom.kernels.ops import GatedMlp, Matrix, Vector
from greenroom.kernels.weights import Array, Weight
from greenroom.spec.parallel import Share
from greenroom.workers.loading.counting import blank
from greenroom.workers.loading.shares import ExpertReader
from greenroom.workers.loading.weights import TensorSource, Weights, layer_number


class WeighingWeights(Weights):
    def __init__(self, source: TensorSource, share: Share) -> None:
        self.share = share
        self.sizes: dict[str, int] = {}  # of each matrix, in weights
        self.expert_readers: dict[int, ExpertReader] = {}  # by layer
        self._source = source

    def experts(self, block: str, count: int, read: ExpertReader) -> Sequence[GatedMlp]:
        self.expert_readers[layer_number(block)] = read
        return super().experts(block, count, read)

    def as_vector(self, values: Array) -> Vector:
        return None

    def _load(self, key: str, load: Callable[[], Weight], bias: Array | None) -> Matrix:
        self.sizes[key] = math.prod(load().shape)

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        return blank(shape)

    def _convert(self, weight: Weight) -> Weight:
        return weight


def weigh(source: TensorSource, share: Share, build: Callable[[Weights], object]) -> WeighingWeights:
    build(weights := WeighingWeights(source, share))
    return weights
