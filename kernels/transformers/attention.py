"""One step's attention over the paged cache. The step's spans lie end to end, as one sequence of rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.backend import Span
from greenroom.kernels.transformers.cache import PagedCache, Slots
from greenroom.kernels.transformers.interface import AttentionCall, Mask
from greenroom.kernels.weights import Array
from greenroom.spec.cache_shape import Store

# What a tile may hold, which bounds the memory of a step however long its sequences are.
_TILE_SCORES = 1 << 19  # for each head
_TILE_KEYS = 1 << 13  # unless one sequence has more


def scratch_bytes(stores: Sequence[Store], heads: int, max_length: int, max_rows: int) -> int:
    """A generous bound: a tile's keys and scores in their several forms, and every tile's mask."""
    keys = max(_TILE_KEYS, max_length) * max(store.vectors * store.width for store in stores)
    return 12 * keys + 16 * heads * max(_TILE_SCORES, max_length) + 2 * max_rows * max_length


class _Piece(NamedTuple):
    """Neighbouring rows of one span. The fields are in the order that sorts alike pieces together."""

    rows: int
    keys: int  # that any of its rows sees. They end with the last row's own
    span: int
    first_row: int
    end: int  # the position after its last row


class _Tile(NamedTuple):
    """Pieces with equally many rows, computed at once: the decoding sequences of like length, say."""

    rows: Tensor  # [piece][row]
    slots: Slots  # [piece][key]
    hidden: Tensor  # [piece][row][key]


class StepAttention:
    """Called for each layer in turn. Layers of one cache group and mask share their indices."""

    def __init__(self, spans: list[Span], cache: PagedCache, tick: Callable[[], None]) -> None:
        self._spans = spans
        self._cache = cache
        self._tick = tick
        self._plans: dict[tuple[int, Mask], tuple[Slots, list[_Tile]]] = {}
        self.layers_done = 0

    def __call__(self, call: AttentionCall) -> Tensor:
        layer, cache = self.layers_done, self._cache
        self.layers_done += 1
        if (kind := (cache.groups[layer], call.mask)) not in self._plans:
            self._plans[kind] = self._plan(*kind)
        new_slots, tiles = self._plans[kind]
        cache.write(layer, new_slots, call.keys, call.values)
        widths = call.keys.shape[-1], call.values.shape[-1]
        output = call.queries.new_empty((*call.queries.shape[:2], widths[1]))
        for tile in tiles:
            self._tick()
            output[tile.rows] = _attend(call, tile, *cache.read(layer, tile.slots, *widths)).to(output.dtype)
        return output

    def _plan(self, group: int, mask: Mask) -> tuple[Slots, list[_Tile]]:
        size = self._cache.layout.block_size
        tables = [np.array(state.block_tables[group]) for state, *_ in self._spans]
        new = [np.arange(start, start + count) for _, start, count, _ in self._spans]
        blocks = np.concatenate([table[own // size] for table, own in zip(tables, new, strict=True)])
        tiles = [self._tile(pieces, tables, mask) for pieces in _alike(_pieces(self._spans, mask.window))]
        return (self._send(blocks), self._send(np.concatenate(new) % size)), tiles

    def _tile(self, pieces: list[_Piece], tables: list[Array], mask: Mask) -> _Tile:
        size = self._cache.layout.block_size
        _, num_keys, spans, first_rows, ends = np.array(pieces).T[:, :, None]
        rows = np.arange(pieces[0].rows)
        key_positions = ends - num_keys + np.arange(num_keys.max())
        # A shorter piece is padded with its last key: what lies beyond may be NaN, which no mask hides.
        read = np.minimum(key_positions, ends - 1)
        blocks = np.stack([tables[span][own // size] for span, own in zip(spans[:, 0], read, strict=True)])

        query, key = self._send(ends - len(rows) + rows)[:, :, None], self._send(key_positions)[:, None, :]
        hidden = key > query
        if mask.window:
            hidden |= key <= query - mask.window
        if mask.rule:
            hidden |= ~mask.rule(0, 0, query, key)
        return _Tile(self._send(first_rows + rows), (self._send(blocks), self._send(read % size)), hidden)

    def _send(self, indices: Array) -> Tensor:
        return torch.from_numpy(indices).to(self._cache.blocks.device, torch.int64)


def _pieces(spans: list[Span], window: int | None) -> Iterator[_Piece]:
    row = 0
    for span, (_, start, count, _) in enumerate(spans):
        stop = start + count
        most_rows = max(1, _TILE_SCORES // min(stop, (window or stop) + count))
        for first in range(start, stop, most_rows):
            end = min(stop, first + most_rows)
            first_key = max(0, first - window + 1) if window else 0
            yield _Piece(end - first, end - first_key, span, row, end)
            row += end - first


def _alike(pieces: Iterator[_Piece]) -> list[list[_Piece]]:
    tiles: list[list[_Piece]] = []
    for piece in sorted(pieces):
        if tiles and piece.rows == (shortest := tiles[-1][0]).rows:
            keys = (len(tiles[-1]) + 1) * piece.keys
            pads_little = piece.keys <= 1.5 * shortest.keys + 32
            if pads_little and keys <= _TILE_KEYS and keys * piece.rows <= _TILE_SCORES:
                tiles[-1].append(piece)
                continue
        tiles.append([piece])
    return tiles


def _attend(call: AttentionCall, tile: _Tile, keys: Tensor, values: Tensor) -> Tensor:
    """Axes: piece, row, key, head of keys, query head within its group, and channel."""
    kv_heads = keys.shape[2]
    queries = torch.unflatten(call.queries[tile.rows], 2, (kv_heads, -1)).float()
    scores = torch.einsum("prhgc,pkhc->phgrk", queries * call.scale, keys.float())
    if call.softcap:
        scores.div_(call.softcap).tanh_().mul_(call.softcap)
    weights = scores.masked_fill_(tile.hidden[:, None, None], -torch.inf).softmax(-1)
    if call.sinks is not None:
        weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - call.sinks.view(kv_heads, -1, 1, 1))
    return torch.einsum("phgrk,pkhc->prhgc", weights, values.float()).flatten(2, 3)
