"""The parts that every layer with a state has."""

import numpy as np

from greenroom.kernels.ops import Ops, Tensor
from greenroom.kernels.recurrent_ops import RecurrentLayer
from greenroom.spec.recurrent import Convolution, Recurrence
from greenroom.workers.loading.weights import Weights


class ShortConvolution:
    def __init__(self, weights: Weights, owner: str, index: int, shape: Convolution) -> None:
        self.index, self.shape, name = index, shape, f"{owner}.{shape.name}"
        taps = weights.array(f"{name}.weight", (shape.width, 1, shape.taps))[:, 0].T
        bias = weights.array(f"{name}.bias", (shape.width,)) if shape.has_bias else np.zeros(shape.width)
        self.kernel = weights.as_vector(np.vstack([bias, taps]))

    def __call__(self, ops: Ops, x: Tensor) -> list[Tensor]:
        return ops.recurrent.convolve(x, self.kernel, self.shape, self.index)


def read_recurrence(weights: Weights, owner: str, index: int, shape: Recurrence) -> RecurrentLayer:
    stored = (1, 1, shape.heads, 1) if shape.decays_by_channel else (shape.heads,)
    rates = -np.exp(weights.array(f"{owner}.A_log", stored).astype(np.float64))
    rates = rates.repeat(shape.num_decays // shape.heads)
    time_bias = weights.vector(f"{owner}.dt_bias", shape.num_decays)
    return RecurrentLayer(index, shape, weights.as_vector(rates), time_bias)
