"""The disk tier's folder: its privacy, its lock, and the files in it that are ours."""

import contextlib
import fcntl
import os
import re
import shlex
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.tier import TierError
from greenroom.spec.errors import SetupError

VERSION = 1
SUBFOLDER_PREFIX = "greenroom-kv-v"
SUBFOLDER = f"{SUBFOLDER_PREFIX}{VERSION}"
INCOMING = "incoming"  # only the lock's holder writes, so one temporary name is enough
_LOCK = "lock"
_BLOCK_NAME = re.compile("[0-9a-f]{64}")
_MOST_RESERVE = 10**9


class Folder:
    """This version's subfolder, open. Names resolve against the descriptor that was checked, so a folder
    that is swapped or deleted meanwhile is never taken for it.
    """

    def __init__(self, root: Path, create: bool = False) -> None:
        self.path = root / SUBFOLDER
        if create:
            with contextlib.suppress(FileExistsError):
                root.mkdir(0o700, parents=True)
        outer = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _require_private(root, os.fstat(outer), forbidden=0o022)
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(SUBFOLDER, 0o700, dir_fd=outer)
            _require_private(self.path, os.lstat(SUBFOLDER, dir_fd=outer), forbidden=0o077)
            self._fd = os.open(SUBFOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=outer)
        finally:
            os.close(outer)

    def __enter__(self) -> "Folder":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        # O_NONBLOCK: a pipe under one of our names must not hang us.
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._fd)

    def stat(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(name, dir_fd=self._fd)
        except FileNotFoundError:
            return None

    def unlink(self, name: str) -> bool:
        try:
            os.unlink(name, dir_fd=self._fd)
        except (FileNotFoundError, IsADirectoryError):
            return False
        return True

    def put(self, name: str, *parts: bytes) -> None:
        """The file appears whole or not at all. There is no fsync: checksums catch what a power cut tears."""
        fd = self.open(INCOMING, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        try:
            try:
                for part in parts:
                    write_all(fd, part)
            finally:
                os.close(fd)
            os.rename(INCOMING, name, src_dir_fd=self._fd, dst_dir_fd=self._fd)
        except BaseException:
            self.unlink(INCOMING)
            raise

    def block_keys(self) -> set[BlockKey]:
        with os.scandir(self._fd) as entries:
            return {
                bytes.fromhex(entry.name)
                for entry in entries
                if _BLOCK_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)
            }

    def room(self) -> int:
        """How much more may be written, leaving a twentieth of the disk free, or 1 GB if that is less."""
        disk = os.fstatvfs(self._fd)
        if not disk.f_blocks:  # the file system does not say
            return 2**63
        reserve = min(disk.f_blocks * disk.f_frsize // 20, _MOST_RESERVE)
        return max(0, disk.f_bavail * disk.f_frsize - reserve)

    @contextlib.contextmanager
    def locked(self, wait_s: float) -> Iterator[int]:
        """Yields the lock file's descriptor. The kernel frees the lock of a process that dies."""
        deadline = time.monotonic() + wait_s
        fd = self.open(_LOCK, os.O_RDWR | os.O_CREAT)
        try:
            while not _try_lock(fd, fcntl.LOCK_EX):  # a blocking flock has no deadline
                if time.monotonic() >= deadline:
                    raise TierError(f"another process has held {self.path / _LOCK} for {wait_s:g} s")
                time.sleep(0.002)
            if not os.fstat(fd).st_nlink:  # it would exclude nobody
                raise TierError(f"{self.path / _LOCK} was deleted")
            yield fd
        finally:
            os.close(fd)

    def has_leftover(self) -> bool:
        """Whether there is a temporary file that nobody is writing."""
        try:
            fd = self.open(_LOCK)
        except FileNotFoundError:
            return self.stat(INCOMING) is not None
        try:
            return _try_lock(fd, fcntl.LOCK_SH) and self.stat(INCOMING) is not None
        finally:
            os.close(fd)


def check_folder(folder: Path) -> None:
    """Creates the folder, or says why it cannot be used. It waits for no lock and reads no block."""
    try:
        with Folder(folder, create=True) as opened:
            os.close(opened.open(_LOCK, os.O_RDWR | os.O_CREAT))
            if not os.access(opened.path, os.W_OK):
                raise SetupError(f"{opened.path} is read-only.", f"Run: chmod 700 {_quoted(opened.path)}")
    except OSError as error:
        raise SetupError(
            f"Cannot keep a KV cache in {folder}: {error.strerror}.",
            "Name a folder that this user can create and write to.",
        ) from None


def write_all(fd: int, data: bytes) -> None:
    done = os.write(fd, data)
    while done < len(data):  # a short write gives no reason, but the next one does
        done += os.write(fd, memoryview(data)[done:])


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _require_private(path: Path, status: os.stat_result, forbidden: int) -> None:
    """Whoever can read blocks learns about prompts, and whoever can write them chooses the answers."""
    if not stat.S_ISDIR(status.st_mode):
        kind = "a symbolic link" if stat.S_ISLNK(status.st_mode) else "not a folder"
        raise SetupError(f"{path} is {kind}.", "Remove it, or name another folder for the KV cache.")
    if status.st_uid != os.geteuid():
        raise SetupError(
            f"{path} belongs to another user (uid {status.st_uid}), and a KV cache must be private.",
            "Run as that user, or name a folder of your own; one that does not exist is created.",
        )
    if status.st_mode & forbidden:
        verb = "write to" if status.st_mode & 0o022 else "look into"
        cure = (
            f"Name a folder that does not exist yet, or if this one is not shared: chmod 700 {_quoted(path)}"
        )
        if status.st_mode & stat.S_ISVTX:  # shared on purpose, like /tmp, which that chmod would break
            cure = "Name a subfolder of it; one that does not exist is created."
        raise SetupError(f"Other users can {verb} {path}, and a KV cache must be private.", cure)


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))
