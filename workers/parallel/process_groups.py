"""torch.distributed's stores and groups, on a chosen address and apart from its default group.

Left to itself, torch would listen on every interface, or on the address of the machine's name.
"""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed

C10D: Any = distributed  # its stubs lack what is used here


def serve_store(address: str, port: int, timeout_s: float) -> Any:
    """Where a group's ranks meet. With the port 0, its `port` is the one that the system chose."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    return C10D.TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_store(address: str, port: int, timeout_s: float) -> Any:
    return C10D.TCPStore(address, port, timeout=timedelta(seconds=timeout_s))


def open_group(
    store: Any, name: str, *, rank: int, size: int, address: str, device: str, timeout_s: float
) -> Any:
    """Of gloo for the device "cpu", or else of NCCL. Returns once all its ranks have come."""
    own, timeout = C10D.PrefixStore(name, store), timedelta(seconds=timeout_s)
    if device == "cpu":
        options = C10D.ProcessGroupGloo._Options()
        options._devices = [_gloo_device(address)]
        options._threads, options._timeout = 1, timeout
        return C10D.ProcessGroupGloo(own, rank, size, options)
    if address == "127.0.0.1":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    options = C10D.ProcessGroupNCCL.Options()
    options._timeout = timeout
    group = C10D.ProcessGroupNCCL(own, rank, size, options)
    group.allreduce([torch.zeros(1, device=device)]).wait()  # it connects at its first use
    return group


def _gloo_device(address: str) -> Any:
    """Its thread spins for a lock that the sender holds, so it must not take the sender's core on waking."""

    def create() -> Any:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # which that thread inherits
        return C10D.ProcessGroupGloo.create_device(hostname=address)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(create).result()
