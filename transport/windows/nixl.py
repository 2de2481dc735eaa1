"""A window through NIXL, whose UCX back end uses RDMA where there is any. It needs the extra `nixl`.

It only reads, since nothing could fence a one-sided write. It calls the library's bindings: the wrapper
around them has a thread that spins while idle, and unpickles descriptors, which are built here from numbers.
"""

import importlib
import os
import secrets
import socket
import threading
import time
from typing import Any

import numpy as np
import psutil

from greenroom.spec.errors import SetupError
from greenroom.transport.messages import NixlInfo, StagingInfo
from greenroom.transport.staging import Staging, check_slots
from greenroom.transport.windows.window import closed_error

_PACKAGES = ("nixl_cu12", "nixl_cu13")  # neither needs CUDA for host memory
_IDLE_US = 100_000  # the longest sleep of an agent's thread, which traffic ends at once
_FIRST_POLL_S, _SLOWEST_POLL_S = 0.0002, 0.02


def load_nixl() -> Any:
    failures = []
    for package in _PACKAGES:
        try:
            return importlib.import_module(f"{package}._bindings")
        except ImportError as error:
            failures.append(error)
    raise SetupError(
        f"--kv-transfer nixl needs the NIXL library: {failures[0]}.", 'Install it with pip install ".[nixl]".'
    )


def confine_ucx(address: str) -> None:
    """UCX trusts whoever connects, and would listen on every interface. An operator's own choice stands."""
    if "UCX_NET_DEVICES" in os.environ:
        return
    for interface, entries in psutil.net_if_addrs().items():
        if any(e.address == address for e in entries if e.family in (socket.AF_INET, socket.AF_INET6)):
            os.environ["UCX_NET_DEVICES"] = interface
            return
    raise SetupError(
        f"No network interface has the address {address}, so NIXL has none to listen on.",
        "Name one in the environment variable UCX_NET_DEVICES.",
    )


class Agent:
    """A NIXL agent with one registered memory. Dropping it ends its transfers, and then frees the memory."""

    def __init__(self, memory: memoryview) -> None:
        self.nixl = nixl = load_nixl()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay, config.useListenThread = True, _IDLE_US, False
        self.memory = memory
        self.address = np.frombuffer(memory, np.uint8).ctypes.data
        self.native = nixl.nixlAgent(f"greenroom-{secrets.token_hex(8)}", config)
        backend = self.native.createBackend("UCX", {})
        whole = nixl.nixlRegDList(nixl.DRAM_SEG, [(self.address, memory.nbytes, 0, "")])
        self.native.registerMem(whole, [backend])

    def __del__(self) -> None:
        self.native = None


class NixlServer:
    """It serves for as long as it is kept."""

    def __init__(self, staging: Staging) -> None:
        try:
            self._agent = Agent(staging.memory)
        except SetupError:
            raise
        except Exception as error:  # the library's errors have no common base
            raise SetupError(
                f"NIXL cannot start: {error}.",
                "Check UCX_NET_DEVICES and UCX_TLS, or use --kv-transfer auto.",
            ) from None
        self.info = NixlInfo(self._agent.native.getLocalMD(), self._agent.address)


class NixlWindow:
    """It has an agent and a buffer of its own, and gives up both at its first failure."""

    def __init__(self, info: StagingInfo, timeout_s: float) -> None:
        if info.nixl is None:
            raise OSError("that engine was started without --kv-transfer nixl")
        self._info = info
        self._remote = info.nixl
        self._timeout_s = timeout_s
        self._agent: Agent | None = None
        self._lender = b""
        self._is_closed = False
        self._lock = threading.Lock()

    def read(self, slots: list[int]) -> list[memoryview]:
        check_slots(self._info, slots)
        size = self._info.layout.size
        try:
            agent = self._agent_for(len(slots))
            self._transfer(agent, slots)
        except Exception as error:  # the library's errors have no common base
            self.close()
            raise OSError(f"NIXL: {error}") from None
        return [agent.memory[index * size : (index + 1) * size] for index in range(len(slots))]

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._agent = True, None

    def _agent_for(self, num_blocks: int) -> Agent:
        info, agent = self._info, self._agent
        if not self._is_closed and (agent is None or agent.memory.nbytes < num_blocks * info.layout.size):
            room = max(num_blocks, min(info.blocks_at_once, info.num_slots))
            agent = Agent(np.empty(room * info.layout.size, np.uint8).data)
            self._lender = agent.native.loadRemoteMD(self._remote.agent)
        with self._lock:
            if self._is_closed or agent is None:
                raise closed_error()
            self._agent = agent
        return agent

    def _transfer(self, agent: Agent, slots: list[int]) -> None:
        nixl, size = agent.nixl, self._info.layout.size
        here, there = (
            nixl.nixlXferDList(nixl.DRAM_SEG, [(address + place * size, size, 0) for place in places])
            for address, places in ((agent.address, range(len(slots))), (self._remote.address, slots))
        )
        began = time.monotonic()
        request = agent.native.createXferReq(nixl.NIXL_READ, here, there, self._lender, b"", [])
        try:
            status = agent.native.postXferReq(request, b"")
            while status == nixl.NIXL_IN_PROG:
                if self._is_closed:
                    raise closed_error()
                if (waited_s := time.monotonic() - began) > self._timeout_s:
                    raise TimeoutError(f"no answer in {self._timeout_s:g} s")
                time.sleep(min(_FIRST_POLL_S + waited_s / 10, _SLOWEST_POLL_S))
                status = agent.native.getXferStatus(request)
        finally:
            agent.native.releaseXferReq(request)
        if status != nixl.NIXL_SUCCESS:
            raise OSError(str(status))
