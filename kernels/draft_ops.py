"""The ops of drafting heads, which a model reaches as `ops.draft`, and the passes that run them.

A head has a part inside the model's own pass, which leaves keys and values for every token that the
model computes, and passes of its own that make the guesses. All share one cache and the rings.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple, Protocol, runtime_checkable

from greenroom.kernels.backend import Capacity, Executor, Forward
from greenroom.kernels.ops import AttentionLayer, Ops, Tensor, Vector
from greenroom.kernels.weights import Array


@dataclass(frozen=True)
class Ring:
    """Rows that outlast a step. A sequence's row for a position is at [slot, position % length]."""

    name: str
    slots: int
    length: int
    width: int


Places = tuple[Array, Array] | EllipsisType  # some rows of a ring, as their slots and places, or all


class DraftOps(Protocol):
    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts side by side."""

    def fill(self, vector: Vector) -> Tensor:
        """The vector in every row of the step."""

    def spread(self, x: Tensor, columns: Array, width: int) -> Tensor:
        """Rows of `width`, with column i of x at columns[i], and minus infinity in the others."""

    def write(self, k: Tensor, v: Tensor, rotation: Tensor, layer: AttentionLayer) -> None:
        """What `attention` does to the cache, and no more."""

    def remember(self, ring: Ring, x: Tensor) -> None:
        """Keeps the last `ring.length` rows of each span. x has all rows, not just the output rows."""

    def recall(self, ring: Ring, offset: int, own: Tensor | None = None) -> Tensor:
        """For the row at position p, the row of position p + offset.

        That is from `own`, if it is given and the span has that position. Otherwise it is from the ring,
        or zeros if it is before the sequence's `first_remembered`.
        """


class Pass(NamedTuple):
    """One that returns logits takes `output_rows` first, as a model does. Another is run with none."""

    forward: Callable[[Ops], Tensor | None]
    max_rows: int
    max_output_rows: int


class PassExecutor(Executor, Protocol):
    def remembered(self, ring: Ring, only: Places = ...) -> Array:
        """[slot, place, column] in 32-bit floats, valid until the next step. It starts as zeros."""


@runtime_checkable
class HeadBackend(Protocol):
    def compile_with(
        self, forward: Forward, capacity: Capacity, passes: Sequence[Pass]
    ) -> tuple[PassExecutor, list[PassExecutor]]:
        """As `compile`, with further passes over the same cache and rings."""
