"""What outlasts a step, and is shared by a model and its head's passes: the blocks and the rings."""

from types import ModuleType
from typing import Any

import numpy as np

from greenroom.kernels.backend import Capacity
from greenroom.kernels.cpu.memory import reserve
from greenroom.kernels.draft_ops import Ring
from greenroom.kernels.placing import Places
from greenroom.kernels.weights import Array
from greenroom.spec.cache_shape import Store


class CpuCache:
    blocks: Array  # [block, byte], once allocated

    def __init__(self, native: ModuleType, capacity: Capacity) -> None:
        self.places = Places(capacity)
        self._native = native
        self._num_blocks = capacity.num_blocks
        self._memory = native.CacheMemory(capacity.num_blocks, capacity.block_size)
        self._rings: dict[Ring, Array] = {}

    def store(self, store: Store) -> Any:
        group, offset, dtype = self.places.of(store)
        kind = self._native.KvType[dtype]
        return self._native.Store(self._memory, group, offset, kind, store.every or 1, store.shift)

    def ring(self, ring: Ring) -> Array:
        if ring not in self._rings:
            memory = reserve(4 * ring.slots * ring.length * ring.width)
            self._rings[ring] = memory.view(np.float32).reshape(ring.slots, ring.length, ring.width)
        return self._rings[ring]

    def allocate(self) -> None:
        """A block's size is known once every pass is recorded."""
        size = self.places.block_bytes
        self.blocks = reserve(self._num_blocks * size).reshape(self._num_blocks, size)
        self._memory.bind(self.blocks, size)
