"""The torch.distributed group of a trainer and a server. It carries tensors' bytes, and no object."""

import socket
from datetime import timedelta
from typing import Any

import torch

from greenroom.workers.parallel.process_groups import C10D, open_group

ARRIVED = "greenroom/arrived"  # a key that the server sets as soon as it has reached the store


class Group:
    """It stands apart from the default group, which a trainer may use for itself."""

    def __init__(self, store: Any, rank: int, size: int, device: str, timeout_s: float) -> None:
        """Of gloo for the device "cpu", or else of NCCL. Returns once all its ranks have come."""
        self.device = device
        self._timeout = timedelta(seconds=timeout_s)
        address = _address_towards(store.host, store.port)
        self._group = open_group(
            store, "greenroom", rank=rank, size=size, address=address, device=device, timeout_s=timeout_s
        )

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """The tensor is contiguous and on `device`. It goes as bytes, as no library has every type."""
        options = C10D.BroadcastOptions()
        options.rootRank, options.timeout = source, self._timeout
        self._group.broadcast([as_bytes(tensor)], options).wait(self._timeout)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _address_towards(host: str, port: int) -> str:
    family, _, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # which sends nothing
        return str(probe.getsockname()[0])
