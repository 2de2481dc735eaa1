"""Records the latent ops. Every grid follows the count of rows alone, so all of them go into graphs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from greenroom.kernels.backend import Span
from greenroom.kernels.latent_ops import Compression, LatentLayer, Mixing, PartNorm, Turning
from greenroom.kernels.triton import compression as by_group
from greenroom.kernels.triton import entries, indexer, rows
from greenroom.kernels.triton import streams as by_stream
from greenroom.kernels.triton.entries import Entries
from greenroom.kernels.triton.latent_attention import LatentAttention
from greenroom.kernels.triton.matrices import Matrix, stack, to_device
from greenroom.kernels.triton.product import product
from greenroom.kernels.triton.symbols import Symbol, Value
from greenroom.kernels.weights import Array
from greenroom.spec.cache_shape import Store, Stripe

if TYPE_CHECKING:
    from greenroom.kernels.triton.recorder import Recorder


class LatentRecorder:
    def __init__(self, ops: "Recorder") -> None:
        self._ops = ops
        self._capacity = ops.capacity
        self._entries: dict[Store, Entries] = {}
        # Scratch memory, which layers of one shape share.
        self._attentions: dict[tuple[int, int], LatentAttention] = {}
        self._ranks: dict[int, torch.Tensor] = {}
        self._routes: dict[int, torch.Tensor] = {}

    def turn(self, x: Value, heads: int, turning: Turning, backwards: bool = False) -> Symbol:
        ops, x, (rotation, first, interleaved) = self._ops, self._ops.computed(x), turning
        out = ops.new(x.width, ops.dtype, "rows")
        ops.record(
            entries.turn,
            x,
            out,
            rotation,
            heads=heads,
            first=first,
            interleaved=interleaved,
            backwards=backwards,
        )
        return out

    def by_head(self, x: Value, matrices: Sequence[Matrix]) -> Symbol:
        """Each head is an expert that gets one part of every row."""
        ops, x, heads = self._ops, self._ops.narrow(x), len(matrices)
        device, exact = ops.device, ops.exact
        if not x.memory.is_contiguous():
            x = ops.combine(x, None, ops.dtype)
        if heads not in self._routes:
            parts = torch.arange(-heads, self._capacity.max_rows * heads, dtype=torch.int32).view(-1, heads)
            self._routes[heads] = to_device(device, parts.T.contiguous().numpy())
        routes, matrix = self._routes[heads], stack(device, matrices)

        def multiply(x: torch.Tensor, out: torch.Tensor) -> None:
            count = len(x)
            routes[:, 0].fill_(count)
            x, out = x.view(count * heads, -1), out.view(count * heads, -1)
            product(x, out, routes, matrix=matrix, device=device, exact=exact, rows_per_expert=(count, count))

        out = ops.new(matrix.outputs, ops.dtype, x.extent)
        ops.record(multiply, x, out)
        return out

    def write(
        self, store: Store, x: Value, turning: Turning | None = None, norm: PartNorm | None = None
    ) -> None:
        own, symbols, how = self._place(store), [self._ops.computed(x)], norm._asdict() if norm else {}
        if turning:
            symbols.append(turning.rotation)
            how |= {"first": turning.first, "interleaved": turning.interleaved}
        slots, _ = self._ops.inputs.places(store, own.cache.group)
        self._ops.record(entries.write, *symbols, entries=own, slots=slots, **how)

    def select(self, queries: Value, weights: Value, store: Store, count: int) -> Symbol:
        ops, own, most = self._ops, self._place(store), self._most_entries(store)
        queries, weights, inputs, device = ops.narrow(queries), ops.computed(weights), ops.inputs, ops.device
        if most not in self._ranks:
            self._ranks[most] = indexer.room_for_scores(device, self._capacity.max_rows, most)
        ranks, tables = self._ranks[most], inputs.table_starts(own.cache.group)

        def select(*tensors: torch.Tensor, **columns: torch.Tensor) -> None:
            indexer.select(*tensors, entries=own, words=inputs.words, ranks=ranks, device=device, **columns)

        out = ops.new(count, torch.int32, "rows")
        ops.record(select, out, queries, weights, tables=tables, positions=inputs.positions)
        return out

    def attend(
        self,
        queries: Value,
        layer: LatentLayer,
        rest: Value | None = None,
        selection: Symbol | None = None,
        sinks: torch.Tensor | None = None,
        log_weights: torch.Tensor | None = None,
    ) -> Symbol:
        ops, inputs = self._ops, self._ops.inputs
        queries, rest = ops.narrow(queries), ops.narrow(rest) if rest else None
        shape = (layer.heads, queries.width // layer.heads)
        if shape not in self._attentions:
            self._attentions[shape] = LatentAttention(ops.device, *shape, self._capacity.max_rows, ops.exact)
        attention, memory = self._attentions[shape], queries.memory
        others, chosen = (each.memory if each else None for each in (rest, selection))
        most = selection.width if selection else self._most_entries(layer.lasting) if layer.lasting else 0
        stores = [self._place(store) if store else None for store in (layer.recent, layer.lasting)]
        tables = {own.store: inputs.table_starts(own.cache.group) for own in stores if own}
        positions = inputs.places(layer.lasting, 0)[1] if layer.lasting else inputs.positions

        def attend(out: torch.Tensor) -> None:
            recent, lasting = ((own, tables[own.store].on_device) if own else None for own in stores)
            attention.launch(
                out,
                *(memory, others, chosen),
                recent=recent,
                lasting=lasting,
                most_lasting=most,
                positions=positions.on_device,
                words=inputs.words,
                scale=layer.scale,
                first_key=layer.first_key,
                sinks=sinks,
                log_weights=log_weights,
            )

        out = ops.new(queries.width, ops.dtype, "rows")
        ops.record(attend, out)
        return out

    def group_rotation(self, frequencies: Array, scale: float, every: int) -> Symbol:
        def first_positions(spans: list[Span]) -> Array:
            firsts = [np.arange(start, start + count) // every * every for _, start, count, _ in spans]
            return np.concatenate(firsts)

        ops = self._ops
        out, positions = (
            ops.new(2 * len(frequencies), torch.float32, "rows"),
            ops.inputs.by_row(first_positions),
        )
        ops.record(
            rows.rotation,
            out,
            positions=positions,
            frequencies=to_device(ops.device, frequencies),
            scale=scale,
        )
        return out

    def compress(self, compression: Compression, bias: torch.Tensor) -> Symbol:
        inputs, every = self._ops.inputs, compression.every
        values, gates = self._place(compression.values), self._place(compression.gates)

        def compress(out: torch.Tensor, **columns: torch.Tensor) -> None:
            by_group.compress(
                out, values=values, gates=gates, words=inputs.words, bias=bias, every=every, **columns
            )

        out = self._ops.new(compression.width, torch.float32, "rows")
        value_tables, gate_tables = (inputs.table_starts(each.cache.group) for each in (values, gates))
        self._ops.record(
            compress, out, positions=inputs.positions, value_tables=value_tables, gate_tables=gate_tables
        )
        return out

    def repeat(self, x: Value, count: int) -> Symbol:
        x = self._ops.computed(x)
        out = self._ops.new(count * x.width, torch.float32, x.extent)
        self._ops.record(by_stream.repeat, x, out)
        return out

    def mixing(self, logits: Symbol, how: Mixing) -> Symbol:
        out = self._ops.new(logits.width, torch.float32, logits.extent)
        self._ops.record(by_stream.mixing, logits, out, how=how)
        return out

    def read_streams(self, streams: Symbol, weights: Symbol, count: int) -> Symbol:
        out = self._ops.new(streams.width // count, torch.float32, streams.extent)
        self._ops.record(by_stream.mix, streams, weights, out)
        return out

    def write_streams(self, streams: Symbol, weights: Symbol, branch: Value) -> Symbol:
        branch = self._ops.computed(branch)
        out = self._ops.new(streams.width, torch.float32, streams.extent)
        self._ops.record(by_stream.mix, streams, weights, out, branch)
        return out

    def by_token(self, router_logits: Symbol, table: Array) -> Symbol:
        ops, listed = self._ops, to_device(self._ops.device, table)
        out = ops.new(router_logits.width, torch.float32, "rows")
        ops.record(
            by_stream.by_token,
            router_logits,
            out,
            table=listed,
            tokens=ops.inputs.tokens,
            sampled=ops.sampled,
        )
        return out

    def _place(self, store: Store) -> Entries:
        if store not in self._entries:
            seen = Store(*store.id, store.vectors, store.width) if isinstance(store, Stripe) else store
            self._entries[store] = Entries(seen, self._ops.cache.add(store))
        return self._entries[store]

    def _most_entries(self, store: Store) -> int:
        return store.entries_before(self._capacity.longest)
