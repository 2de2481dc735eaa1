"""The stores, and what each type of cache keeps of a vector. The channels are the last axis."""

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.draft_ops import Ring
from greenroom.spec.block_layout import KV_SCALE_BYTES
from greenroom.spec.cache_shape import Store

_FLOAT32 = torch.finfo(torch.float32)


class ReferenceCache:
    """Each store has a tensor of its own, of which only the blocks that it is given are ever touched."""

    def __init__(self, capacity: Capacity) -> None:
        self.block_size = capacity.block_size
        self._capacity = capacity
        self._stores: dict[Store, Tensor] = {}
        self._rings: dict[Ring, Tensor] = {}

    def ring(self, ring: Ring) -> Tensor:
        if ring not in self._rings:  # NumPy's zeros take no memory until they are touched
            self._rings[ring] = torch.from_numpy(np.zeros((ring.slots, ring.length, ring.width), np.float32))
        return self._rings[ring]

    def write(self, store: Store, sequence: SequenceState, first: int, entries: Tensor) -> None:
        """`entries` is [entry][vector][channel], and `first` counts entries from the sequence's start."""
        memory, places = self._find(store, sequence, first, first + len(entries))
        memory[places] = narrow(entries, memory.dtype)

    def write_rows(self, store: Store, sequence: SequenceState, start: int, rows: Tensor) -> None:
        """Of the rows from position `start` on, those that make an entry."""
        own = rows[(-1 - store.shift - start) % store.every :: store.every]
        self.write(store, sequence, store.entries_before(start), own)

    def read(self, store: Store, sequence: SequenceState, first: int, end: int) -> Tensor:
        memory, places = self._find(store, sequence, first, end)
        return widen(memory[places])

    def _find(self, store: Store, sequence: SequenceState, first: int, end: int) -> tuple[Tensor, Tensor]:
        capacity, each = self._capacity, store.entries(self.block_size)
        if store not in self._stores:
            shape = (capacity.num_blocks * each, store.vectors, store.width)
            self._stores[store] = empty_cache(shape, store.dtype or capacity.kv_dtype)
        table, indices = sequence.block_tables[capacity.group(store)], torch.arange(first, end)
        return self._stores[store], torch.tensor(table.tolist())[indices // each] * each + indices % each


def empty_cache(shape: tuple[int, ...], kv_dtype: str) -> Tensor:
    dtype = torch.float8_e4m3fn if kv_dtype == "fp8" else getattr(torch, kv_dtype)
    return torch.empty((*shape[:-1], shape[-1] + KV_SCALE_BYTES.get(kv_dtype, 0)), dtype=dtype)


def narrow(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """An int8 head is its codes, and then the bytes of their scale."""
    if dtype == torch.int8:
        scales = heads.abs().amax(-1, keepdim=True).clamp(max=_FLOAT32.max) / 127
        codes = (heads / scales.clamp(min=_FLOAT32.tiny)).clamp(-127, 127).round()
        return torch.cat([codes.to(dtype), scales.view(dtype)], dim=-1)
    largest = torch.finfo(dtype).max if dtype == torch.float8_e4m3fn else torch.inf
    return heads.clamp(-largest, largest).to(dtype)


def widen(stored: Tensor) -> Tensor:
    if stored.dtype == torch.int8:
        codes, scales = stored.tensor_split([-KV_SCALE_BYTES["int8"]], dim=-1)
        return codes * scales.flatten().clone().view(torch.float32).view(*codes.shape[:-1], 1)
    return stored.float()
