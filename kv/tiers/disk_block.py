"""A block's file: a header of 128 bytes, then the data. docs/kv-disk.md has the layout, which is fixed."""

import contextlib
import errno
import os
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from blake3 import blake3

from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.disk_folder import VERSION, Folder
from greenroom.kv.tiers.tier import Block
from greenroom.spec.sizes import round_up

_MAGIC = b"GRKVBLCK"
_FIELDS = struct.Struct("<8sI32s32sQd")  # magic, version, key, parent, size, cost
_DIGEST_AT = _FIELDS.size + 4  # after a CRC, which lets an index be rebuilt without reading the data
HEADER_BYTES = _DIGEST_AT + 32
_NO_PARENT = bytes(32)
_NOT_THE_FILES_FAULT = (errno.ENOENT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class DamageError(Exception):
    """The file is not the block that its name says. The message completes "the block is damaged: "."""


class Header(NamedTuple):
    parent: BlockKey | None
    size: int
    cost: float


def footprint(size: int) -> int:
    """What a block counts for against the capacity: files take whole pages."""
    return round_up(HEADER_BYTES + size, 4096)


def write_block(folder: Folder, block: Block) -> None:
    fields = _FIELDS.pack(_MAGIC, VERSION, block.key, block.parent or _NO_PARENT, len(block.data), block.cost)
    head = fields + _crc(fields)
    folder.put(block.key.hex(), head + _digest(head, block.data), block.data)


def open_block(folder: Folder, key: BlockKey) -> int:
    with _errors_as_damage():
        return folder.open(key.hex())


def read_into(fd: int, key: BlockKey, target: memoryview) -> None:
    """The checksum is taken of the target itself, so what was checked is what is used."""
    head, beyond = bytearray(HEADER_BYTES), bytearray(1)
    with _errors_as_damage():
        length = os.preadv(fd, [head, target, beyond], 0)
    size = _parse(bytes(head[:length]), key).size
    if size != target.nbytes:
        raise DamageError(f"it holds {size} bytes where {target.nbytes} are wanted")
    _check_length(length, size)
    if _digest(bytes(head[:_DIGEST_AT]), target.cast("B")) != head[_DIGEST_AT:]:
        raise DamageError("its checksum is wrong")


def inspect(folder: Folder, key: BlockKey, whole: bool) -> Header:
    """Checks the header and the length, and if `whole` the data too."""
    fd = open_block(folder, key)
    try:
        with _errors_as_damage():
            header = _parse(os.pread(fd, HEADER_BYTES, 0), key)
        _check_length(os.fstat(fd).st_size, header.size)
        if whole:
            read_into(fd, key, memoryview(bytearray(header.size)))
        return header
    finally:
        os.close(fd)


def _parse(head: bytes, key: BlockKey) -> Header:
    if len(head) < HEADER_BYTES:
        raise DamageError("it is truncated")
    magic, version, named, parent, size, cost = _FIELDS.unpack_from(head)
    if (magic, version) != (_MAGIC, VERSION):
        raise DamageError(f"it is not a version {VERSION} block")
    if _crc(head[: _FIELDS.size]) != head[_FIELDS.size : _DIGEST_AT]:
        raise DamageError("its header's checksum is wrong")
    if named != key:
        raise DamageError("it holds another key's block")
    return Header(None if parent == _NO_PARENT else parent, size, cost)


def _check_length(length: int, size: int) -> None:
    if length != HEADER_BYTES + size:
        raise DamageError("it is truncated" if length < HEADER_BYTES + size else "it is too long")


def _crc(fields: bytes) -> bytes:
    return zlib.crc32(fields).to_bytes(4, "little")


def _digest(head: bytes, data: bytes | memoryview) -> bytes:
    hasher = blake3(head)
    hasher.update(data)
    return hasher.digest()


@contextlib.contextmanager
def _errors_as_damage() -> Iterator[None]:
    """One bad sector must cost one block, not the tier."""
    try:
        yield
    except OSError as error:
        if error.errno in _NOT_THE_FILES_FAULT:
            raise
        raise DamageError(f"it cannot be read ({error.strerror})") from None
