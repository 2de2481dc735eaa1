"""Records the ops of drafting heads. Every grid follows the count of rows, so all of them go into graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from greenroom.kernels.backend import Span
from greenroom.kernels.draft_ops import Ring
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.triton import rings
from greenroom.kernels.triton.cache import rotate_and_write
from greenroom.kernels.triton.inputs import Column, for_each_row, span_starts
from greenroom.kernels.triton.matrices import to_device
from greenroom.kernels.triton.symbols import Symbol, Value
from greenroom.kernels.weights import Array

if TYPE_CHECKING:
    from greenroom.kernels.triton.recorder import Recorder


def _ends(spans: list[Span]) -> Array:
    return for_each_row(spans, [start + count for _, start, count, _ in spans])


def _first_remembered(spans: list[Span]) -> Array:
    return for_each_row(spans, [state.first_remembered for state, *_ in spans])


@dataclass(frozen=True)
class _Slots:
    """Fills a column with each row's slot in rings of this many. No kernel checks them again."""

    count: int

    def __call__(self, spans: list[Span]) -> Array:
        slots = [state.slot for state, *_ in spans]
        if min(slots) < 0 or max(slots) >= self.count:
            raise IndexError("a slot is beyond a ring's capacity")
        return for_each_row(spans, slots)


def _join(out: torch.Tensor, *parts: torch.Tensor) -> None:
    places = torch.split(out, [part.shape[1] for part in parts], dim=1)
    for place, part in zip(places, parts, strict=True):
        place.copy_(part)


def _write(k: torch.Tensor, v: torch.Tensor, rotation: torch.Tensor, **named: Any) -> None:
    rotate_and_write(None, k, v, rotation, None, **named)


class DraftRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops

    def join(self, parts: Sequence[Value]) -> Symbol:
        symbols = [self._ops.computed(part) for part in parts]
        dtype = reduce(torch.promote_types, (each.memory.dtype for each in symbols))
        out = self._ops.new(sum(each.width for each in symbols), dtype, symbols[0].extent)
        self._ops.record(_join, out, *symbols)
        return out

    def fill(self, vector: torch.Tensor) -> Symbol:
        out = self._ops.new(len(vector), torch.float32, "rows")
        self._ops.record(lambda rows: rows.copy_(vector), out)
        return out

    def spread(self, x: Value, columns: Array, width: int) -> Symbol:
        ops, x, sources = self._ops, self._ops.computed(x), np.full(width, -1, np.int32)
        sources[columns] = np.arange(x.width)
        out = ops.new(width, x.memory.dtype, x.extent)
        ops.record(rings.spread, x, out, sources=to_device(ops.device, sources))
        return out

    def write(self, k: Value, v: Value, rotation: Symbol, layer: AttentionLayer) -> None:
        ops, cache = self._ops, self._ops.cache.add(layer.store)
        symbols, slots = (ops.computed(k), ops.computed(v), rotation), ops.inputs.slots(cache.group)
        ops.record(_write, *symbols, slots=slots, cache=cache, layer=layer)

    def remember(self, ring: Ring, x: Value) -> None:
        self._ops.record(rings.remember, self._fitting(ring, x), **self._finding(ring))

    def recall(self, ring: Ring, offset: int, own: Value | None = None) -> Symbol:
        ops, given = self._ops, [] if own is None else [self._fitting(ring, own)]
        out = ops.new(ring.width, torch.float32, "rows")
        starts, firsts = ops.inputs.by_row(span_starts), ops.inputs.by_row(_first_remembered)
        ops.record(
            rings.recall, out, *given, offset=offset, starts=starts, firsts=firsts, **self._finding(ring)
        )
        return out

    def _fitting(self, ring: Ring, value: Value) -> Symbol:
        x = self._ops.computed(value, torch.float32)
        assert (x.width, x.extent) == (ring.width, "rows")
        return x

    def _finding(self, ring: Ring) -> dict[str, Column | torch.Tensor]:
        """What a kernel needs to find a row's place."""
        inputs = self._ops.inputs
        return {
            "ring": self._ops.shared.ring(ring),
            "slots": inputs.by_row(_Slots(ring.slots), padding=-1),
            "positions": inputs.positions,
            "ends": inputs.by_row(_ends),
        }
