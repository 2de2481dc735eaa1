"""Products to which each row's own LoRA adapter adds: matrix(x) + B(A x).

A back end keeps the A and B of several adapters in numbered slots, and `SequenceState.adapter` names a
row's slot. A row with none, or whose adapter leaves a matrix alone, gets exactly the plain op's bits.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from greenroom.kernels.ops import Gating, Matrix, Tensor
from greenroom.kernels.weights import GROUP, Array
from greenroom.spec.block_layout import FLOAT_BYTES
from greenroom.spec.sizes import round_up

CPU_RANK_STEP, GPU_RANK_STEP = 4, 16  # the kernels pad a rank with zeros to a multiple of this


class DeltaShape(NamedTuple):
    outputs: int
    inputs: int
    slots: int
    max_rank: int
    activation_dtype: str

    def bytes_held(self, on_gpu: bool) -> int:
        if on_gpu:
            values = round_up(self.max_rank, GPU_RANK_STEP) * (self.inputs + self.outputs)
            return FLOAT_BYTES[self.activation_dtype] * self.slots * values
        widths = round_up(self.inputs, GROUP) + round_up(self.outputs, GROUP)
        return FLOAT_BYTES["float32"] * self.slots * round_up(self.max_rank, CPU_RANK_STEP) * widths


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
