"""The torch.distributed group of a trainer and a server. It carries tensors' bytes, and no object."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed

C10D: Any = distributed  # its stubs lack what builds a group on a chosen address
ARRIVED = "greenroom/arrived"  # a key that the server sets as soon as it has reached the store


class Group:
    """It stands apart from the default group, which a trainer may use for itself."""

    def __init__(self, store: Any, rank: int, size: int, backend: str, device: str, timeout_s: float) -> None:
        """Returns once all its ranks have come."""
        self.device = device
        self._timeout = timeout = timedelta(seconds=timeout_s)
        own, address = C10D.PrefixStore("greenroom", store), _address_towards(store.host, store.port)
        if backend == "gloo":
            options = C10D.ProcessGroupGloo._Options()
            # Left to itself, torch would listen on the address of the machine's name.
            options._devices = [C10D.ProcessGroupGloo.create_device(hostname=address)]
            options._threads, options._timeout = 1, timeout
            self._group = C10D.ProcessGroupGloo(own, rank, size, options)
        else:
            if address == "127.0.0.1":
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = C10D.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group = C10D.ProcessGroupNCCL(own, rank, size, options)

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
