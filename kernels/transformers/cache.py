"""The paged cache, as one tensor of blocks in the order "rows" of spec/block_layout.py."""

from collections.abc import Sequence

import torch
from torch import Tensor

from greenroom.kernels.backend import Capacity
from greenroom.kernels.placing import Places
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.cache_shape import Store
from greenroom.spec.sizes import round_up

Slots = tuple[Tensor, Tensor]  # for each of some tokens: its block, and its place in that block


class PagedCache:
    """A layer is one of the model's calls to attention, counted from the start of its forward pass."""

    def __init__(self, stores: Sequence[Store], capacity: Capacity, device: torch.device) -> None:
        places = Places(capacity)
        self.groups = [places.of(store).group for store in stores]  # by layer
        self.layout = places.layout("rows")
        self.blocks = torch.empty((capacity.num_blocks, self.layout.size), dtype=torch.uint8, device=device)
        self._layers = []  # [block][token][keys, values][head][channel]
        for store in stores:
            start, size = places.of(store).offset, store.block_bytes(capacity.block_size, capacity.kv_dtype)
            numbers = self.blocks[:, start : start + size].view(getattr(torch, capacity.kv_dtype))
            shape = (-1, 2, store.vectors // 2, capacity.block_size, round_up(store.width, PAGE_TOKENS))
            self._layers.append(numbers.view(shape).permute(0, 3, 1, 2, 4))

    def write(self, layer: int, slots: Slots, keys: Tensor, values: Tensor) -> None:
        for side, heads in enumerate((keys, values)):
            memory = self._layers[layer][:, :, side, :, : heads.shape[-1]]
            memory[slots] = heads.to(memory.dtype)

    def read(self, layer: int, slots: Slots, key_width: int, value_width: int) -> tuple[Tensor, Tensor]:
        memory = self._layers[layer]
        return memory[:, :, 0, :, :key_width][slots], memory[:, :, 1, :, :value_width][slots]
