"""Keeps adapters on the device, in the activations' type, and records the LoRA ops."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from greenroom.kernels.backend import NO_ADAPTER, Span
from greenroom.kernels.lora_ops import GPU_RANK_STEP, Adapted, DeltaShape
from greenroom.kernels.ops import Gating
from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.inputs import for_each_row
from greenroom.kernels.triton.low_rank import SPLIT, add_low_rank
from greenroom.kernels.triton.symbols import Symbol, Value
from greenroom.kernels.weights import Array
from greenroom.spec.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from greenroom.kernels.triton.recorder import Recorder


class TritonDeltas:
    """Graphs hold these tensors' addresses, so an adapter is copied in, in its turn among the steps."""

    def __init__(self, device: Device, shape: DeltaShape) -> None:
        self._device = device
        max_rank, dtype = round_up(shape.max_rank, GPU_RANK_STEP), getattr(torch, shape.activation_dtype)
        self.ranks = device.empty((shape.slots,), torch.int32).zero_()
        self.a, self.b = (
            device.empty((shape.slots, max_rank, width), dtype) for width in (shape.inputs, shape.outputs)
        )

    def write(self, slot: int, a: Array, b: Array) -> None:
        rank = round_up(len(a), GPU_RANK_STEP)
        for target, values in ((self.a, a), (self.b, b.T)):
            padded = torch.from_numpy(np.pad(values, ((0, rank - len(values)), (0, 0))))
            self._device.submit(partial(target[slot, :rank].copy_, padded.to(target.dtype).contiguous()))
        self._device.submit(partial(self.ranks[slot].fill_, rank))

    def clear(self, slot: int) -> None:
        self._device.submit(self.ranks[slot].zero_)


def _slots_of_rows(spans: list[Span]) -> Array:
    return for_each_row(spans, [state.adapter for state, *_ in spans])


def _slots_of_output_rows(spans: list[Span]) -> Array:
    return np.repeat([state.adapter for state, *_ in spans], [outputs for *_, outputs in spans])


class LoraRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops

    def linear(self, x: Value, matrix: Adapted, scale: float, add_to: Value | None) -> Value:
        return self._ops.scaled(self.linears(x, [matrix])[0], scale, add_to)

    def linears(self, x: Value, matrices: Sequence[Adapted]) -> list[Symbol]:
        ops = self._ops
        x = ops.narrow(x)
        outs = ops.linears(x, [each.matrix for each in matrices])
        describe = _slots_of_rows if x.extent == "rows" else _slots_of_output_rows
        row_slots = ops.inputs.by_row(describe, padding=NO_ADAPTER)
        for each, out in zip(matrices, outs, strict=True):
            if own := cast(TritonDeltas | None, each.deltas):
                hidden = ops.new(ceil_div(x.width, SPLIT) * own.a.shape[1], torch.float32, x.extent)
                ops.record(
                    add_low_rank, x, hidden, out, row_slots=row_slots, ranks=own.ranks, a=own.a, b=own.b
                )
        return outs

    def swiglu(self, x: Value, gate: Adapted, up: Adapted, gating: Gating) -> Symbol:
        gated, raised = self.linears(x, [gate, up])
        return self._ops.combine(gated, raised, self._ops.dtype, function="swiglu", gating=gating)
