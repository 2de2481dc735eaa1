"""Reading a ZeroMQ socket from the event loop."""

import asyncio
from collections.abc import Callable
from typing import cast

import msgspec
import zmq

MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)  # what decoding a bad frame raises
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_FRAMES_A_TURN = 1000  # so that a flood cannot starve the timers


class Reader:
    """Gives `take` each frame that arrives, until it is closed. It owns the socket."""

    def __init__(self, socket: "zmq.Socket[bytes]", take: Callable[[bytes], None]) -> None:
        self._socket = socket
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.fileno(), self._read)
        self._loop.call_soon(self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _read(self) -> None:
        # The descriptor signals an edge, so the socket must be read until it is empty.
        for _ in range(_FRAMES_A_TURN):
            if self._socket.closed or not cast(int, self._socket.get(_EVENTS)) & _READABLE:
                return
            self._take(self._socket.recv())
        self._loop.call_soon(self._read)
