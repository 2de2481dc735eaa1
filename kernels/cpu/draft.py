"""Records the ops of drafting heads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from greenroom.kernels.draft_ops import Ring
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.weights import Array

if TYPE_CHECKING:
    from greenroom.kernels.cpu.recorder import Recorder, Symbol, Value


class DraftRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops

    def join(self, parts: Sequence["Value"]) -> "Symbol":
        symbols = [self._ops.computed(part) for part in parts]
        assert len({symbol.output_rows_only for symbol in symbols}) == 1
        out = self._ops.new(sum(symbol.width for symbol in symbols), like=symbols[0])
        self._ops.program.join([symbol.native for symbol in symbols], out.native)
        return out

    def fill(self, vector: Array) -> "Symbol":
        out = self._ops.new(len(vector))
        self._ops.program.fill(vector.tolist(), out.native)
        return out

    def spread(self, x: "Value", columns: Array, width: int) -> "Symbol":
        x = self._ops.computed(x)
        assert len(columns) == x.width
        out = self._ops.new(width, like=x)
        self._ops.program.spread(x.native, columns.tolist(), out.native)
        return out

    def write(self, k: "Value", v: "Value", rotation: "Symbol", layer: AttentionLayer) -> None:
        ops = self._ops
        k, v = ops.computed(k), ops.computed(v)
        shape = ops.attention_shape(None, k, v, rotation, layer, None)
        ops.program.write(k.native, v.native, rotation.native, shape, ops.store(layer.store))

    def remember(self, ring: Ring, x: "Value") -> None:
        self._ops.program.remember(self._native(ring), self._rows_for(ring, x).native)

    def recall(self, ring: Ring, offset: int, own: "Value | None" = None) -> "Symbol":
        rows = None if own is None else self._rows_for(ring, own)  # held, or `out` could get its buffer
        out = self._ops.new(ring.width)
        self._ops.program.recall(self._native(ring), offset, rows and rows.native, out.native)
        return out

    def _rows_for(self, ring: Ring, x: "Value") -> "Symbol":
        x = self._ops.computed(x)
        assert x.width == ring.width and not x.output_rows_only
        return x

    def _native(self, ring: Ring) -> Any:
        return self._ops.native.Ring(self._ops.cache.ring(ring), ring.slots, ring.length, ring.width)
