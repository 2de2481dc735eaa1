"""Moves KV blocks into and out of all of an engine's ranks at once. kv/shards.py says who has what."""

from typing import TYPE_CHECKING

import numpy as np

from greenroom.kernels.backend import BlockMover
from greenroom.kernels.weights import Array
from greenroom.kv.shards import Shards
from greenroom.spec.block_layout import BlockLayout

if TYPE_CHECKING:
    from greenroom.workers.parallel.collectives import Collectives


class SharedMover:
    """On rank 0 it is a BlockMover of whole blocks. Every other rank must then `follow` each move."""

    def __init__(self, own: BlockMover, shards: Shards, rank: int, group: "Collectives") -> None:
        assert own.block_layout.size == shards.sizes[rank], "the model and its plan divide the cache alike"
        self._own = own
        self._shards = shards
        self._rank = rank
        self._group = group

    @property
    def block_layout(self) -> BlockLayout:
        return self._shards.layout

    def export_blocks(self, blocks: list[int], targets: list[Array]) -> None:
        for rank in self._shards.sources:
            if rank:
                self._group.receive(parts := self._room(rank, blocks), rank)
            else:
                parts = self._export(blocks)
            for part, whole in zip(parts, targets, strict=True):
                self._shards.copy(rank, part, whole, to_whole=True)

    def import_blocks(self, blocks: list[int], sources: list[Array]) -> None:
        for rank in reversed(range(len(self._shards.sizes))):  # the first stage needs them first
            parts = self._room(rank, blocks)
            for part, whole in zip(parts, sources, strict=True):
                self._shards.copy(rank, part, whole, to_whole=False)
            if rank:
                self._group.send(parts, rank)
            else:
                self._own.import_blocks(blocks, list(parts))

    def follow(self, blocks: list[int], to_cache: bool) -> None:
        if to_cache:
            self._group.receive(parts := self._room(self._rank, blocks), 0)
            self._own.import_blocks(blocks, list(parts))
        elif self._rank in self._shards.sources:
            self._group.send(self._export(blocks), 0)

    def _room(self, rank: int, blocks: list[int]) -> Array:
        return np.zeros((len(blocks), self._shards.sizes[rank]), np.uint8)

    def _export(self, blocks: list[int]) -> Array:
        parts = self._room(self._rank, blocks)
        if wait := self._own.export_blocks(blocks, list(parts)):
            wait()
        return parts
