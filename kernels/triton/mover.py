"""Moves blocks between the cache and the host, in the steps' own queue, so the host never waits there."""

from collections.abc import Callable
from functools import partial

import torch

from greenroom.kernels.triton.cache import KvCache
from greenroom.kernels.triton.device import Device
from greenroom.kernels.weights import Array

_BUFFER_BYTES, _MOST_BLOCKS = 32 << 20, 64


class BlockMover:
    def __init__(self, device: Device, cache: KvCache) -> None:
        count = min(_MOST_BLOCKS, max(1, _BUFFER_BYTES // cache.block_bytes))
        self._device = device
        self._cache = cache
        self._ids = device.empty((count,), torch.int32).zero_()
        self._buffer = device.empty((count, cache.block_bytes), torch.uint8)

    def warm_up(self) -> None:
        moves = (self._cache.gather, self._cache.scatter)
        self._device.warm_up([partial(move, self._ids[:1], self._buffer[:1]) for move in moves])

    def export_blocks(self, blocks: list[int], targets: list[Array]) -> Callable[[], None]:
        data = self._device.pinned((len(blocks), self._cache.block_bytes), torch.uint8)
        for ids, part in self._parts(blocks, data):
            buffer = self._buffer[: len(ids)]
            self._device.submit(partial(self._cache.gather, self._send_ids(ids), buffer))
            self._device.submit(partial(part.copy_, buffer, non_blocking=True))
        copied = self._device.event()

        def finish() -> None:
            copied.synchronize()
            for target, row in zip(targets, data.numpy(), strict=True):
                target[:] = row

        return finish

    def import_blocks(self, blocks: list[int], sources: list[Array]) -> None:
        # torch does not hand out pinned memory again until the copies that read it have run.
        data = self._device.pinned((len(blocks), self._cache.block_bytes), torch.uint8)
        for source, row in zip(sources, data.numpy(), strict=True):
            row[:] = source
        for ids, part in self._parts(blocks, data):
            buffer = self._buffer[: len(ids)]
            self._device.submit(partial(buffer.copy_, part, non_blocking=True))
            self._device.submit(partial(self._cache.scatter, self._send_ids(ids), buffer))

    def _parts(self, blocks: list[int], data: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if not all(0 <= block < self._cache.num_blocks for block in blocks):
            raise IndexError("a block is outside the cache")
        ids = self._device.pinned((len(blocks),), torch.int32)
        ids.numpy()[:] = blocks
        return list(zip(torch.split(ids, len(self._ids)), torch.split(data, len(self._ids)), strict=True))

    def _send_ids(self, ids: torch.Tensor) -> torch.Tensor:
        self._device.submit(partial(self._ids[: len(ids)].copy_, ids, non_blocking=True))
        return self._ids[: len(ids)]
