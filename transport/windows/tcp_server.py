"""Serves a worker's staging memory to other nodes, on a thread of its own. tcp.py has the protocol."""

import logging
import socket
import threading

import msgspec
import zmq

from greenroom.spec.errors import SetupError
from greenroom.transport.curve import Curve
from greenroom.transport.staging import Staging
from greenroom.transport.windows.tcp import Header, largest_frame

log = logging.getLogger(__name__)

_MOST_QUEUED = 4  # messages on one connection, whose client waits for each answer
_KEEPALIVE_S = 30  # so that a vanished node's connections end


def resolve(host: str) -> str:
    return str(socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)[0][4][0])


class TcpServer:
    """It serves for as long as the process lives."""

    def __init__(self, staging: Staging, curve: Curve, host: str, port: int | None) -> None:
        self._staging = staging
        self._fence = (-1, -1)  # of the latest write
        self._socket = curve.server(zmq.ROUTER)
        self._socket.setsockopt(zmq.MAXMSGSIZE, largest_frame(staging.info))
        self._socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
        self._socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, _KEEPALIVE_S)
        self._socket.set_hwm(_MOST_QUEUED)
        try:
            number = resolve(host)  # ZeroMQ binds no host names
            self._socket.setsockopt(zmq.IPV6, ":" in number)
            self._socket.bind(f"tcp://{f'[{number}]' if ':' in number else number}:{port or '*'}")
        except (OSError, zmq.ZMQError) as error:
            self._socket.close()
            raise SetupError(
                f"Cannot serve KV blocks on {host}:{port or 'any port'}: {error}.",
                "Give this host a free `kv_port`, and its node an address of this machine.",
            ) from None
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        threading.Thread(target=self._serve, name="kv-server", daemon=True).start()

    def _serve(self) -> None:
        while True:
            client, header, *blocks = self._socket.recv_multipart(copy=False)
            answer: list[bytes | memoryview]
            try:
                answer = [b"", *self._answer(msgspec.msgpack.decode(header.buffer, type=Header), blocks)]
            except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
                log.warning("Refused a request for KV blocks: %r", str(error))
                answer = [str(error).encode()]
            # It never blocks: a ROUTER drops what a client does not read.
            self._socket.send_multipart([client, *answer], copy=False)

    def _answer(self, header: Header, blocks: list[zmq.Frame]) -> list[memoryview]:
        info = self._staging.info
        if header.memory != info.name:
            raise OSError("that memory belonged to an earlier worker")
        if len(header.slots) > min(info.blocks_at_once, info.num_slots):
            raise OSError("too many slots at once")
        views = self._staging.views(header.slots)
        if header.fence is None:
            return views
        if [len(block) for block in blocks] != [info.layout.size] * len(views):
            raise OSError("the frames are not one block for each slot")
        # A slot is used only after a write to it is answered, and that write shuts out all earlier ones.
        if header.fence <= self._fence:
            raise OSError("a later write has overtaken this one")
        self._fence = header.fence
        for view, block in zip(views, blocks, strict=True):
            view[:] = block.buffer
        return []
