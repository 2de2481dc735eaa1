"""How a step's numbers reach the device: written into pinned memory, then copied without a wait."""

from functools import partial

import numpy as np
import torch

from greenroom.kernels.triton.device import Device
from greenroom.kernels.weights import Array


class Stage:
    """One device buffer of 32-bit words, which each `send` overwrites in its turn among the kernels.

    The copy happens later, so every `send` takes a fresh pinned buffer, until `recycle`.
    """

    def __init__(self, device: Device, size: int, buffers: int) -> None:
        self.words = device.empty((size,), torch.int32).zero_()
        self.used = 0
        self._device = device
        self._pinned = [device.pinned((size,), torch.int32) for _ in range(buffers)]
        self._next = 0

    @property
    def room(self) -> int:
        return len(self.words) - self.used

    def take(self, count: int) -> Array:
        """The next words, to be filled in."""
        if self._next == len(self._pinned):
            self._pinned.append(self._device.pinned(self.words.shape, torch.int32))
        assert count <= self.room
        self.used += count
        return self._pinned[self._next].numpy()[self.used - count : self.used]

    def put(self, values: Array | bytes) -> int:
        """Returns where they will be."""
        flat = np.frombuffer(values, np.int32) if isinstance(values, bytes) else values.ravel()
        self.take(len(flat))[:] = flat
        return self.used - len(flat)

    def send(self) -> None:
        source = self._pinned[self._next][: self.used]
        self._device.submit(partial(self.words[: self.used].copy_, source, non_blocking=True))
        self._next, self.used = self._next + 1, 0

    def recycle(self) -> None:
        """The next sends use the same pinned buffers again. The caller knows each to be copied by then."""
        self._next = 0
