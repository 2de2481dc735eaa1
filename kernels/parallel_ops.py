"""The ops with which a model is spread over processes, which it reaches as `ops.parallel`.

A back end knows nothing of ranks or messages. Its recording just breaks at each exchange, where the
worker's own code moves the rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

from greenroom.kernels.backend import Span
from greenroom.kernels.latent_ops import LatentLayer
from greenroom.kernels.ops import AttentionLayer, GatedMlp, Gating, Matrix, Routing, Tensor
from greenroom.kernels.weights import Array
from greenroom.spec.sampling import TokenScores

Rows = Any  # those of one step: a NumPy array, or a torch tensor on the back end's device
# Reads its first arguments and fills the rest: at once, or else in the function that it returns.
# Another micro-batch may compute in between.
Work = Callable[..., Callable[[], None] | None]


class ParallelOps(Protocol):
    def exchange(self, inputs: Sequence[Tensor], widths: Sequence[int], work: Work) -> list[Tensor]:
        """Tensors of 32-bit floats that `work` fills, in each step that has rows for them.

        Those are the rows of the inputs. With no inputs, they are all of the step's.
        """

    def width(self, x: Tensor) -> int: ...

    def embed_part(self, table: Matrix, first_token: int, scale: float) -> Tensor:
        """`embed`, from a table that begins at this token. One that is not in it gives zeros."""

    # These two keep, and attend to, the positions of a Stripe. The second result has the logarithm of each
    # head's sum of exp(score). Where that is minus infinity, the first may hold anything.

    def attend_stripe(
        self, q: Tensor, k: Tensor, v: Tensor, rotation: Tensor, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]: ...

    def attend_latent_stripe(
        self, queries: Tensor, layer: LatentLayer, rest: Tensor
    ) -> tuple[Tensor, Tensor]: ...

    def experts_elsewhere(
        self,
        x: Tensor,
        router_logits: Tensor,
        routing: Routing,
        scale: float,
        add_to: Tensor | None,
        work: Work,
    ) -> Tensor:
        """`experts`, with the same bits, where work(x, chosen, results) has them computed.

        They are NumPy arrays: `chosen` is [row, choice], ascending, and `results` [row, choice, column].
        """


@runtime_checkable
class ExpertBackend(Protocol):
    def run_experts(
        self, x: Array, chosen: Array, experts: Sequence[GatedMlp], gating: Gating, activation_dtype: str
    ) -> Array:
        """A row for each entry of `chosen` that is not -1, by expert and then in their own order.

        The matrices come from `matrix`, and their memory is freed when they are dropped.
        """


@runtime_checkable
class PausingExecutor(Protocol):
    def compute(self, spans: list[Span]) -> Iterator[None]:
        """The first half of `run`. It pauses wherever an exchange has yet to finish."""

    def conclude(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        """The second half."""
