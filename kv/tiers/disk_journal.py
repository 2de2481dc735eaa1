"""The journal, by which processes that share a folder tell each other what they did to its index.

It can always be made again from the blocks, at the price of the use counts. The caller holds the lock.
"""

import os
import struct
import zlib
from collections.abc import Iterator

import msgspec

from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.disk_folder import Folder, write_all

_NAME = "journal"
_MAGIC = b"GRKVJRN1"
_START = len(_MAGIC) + 16  # a random id follows, new at each rewrite
_FRAME = struct.Struct("<II")  # the length and the CRC of a list of records


class Added(msgspec.Struct, array_like=True, tag=0, gc=False):
    key: BlockKey
    parent: BlockKey | None
    size: int
    cost: float
    uses: int


class Removed(msgspec.Struct, array_like=True, tag=1, gc=False):
    key: BlockKey


class Used(msgspec.Struct, array_like=True, tag=2, gc=False):
    chain: list[BlockKey]
    first: int


Record = Added | Removed | Used
_DECODER = msgspec.msgpack.Decoder(list[Record])


class JournalError(Exception):
    """The message completes "the journal is "."""


class Journal:
    """One process's place in the journal."""

    def __init__(self) -> None:
        self._head = b""
        self.length = 0

    def read(self, folder: Folder) -> tuple[bool, Iterator[Record]]:
        """Whether the records start from an empty index, and those not yet seen, as far as any damage."""
        try:
            fd = folder.open(_NAME)
        except FileNotFoundError:
            raise JournalError("missing") from None
        with os.fdopen(fd, "rb", buffering=0) as file:
            head = file.read(_START)
            if len(head) < _START or not head.startswith(_MAGIC):
                raise JournalError("damaged")
            afresh = head != self._head or os.fstat(fd).st_size < self.length
            start = file.seek(_START if afresh else self.length)
            data = file.readall()
        self._head, self.length = head, start + len(data)
        return afresh, _records(memoryview(data))

    def append(self, folder: Folder, records: list[Record]) -> None:
        frame = _frame(records)
        fd = folder.open(_NAME, os.O_WRONLY | os.O_APPEND)
        try:
            write_all(fd, frame)
        except OSError:
            os.ftruncate(fd, self.length)
            raise
        finally:
            os.close(fd)
        self.length += len(frame)

    def rewrite(self, folder: Folder, records: list[Record]) -> None:
        head, frame = _MAGIC + os.urandom(_START - len(_MAGIC)), _frame(records)
        folder.put(_NAME, head, frame)
        self._head, self.length = head, _START + len(frame)


def _frame(records: list[Record]) -> bytes:
    body = msgspec.msgpack.encode(records)
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def _records(data: memoryview) -> Iterator[Record]:
    while data:
        try:
            length, crc = _FRAME.unpack_from(data)
            body, data = data[_FRAME.size : _FRAME.size + length], data[_FRAME.size + length :]
            if len(body) != length or zlib.crc32(body) != crc:
                raise JournalError("damaged")
            yield from _DECODER.decode(body)
        except (struct.error, msgspec.DecodeError):
            raise JournalError("damaged") from None
