"""Records the native convolution and recurrence."""

from typing import TYPE_CHECKING

from greenroom.kernels.recurrent_ops import UNIT_EPSILON, RecurrentLayer
from greenroom.kernels.weights import Array
from greenroom.spec.cache_shape import MOST_STATE_GUESSES
from greenroom.spec.recurrent import TILE, Convolution

if TYPE_CHECKING:
    from greenroom.kernels.cpu.recorder import Recorder, Symbol, Value


class RecurrentRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops

    def convolve(self, x: "Value", kernel: Array, shape: Convolution, layer: int) -> "list[Symbol]":
        ops, store = self._ops, shape.store(layer)
        x, parts = ops.computed(x), [ops.new(width) for width in shape.widths]
        assert x.width == shape.width and len(kernel) == (1 + shape.taps) * x.width
        assert all(width % TILE == 0 for width in shape.widths)
        natives = [part.native for part in parts]
        ops.program.convolve(x.native, kernel.tolist(), ops.store(store), store.vectors, natives)
        return parts

    def recur(
        self, q: "Value", k: "Value", v: "Value", time: "Value", beta: "Value | None", layer: RecurrentLayer
    ) -> "Symbol":
        ops, shape = self._ops, layer.shape
        inputs = [ops.computed(x) for x in (q, k, v, time, beta) if x is not None]
        widths = [shape.key_width, shape.key_width, shape.value_width, shape.num_decays, shape.heads]
        assert [x.width for x in inputs] == widths[: len(inputs)]
        assert len(layer.rates) == len(layer.time_bias) == shape.num_decays
        skip = [] if layer.skip is None else layer.skip.tolist()
        assert len(skip) == (shape.heads if beta is None else 0) and not (skip and shape.decays_by_channel)
        native = ops.native.Recurrence(
            *(shape.key_heads, shape.heads, shape.key_dim, shape.value_dim, shape.decays_by_channel),
            *(ops.native.Update(*shape.update), MOST_STATE_GUESSES, UNIT_EPSILON),
            *(layer.rates.tolist(), layer.time_bias.tolist(), skip),
        )
        out, store = ops.new(shape.value_width), ops.store(shape.store(layer.number))
        ops.program.recur([x.native for x in inputs], native, store, out.native)
        return out
