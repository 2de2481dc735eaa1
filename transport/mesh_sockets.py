"""The mesh's TCP sockets, which also report what happens to their connections."""

import itertools
import socket as sockets
import sys
from collections.abc import Callable

import zmq

from greenroom.spec.errors import SetupError
from greenroom.transport import links
from greenroom.transport.curve import Curve
from greenroom.transport.reading import Reader

# Another key fails to decrypt. The right public key with another secret is refused by the authenticator.
WRONG_KEY = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_CONNECT_TIMEOUT_MS = 3000  # or TCP's own retries would grow to minutes during a partition
_KEEPALIVE_S = 30
_LAST_WORD_MS = 1000
_monitor_numbers = itertools.count()


class _Monitor:
    def __init__(self, socket: "zmq.Socket[bytes]", events: int, report: Callable[[int], None]) -> None:
        self._socket = socket
        address = f"inproc://monitor-{next(_monitor_numbers)}"
        socket.monitor(address, events)
        pair = socket.context.socket(zmq.PAIR)
        pair.setsockopt(zmq.RCVHWM, 0)  # ZeroMQ's own thread would wait for room
        pair.connect(address)

        def take(frame: bytes) -> None:
            pair.recv()  # the second part, an endpoint
            report(int.from_bytes(frame[:2], sys.byteorder))

        self._reader = Reader(pair, take)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._reader.close()


class Inbox:
    """Where every other node's frames arrive."""

    def __init__(
        self, curve: Curve, address: str, take: Callable[[bytes], None], refused: Callable[[], None]
    ) -> None:
        socket = curve.server(zmq.PULL)
        socket.setsockopt(zmq.MAXMSGSIZE, links.MAX_MESSAGE_BYTES)
        socket.setsockopt(zmq.IPV6, address.startswith("["))
        socket.setsockopt(zmq.TCP_KEEPALIVE, 1)  # it never writes, so nothing else finds a dead connection
        socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, _KEEPALIVE_S)
        self._monitor = _Monitor(socket, WRONG_KEY, lambda event: refused())
        self._reader = Reader(socket, take)
        host, _, port = address.rpartition(":")
        try:
            socket.bind(f"tcp://{host if host.startswith('[') else sockets.gethostbyname(host)}:{port}")
        except (zmq.ZMQError, OSError, UnicodeError) as error:
            self.close()
            reason = zmq.strerror(error.errno or 0) if isinstance(error, zmq.ZMQError) else error
            raise SetupError(
                f"Cannot listen for other nodes on {address}: {reason}.",
                "Give this node a free port on an address of this machine, in the topology or with --listen.",
            ) from None

    def close(self) -> None:
        self._monitor.close()
        self._reader.close()


class Outbox:
    """The way to one node's inbox. It connects, and reconnects, in the background."""

    def __init__(self, curve: Curve, address: str, report: Callable[[int], None]) -> None:
        self._socket = _client(curve, address)
        events = WRONG_KEY | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_DISCONNECTED
        self._monitor = _Monitor(self._socket, events, report)
        _connect(self._socket, address)

    def send(self, frame: bytes) -> bool:
        """Never blocks. False if the queue is full."""
        return _send(self._socket, frame)

    def close(self) -> None:
        """Drops what is still queued."""
        self._monitor.close()
        self._socket.close()


def send_once(curve: Curve, address: str, frame: bytes) -> None:
    """To a node that gets no link."""
    socket = _client(curve, address)
    _connect(socket, address)
    _send(socket, frame)
    socket.close(linger=_LAST_WORD_MS)


def _client(curve: Curve, address: str) -> "zmq.Socket[bytes]":
    socket = curve.client(zmq.PUSH)
    socket.setsockopt(zmq.IPV6, address.startswith("["))  # a name means IPv4, at both ends
    socket.setsockopt(zmq.SNDHWM, links.MAX_QUEUED_MESSAGES)
    socket.setsockopt(zmq.MAXMSGSIZE, 1 << 16)  # nothing but the handshake comes this way
    socket.setsockopt(zmq.CONNECT_TIMEOUT, _CONNECT_TIMEOUT_MS)
    return socket


def _connect(socket: "zmq.Socket[bytes]", address: str) -> None:
    try:
        socket.connect(f"tcp://{address}")
    except zmq.ZMQError as error:
        if error.errno != zmq.EINVAL:  # an address that cannot be is one that never answers
            raise


def _send(socket: "zmq.Socket[bytes]", frame: bytes) -> bool:
    try:
        socket.send(frame, zmq.NOBLOCK)
    except zmq.Again:
        return False
    return True
