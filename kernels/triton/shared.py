"""What a model and its head's passes have in common. They take turns, so they share scratch memory too."""

from dataclasses import replace

import torch

from greenroom.kernels.backend import Capacity
from greenroom.kernels.draft_ops import Ring
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.triton.attention import Attention, Sparing
from greenroom.kernels.triton.cache import KvCache
from greenroom.kernels.triton.device import Device


class Shared:
    def __init__(self, device: Device, capacity: Capacity, exact: bool) -> None:
        self.device = device
        self.exact = exact
        self.cache = KvCache(device, capacity)
        self._dtype = capacity.activation_dtype
        self._rings: dict[Ring, torch.Tensor] = {}
        self._attentions: dict[tuple[AttentionLayer, Sparing], Attention] = {}

    def ring(self, ring: Ring) -> torch.Tensor:
        if ring not in self._rings:
            shape = (ring.slots, ring.length, ring.width)
            self._rings[ring] = self.device.empty(shape, torch.float32).zero_()
        return self._rings[ring]

    def attention(self, layer: AttentionLayer, sparing: Sparing) -> Attention:
        kind = replace(layer, index=0, scale=0.0)
        if (kind, sparing) not in self._attentions:
            self._attentions[kind, sparing] = Attention(
                self.device, kind, self._dtype, self.cache.dtype, self.exact, sparing
            )
        return self._attentions[kind, sparing]
