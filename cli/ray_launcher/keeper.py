"""The Ray actor. It holds a bundle, and runs one of our nodes there as a child that cannot outlive it."""

import os
import socket
import subprocess
import sys
from importlib import metadata

import msgspec
import ray

from greenroom.cli.ray_launcher.job import Job, Place
from greenroom.cli.ray_launcher.ports import hold_port

_LOG_BYTES = 1 << 16


class Keeper:
    """`read_log` blocks, so the actor needs a second thread."""

    def __init__(self) -> None:
        self._lifeline, self._their_end = socket.socketpair()
        self._process: subprocess.Popen[bytes] | None = None

    def place(self) -> bytes:
        self._port, address = hold_port()
        machine, gpus = ray.get_runtime_context().get_node_id(), list(map(str, ray.get_gpu_ids()))
        return msgspec.msgpack.encode(Place(machine, address, gpus, metadata.version("greenroom")))

    def start(self, job: bytes) -> None:
        gpus, descriptor = msgspec.msgpack.decode(job, type=Job).gpus, self._their_end.fileno()
        with self._their_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "greenroom.cli.ray_launcher.node_main", str(descriptor)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[descriptor],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)},
            )
        self._lifeline.sendall(len(job).to_bytes(8) + job)

    def read_log(self) -> bytes:
        """Empty once the node and its hosts have ended."""
        assert self._process and self._process.stdout
        return os.read(self._process.stdout.fileno(), _LOG_BYTES)

    def ending(self) -> tuple[int, str]:
        """Its exit status, and the setup error that it reported, if any."""
        assert self._process
        with self._lifeline.makefile("rb") as words:
            return self._process.wait(), words.read().decode(errors="replace")

    def terminate(self) -> None:
        if self._process:
            self._process.terminate()
