"""The ops of layers that keep a state: the gated delta net and Mamba-2. Models call `ops.recurrent`.

Both ops go token by token, in prefill as in decode, so no result depends on where a span was cut.
A span goes on from the block of the token before it, which no other span of the step may write to.
Its guesses lie in the block of its last certain token. spec/recurrent.py says what a block holds.
"""

from typing import NamedTuple, Protocol

from greenroom.kernels.ops import Tensor, Vector
from greenroom.spec.recurrent import Convolution, Recurrence

UNIT_EPSILON = 1e-6  # added to a key's or a query's squared length


class RecurrentLayer(NamedTuple):
    number: int
    shape: Recurrence
    rates: Vector  # one for each decay, and none above zero
    time_bias: Vector  # one for each decay
    skip: Vector | None = None  # one for each head, in Mamba-2


class RecurrentOps(Protocol):
    def convolve(self, x: Tensor, kernel: Vector, shape: Convolution, layer: int) -> list[Tensor]:
        """silu(bias + the sum of each tap times its token's x), cut into parts.

        `kernel` is the bias and then the taps, the oldest token's first. Before position 0, x is zero.
        """

    def recur(
        self, q: Tensor, k: Tensor, v: Tensor, time: Tensor, beta: Tensor | None, layer: RecurrentLayer
    ) -> Tensor:
        """Advances each head's state S, which starts at zero, by each token:

            dt = softplus(time + time_bias)
            S = exp(rates * dt) * S

        With `beta` it is the delta rule, for which q and k are first brought to length 1:

            S += k ⊗ sigmoid(beta) * (v - Sᵀk),   out = Sᵀq / sqrt(key_dim)

        Without, it is Mamba-2, whose C, B and x are q, k and v:

            S += k ⊗ dt * v,                      out = Sᵀq + skip * v
        """
