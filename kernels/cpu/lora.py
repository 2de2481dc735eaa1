"""Keeps adapters as native/lora.h reads them, and records the LoRA ops."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from greenroom.kernels.lora_ops import CPU_RANK_STEP, Adapted, DeltaShape
from greenroom.kernels.ops import Gating
from greenroom.kernels.weights import GROUP, Array
from greenroom.spec.sizes import round_up

if TYPE_CHECKING:
    from greenroom.kernels.cpu.recorder import Recorder, Symbol, Value


class CpuDeltas:
    def __init__(self, native: ModuleType, shape: DeltaShape, allocate: Callable[[int], Array]) -> None:
        max_rank = round_up(shape.max_rank, CPU_RANK_STEP)
        self._ranks = np.zeros(shape.slots, np.int32)
        self._a, self._b = (
            allocate(4 * shape.slots * max_rank * round_up(width, GROUP))
            .view(np.float32)
            .reshape(shape.slots, -1)
            for width in (shape.inputs, shape.outputs)
        )
        self.native = native.Deltas(self._ranks, self._a, self._b, max_rank, shape.outputs, shape.inputs)

    def write(self, slot: int, a: Array, b: Array) -> None:
        a, columns = (
            np.pad(each, ((0, -len(each) % CPU_RANK_STEP), (0, -each.shape[1] % GROUP))) for each in (a, b.T)
        )
        self._a[slot, : a.size] = a.ravel()
        self._b[slot, : columns.size] = columns.reshape(len(a), -1, GROUP).swapaxes(0, 1).ravel()
        self._ranks[slot] = len(a)

    def clear(self, slot: int) -> None:
        self._ranks[slot] = 0


class LoraRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops

    def linear(self, x: "Value", matrix: Adapted, scale: float, add_to: "Value | None") -> "Symbol":
        residual = None if add_to is None else self._ops.computed(add_to)
        assert residual is None or residual.width == matrix.matrix.outputs
        out = self._ops.new(matrix.matrix.outputs, like=x)
        self._project(x, [(matrix, out, None)], residual, scale)
        return out

    def linears(self, x: "Value", matrices: Sequence[Adapted]) -> list["Symbol"]:
        projections = [(each, self._ops.new(each.matrix.outputs, like=x), None) for each in matrices]
        self._project(x, projections)
        return [out for _, out, _ in projections]

    def swiglu(self, x: "Value", gate: Adapted, up: Adapted, gating: Gating) -> "Symbol":
        assert gate.matrix.outputs == up.matrix.outputs
        out, spare = (self._ops.new(gate.matrix.outputs, like=x) for _ in range(2))
        self._project(x, [(gate, out, None), (up, out, self._ops.native.Gating(*gating))], spare=spare)
        return out

    def _project(
        self,
        value: "Value",
        projections: list[tuple[Adapted, "Symbol", Any]],
        residual: "Symbol | None" = None,
        scale: float = 1.0,
        spare: "Symbol | None" = None,
    ) -> None:
        ops = self._ops
        operands = ops.operands(value, [(each.matrix, out, gating) for each, out, gating in projections])
        deltas = [cast(CpuDeltas | None, each.deltas) for each, _, _ in projections]
        ops.borrowed += deltas
        natives = [each and each.native for each in deltas]
        ops.program.adapted_linear(
            *operands, natives, residual and residual.native, scale, spare and spare.native
        )
