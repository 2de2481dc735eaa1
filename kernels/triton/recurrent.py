"""Records the convolution and the recurrence. Their grids follow the row count, so graphs can hold them."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from greenroom.kernels.backend import Span
from greenroom.kernels.recurrent_ops import RecurrentLayer
from greenroom.kernels.triton.cache import LayerCache
from greenroom.kernels.triton.convolution import convolve, keep
from greenroom.kernels.triton.inputs import for_each_row, span_starts
from greenroom.kernels.triton.recurrence import prepare_updates, scan
from greenroom.kernels.triton.symbols import Symbol, Value
from greenroom.kernels.weights import Array
from greenroom.spec.cache_shape import MOST_STATE_GUESSES
from greenroom.spec.recurrent import Convolution

if TYPE_CHECKING:
    from greenroom.kernels.triton.recorder import Recorder


def _counts(spans: list[Span]) -> Array:
    return np.array([count for _, _, count, _ in spans])


def _first_rows(spans: list[Span]) -> Array:
    return np.cumsum([0, *_counts(spans)[:-1]])


def _certain_ends(spans: list[Span]) -> Array:
    return for_each_row(spans, [start + count - own.num_guesses for own, start, count, _ in spans])


class RecurrentRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops

    def convolve(self, x: Value, kernel: torch.Tensor, shape: Convolution, layer: int) -> list[Symbol]:
        ops, inputs, store = self._ops, self._ops.inputs, shape.store(layer)
        x, cache = ops.computed(x), ops.cache.add(store)
        out = ops.new(shape.width, ops.dtype, "rows")
        ops.record(
            lambda *rows, **named: convolve(*rows, **named, words=inputs.words),
            *(x, out),
            kernel=kernel,
            positions=inputs.positions,
            starts=inputs.by_row(span_starts),
            table_starts=inputs.table_starts(cache.group),
            cache=cache,
            ring_size=store.vectors,
        )
        self._keep(x, cache, history=shape.taps - 1, ring_size=store.vectors)
        return out.split(list(shape.widths))

    def recur(
        self, q: Value, k: Value, v: Value, time: Value, beta: Value | None, layer: RecurrentLayer
    ) -> Symbol:
        ops, inputs, shape = self._ops, self._ops.inputs, layer.shape
        assert (beta is None) != (layer.skip is None)
        given = [ops.computed(x) for x in (q, k, v, time, beta) if x is not None]
        cache, update = ops.cache.add(shape.store(layer.number)), shape.update
        updates = ops.new(update.end, torch.float32, "rows")
        out = ops.new(shape.value_width, ops.dtype, "rows")
        ops.record(partial(prepare_updates, layer=layer), updates, *given)
        ops.record(
            lambda *rows, **named: scan(*rows, **named, words=inputs.words),
            *(updates, out),
            first_rows=inputs.by_row(_first_rows),
            counts=inputs.by_row(_counts),
            positions=inputs.positions,
            certain_ends=inputs.by_row(_certain_ends),
            table_starts=inputs.table_starts(cache.group),
            cache=cache,
            layer=layer,
            most_spans=inputs.most_spans,
        )
        guesses, _ = updates.split([update.queries, shape.key_width])
        self._keep(guesses, cache, history=0, ring_size=MOST_STATE_GUESSES, state_size=shape.state_size)
        return out

    def _keep(self, x: Symbol, cache: LayerCache, **ring: int) -> None:
        inputs = self._ops.inputs
        ends, slots = inputs.by_row(_certain_ends), inputs.slots(cache.group)
        self._ops.record(
            keep, x, positions=inputs.positions, certain_ends=ends, slots=slots, cache=cache, **ring
        )
