"""Packed matrices kept on disk, so that a restart skips the packing and replicas share one copy.

A file is a header (magic, version, index length), a MessagePack index, and the matrices from the
next 2 MiB boundary on. It is complete before it gets its name, and deleting one is always safe.
"""

import contextlib
import logging
import mmap
import os
import shutil
import struct
import tempfile
import time
from pathlib import Path

import blake3
import msgspec
import numpy as np

from greenroom.kernels.cpu.memory import CACHE_LINE, HUGE_PAGE, reserve
from greenroom.kernels.weights import Array, Packed
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.sizes import round_up

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER_VARIABLE = "GREENROOM_CACHE_DIR"
_HEADER = struct.Struct("<8sIQ")
_MAGIC = b"GRPACKED"
_ABANDONED_AFTER_S = 600  # an unfinished file that nobody has written to for this long


class _Entry(msgspec.Struct, array_like=True):
    format: str
    outputs: int
    inputs: int
    multiplier: float
    start: int
    size: int


class _Index(msgspec.Struct):
    weights_digest: bytes
    size: int
    entries: dict[str, _Entry]


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get(FOLDER_VARIABLE) or Path(home) / "greenroom") / "packed"


def cache_path(checkpoint: Checkpoint, *recipe: object) -> Path:
    """Any write to a weights file changes its ctime, and so this name."""
    stats = [Path(path).stat() for path in sorted({tensor.path for tensor in checkpoint.tensors.values()})]
    files = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    described = msgspec.structs.asdict(checkpoint) | {"config": checkpoint.config.identity()}
    identity = msgspec.msgpack.encode((FORMAT_VERSION, files, described, recipe))
    return cache_folder() / f"{blake3.blake3(identity).hexdigest(16)}.packed"


def read_cache(path: Path, *, mapped: bool) -> tuple[dict[str, Packed], bytes] | None:
    """The matrices by name, and the digest of the weights that they came from."""
    try:
        with path.open("rb") as file:
            magic, version, length = _HEADER.unpack(file.read(_HEADER.size))
            file_size = os.fstat(file.fileno()).st_size
            if (magic, version) != (_MAGIC, FORMAT_VERSION) or length > file_size:
                raise ValueError("its header is wrong")
            index = msgspec.msgpack.decode(file.read(length), type=_Index)
            base = round_up(_HEADER.size + length, HUGE_PAGE)
            if file_size != base + index.size:
                raise ValueError("it has the wrong size")
            if mapped:
                data = _map(file.fileno(), base, index.size)
            else:
                file.seek(base)
                file.readinto((data := reserve(index.size)).data)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, struct.error, msgspec.DecodeError) as error:
        log.warning("Ignoring the packed weights in %s: %s", path, error)
        return None
    with contextlib.suppress(OSError):
        _mark_used(path)
    matrices = {
        name: Packed(e.format, e.outputs, e.inputs, e.multiplier, data[e.start : e.start + e.size])
        for name, e in index.entries.items()
    }
    return matrices, index.weights_digest


def _map(descriptor: int, offset: int, size: int) -> Array:
    region = mmap.mmap(descriptor, size, prot=mmap.PROT_READ, offset=offset)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


def write_cache(path: Path, matrices: dict[str, Packed], weights_digest: bytes, limit: int) -> None:
    """Never raises for want of room or permission: the cache is only a convenience."""
    entries, size = {}, 0
    for name, packed in matrices.items():
        entries[name] = _Entry(
            packed.format, packed.outputs, packed.inputs, packed.multiplier, size, len(packed.data)
        )
        size += round_up(len(packed.data), CACHE_LINE)
    index = msgspec.msgpack.encode(_Index(weights_digest, size, entries))
    base = round_up(_HEADER.size + len(index), HUGE_PAGE)
    if base + size > limit:
        return
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict(path.parent, limit - base - size)
        if shutil.disk_usage(path.parent).free < 2 * size:
            raise OSError("the disk is too full")
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", buffering=4 * HUGE_PAGE) as file:
            file.write((_HEADER.pack(_MAGIC, FORMAT_VERSION, len(index)) + index).ljust(base, b"\0"))
            for packed in matrices.values():
                file.write(packed.data.data)
                file.write(bytes(-len(packed.data) % CACHE_LINE))
            file.flush()
            os.fsync(file.fileno())
            _forget_pages(file.fileno())
            path.unlink(missing_ok=True)
            path.hardlink_to(file.name)
        _mark_used(path)
    except OSError as error:
        log.warning("Could not keep the packed weights in %s: %s", path.parent, error)


def _mark_used(path: Path) -> None:
    """Eviction goes by this time. The kernel's own stamps advance once a tick, so two uses could tie."""
    now = time.time_ns()
    os.utime(path, ns=(now, now))


def _forget_pages(descriptor: int) -> None:
    """Writing leaves small pages in the page cache. Read afresh through a mapping, they can be huge."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _evict(folder: Path, room: int) -> None:
    for partial in folder.glob("*.partial"):
        if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_S:
            partial.unlink(missing_ok=True)
    for path in sorted(folder.glob("*.packed"), key=lambda path: -path.stat().st_mtime):
        room -= path.stat().st_size
        if room < 0:
            path.unlink(missing_ok=True)
