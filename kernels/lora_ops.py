"""Products to which each row's own LoRA adapter adds: matrix(x) + B(A x).

A back end keeps the A and B of several adapters in numbered slots, and `SequenceState.adapter` names a
row's slot. A row with none, or whose adapter leaves a matrix alone, gets exactly the plain op's bits.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from greenroom.kernels.ops import Gating, Matrix, Tensor
from greenroom.kernels.weights import Array


class DeltaShape(NamedTuple):
    outputs: int
    inputs: int
    slots: int
    max_rank: int
    activation_dtype: str


class Deltas(Protocol):
    """Every slot's A and B for one matrix. Changes keep their order among the steps."""

    def write(self, slot: int, a: Array, b: Array) -> None:
        """32-bit floats, [rank][inputs] and [outputs][rank]. Any scale is already in B."""

    def clear(self, slot: int) -> None:
        """As each slot begins."""


class Adapted(NamedTuple):
    matrix: Matrix
    deltas: Deltas | None


class LoraOps(Protocol):
    """Each is as in `Ops`."""

    def linear(self, x: Tensor, matrix: Adapted, scale: float, add_to: Tensor | None) -> Tensor: ...
    def linears(self, x: Tensor, matrices: Sequence[Adapted]) -> list[Tensor]: ...
    def swiglu(self, x: Tensor, gate: Adapted, up: Adapted, gating: Gating) -> Tensor: ...


@runtime_checkable
class LoraBackend(Protocol):
    """A back end whose ops have `lora`."""

    def deltas(self, shape: DeltaShape) -> Deltas: ...
    def delta_bytes(self, shape: DeltaShape) -> int: ...
