"""A window across nodes: ZeroMQ with CURVE, on connections of its own so that bulk never delays control.

A request is a header and, for a write, a frame for each slot. Its answer is an error's text, empty if
all went well, and for a read a frame for each slot. tcp_server.py is the other end.
"""

import itertools
import threading
import time

import msgspec
import numpy as np
import zmq

from greenroom.transport.curve import Curve
from greenroom.transport.messages import StagingInfo
from greenroom.transport.windows.window import closed_error

Socket = zmq.Socket[bytes]

_POLL_MS = 50  # how soon a waiting call notices `close`
_HEADER_BYTES = 64 << 10


class Header(msgspec.Struct, frozen=True, array_like=True):
    memory: str  # its name, since a restarted worker may listen on the same port
    slots: list[int]
    fence: tuple[int, int] | None = None  # a write's epoch, and its number within that


def largest_frame(info: StagingInfo) -> int:
    return info.layout.size + _HEADER_BYTES


class TcpWindow:
    def __init__(self, info: StagingInfo, curve: Curve, timeout_s: float, epoch: int = 0) -> None:
        self._info = info
        self._curve = curve
        self._timeout_s = timeout_s
        self._fences = ((epoch, number) for number in itertools.count())
        self._lock = threading.Lock()
        self._idle: Socket | None = None  # a call takes it, so `close` never touches one that is in use
        self._is_closed = False

    def read(self, slots: list[int]) -> list[memoryview]:
        blocks = [
            block
            for part in self._parts(slots)
            for block in self._ask(Header(self._info.name, slots[part]), [])
        ]
        if [block.nbytes for block in blocks] != [self._info.layout.size] * len(slots):
            raise OSError(f"{self._info.endpoint} did not answer with the blocks that were asked for")
        return blocks

    def buffers(self, slots: list[int]) -> list[memoryview]:
        return [row.data for row in np.empty((len(slots), self._info.layout.size), np.uint8)]

    def commit(self, slots: list[int], buffers: list[memoryview]) -> None:
        for part in self._parts(slots):
            self._ask(Header(self._info.name, slots[part], next(self._fences)), buffers[part])

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if socket := self._idle:
                self._idle = None
                socket.close()

    def _parts(self, slots: list[int]) -> list[slice]:
        step = min(self._info.blocks_at_once, self._info.num_slots)
        return [slice(first, first + step) for first in range(0, len(slots), step)]

    def _ask(self, header: Header, blocks: list[memoryview]) -> list[memoryview]:
        with self._lock:
            if self._is_closed:
                raise closed_error()
            socket, self._idle = self._idle, None
        try:
            if socket is None:
                socket = self._curve.client(zmq.DEALER)
                socket.setsockopt(zmq.MAXMSGSIZE, largest_frame(self._info))
                socket.connect(str(self._info.endpoint))
            socket.send_multipart([msgspec.msgpack.encode(header), *blocks], zmq.NOBLOCK, copy=False)
            error, *answer = self._wait(socket)
            with self._lock:
                if not self._is_closed:
                    self._idle, socket = socket, None
        except zmq.ZMQError as failure:
            raise OSError(f"cannot reach {self._info.endpoint!r}: {failure}") from None
        finally:
            if socket is not None:  # or a late answer would pass for the next request's
                socket.close()
        if error:
            raise OSError(f"{self._info.endpoint} refused: {bytes(error[:200]).decode(errors='replace')!r}")
        return answer

    def _wait(self, socket: Socket) -> list[memoryview]:
        deadline = time.monotonic() + self._timeout_s
        while not socket.poll(_POLL_MS):
            if self._is_closed:
                raise closed_error()
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self._info.endpoint} gave no answer in {self._timeout_s:g} s")
        return [frame.buffer for frame in socket.recv_multipart(copy=False)]
