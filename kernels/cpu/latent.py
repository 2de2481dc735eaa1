"""Records the latent ops."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from greenroom.kernels.latent_ops import SHUT, Compression, LatentLayer, Mixing, PartNorm, Turning
from greenroom.kernels.weights import Array
from greenroom.spec.cache_shape import Store

if TYPE_CHECKING:
    from greenroom.kernels.cpu.recorder import PackedMatrix, Recorder, Symbol, Value


class LatentRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops

    def turn(self, x: "Value", heads: int, turning: Turning, backwards: bool = False) -> "Symbol":
        x = self._ops.computed(x)
        out = self._ops.new(x.width)
        self._ops.program.turn(
            x.native, heads, self._turning(turning, x.width // heads), backwards, out.native
        )
        return out

    def by_head(self, x: "Value", matrices: Sequence["PackedMatrix"]) -> "Symbol":
        ops, x = self._ops, self._ops.computed(x)
        assert len({(matrix.format, matrix.outputs, matrix.inputs) for matrix in matrices}) == 1
        assert len(matrices) * matrices[0].inputs == x.width
        out = ops.new(len(matrices) * matrices[0].outputs, like=x)
        ops.program.by_head(x.native, list(map(ops.borrow, matrices)), out.native)
        return out

    def write(
        self, store: Store, x: "Value", turning: Turning | None = None, norm: PartNorm | None = None
    ) -> None:
        ops, x = self._ops, self._ops.computed(x)
        assert x.width == store.width and (norm is None or len(norm.weight) <= x.width)
        ops.borrowed.append(norm)
        ops.program.write_entries(
            x.native, norm and ops.native.Norm(*norm), self._turning(turning, x.width), self._entries(store)
        )

    def select(self, queries: "Value", weights: "Value", store: Store, count: int) -> "Symbol":
        queries, weights = self._ops.computed(queries), self._ops.computed(weights)
        assert queries.width == weights.width * store.width
        out = self._ops.new(count)
        self._ops.program.select_entries(queries.native, weights.native, self._entries(store), out.native)
        return out

    def attend(
        self,
        queries: "Value",
        layer: LatentLayer,
        rest: "Value | None" = None,
        selection: "Symbol | None" = None,
        sinks: Array | None = None,
        log_weights: "Symbol | None" = None,
    ) -> "Symbol":
        ops = self._ops
        queries, rest = ops.computed(queries), ops.computed(rest) if rest else None
        stores, width = (layer.recent, layer.lasting), queries.width + (rest.width if rest else 0)
        assert {store.width * layer.heads for store in stores if store} == {width}
        assert sinks is None or len(sinks) == layer.heads
        out = ops.new(queries.width)
        sink_list, entries = [] if sinks is None else sinks.tolist(), map(self._entries, stores)
        native = ops.native.LatentLayer(
            layer.heads, layer.scale, sink_list, *entries, layer.first_key, log_weights and log_weights.native
        )
        ops.program.latent_attention(
            queries.native, rest and rest.native, selection and selection.native, native, out.native
        )
        return out

    def group_rotation(self, frequencies: Array, scale: float, every: int) -> "Symbol":
        out = self._ops.new(2 * len(frequencies))
        self._ops.program.group_rotation(frequencies.tolist(), scale, every, out.native)
        return out

    def compress(self, compression: Compression, bias: Array) -> "Symbol":
        values, gates, every, _ = compression
        assert values.width == gates.width and len(bias) == every * gates.width
        out = self._ops.new(compression.width)
        self._ops.program.compress(
            self._entries(values), self._entries(gates), bias.tolist(), every, out.native
        )
        return out

    def repeat(self, x: "Value", count: int) -> "Symbol":
        x = self._ops.computed(x)
        out = self._ops.new(count * x.width, like=x)
        self._ops.program.repeat(x.native, out.native)
        return out

    def mixing(self, logits: "Symbol", how: Mixing) -> "Symbol":
        count, scales, biases, epsilon, iterations = how
        assert logits.width == len(scales) == len(biases) and logits.width in (count, (2 + count) * count)
        out = self._ops.new(logits.width, like=logits)
        self._ops.program.mixing(
            logits.native, count, scales.tolist(), biases.tolist(), epsilon, iterations, out.native
        )
        return out

    def read_streams(self, streams: "Symbol", weights: "Symbol", count: int) -> "Symbol":
        assert streams.width % count == 0 and weights.width >= count
        out = self._ops.new(streams.width // count, like=streams)
        self._ops.program.read_streams(streams.native, weights.native, out.native)
        return out

    def write_streams(self, streams: "Symbol", weights: "Symbol", branch: "Value") -> "Symbol":
        branch = self._ops.computed(branch)
        count, left = divmod(streams.width, branch.width)
        assert not left and weights.width == (2 + count) * count
        out = self._ops.new(streams.width, like=streams)
        self._ops.program.write_streams(streams.native, weights.native, branch.native, out.native)
        return out

    def by_token(self, router_logits: "Symbol", table: Array) -> "Symbol":
        assert 0 <= table.min() <= table.max() < router_logits.width and not router_logits.output_rows_only
        out = self._ops.new(router_logits.width)
        self._ops.program.by_token(
            router_logits.native, table.ravel().tolist(), table.shape[1], SHUT, out.native
        )
        return out

    def _turning(self, turning: Turning | None, head_width: int) -> Any:
        if turning is None:
            return None
        assert turning.first + turning.rotation.width <= head_width
        return self._ops.native.Turning(turning.rotation.native, turning.first, turning.interleaved)

    def _entries(self, store: Store | None) -> Any:
        if store is None:
            return None
        assert store.vectors == 1 and self._ops.capacity.block_size % store.every == 0
        return self._ops.native.Entries(self._ops.store(store), store.width, store.reach or 0)
