"""The disk tier: a file for each block, in a folder that several servers may share."""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.disk_block import DamageError, footprint, open_block, read_into
from greenroom.kv.tiers.disk_catalog import Catalog
from greenroom.kv.tiers.disk_folder import Folder, check_folder
from greenroom.kv.tiers.disk_models import record_model
from greenroom.kv.tiers.tier import Block, TierError
from greenroom.spec.errors import SetupError

__all__ = ["DiskTier", "check_folder"]

log = logging.getLogger(__name__)

_READ_AHEAD_FILES = 64  # enough to keep any disk busy, and far from the limit on open files
_MOST_SUSPECTS = 1024


class DiskTier:
    """A `Tier`. It holds nothing open between calls, so it needs no closing and outlives its folder."""

    def __init__(self, folder: Path, capacity_bytes: int, lock_wait_s: float = 5.0) -> None:
        self.capacity_bytes: int | None = capacity_bytes
        self.used_bytes: int | None = 0  # by all who share the folder, as of the last use or write
        self._root = folder.absolute()
        self._capacity = capacity_bytes
        self._lock_wait_s = lock_wait_s
        self._catalog = Catalog()
        self._warned_of_space = False
        # All that the two threads share: the reader's findings. One that is dropped will be found again.
        self._damaged: deque[tuple[BlockKey, int]] = deque(maxlen=_MOST_SUSPECTS)
        self._absent: deque[BlockKey] = deque(maxlen=_MOST_SUSPECTS)

    def read(self, keys: Sequence[BlockKey], targets: Sequence[memoryview]) -> int:
        done = 0
        with self._failures():
            try:
                with Folder(self._root) as folder, contextlib.closing(_opened(folder, keys)) as files:
                    for fd, key, target in zip(files, keys, targets, strict=False):
                        read_into(fd, key, target)
                        done += 1
            except FileNotFoundError:
                self._absent.extend(keys[done : done + 1])
            except DamageError as error:
                log.warning("KV block %s in %s is damaged: %s.", keys[done].hex()[:16], self._root, error)
                self._damaged.append((keys[done], targets[done].nbytes))
        return done

    def use(self, chain: Sequence[BlockKey], first: int) -> int:
        with self._changing(self._lock_wait_s):
            if held := self._catalog.held(chain):
                self._catalog.confirm(chain[held - 1])
            held = self._catalog.use(chain, first)
            if self._catalog.index.used_bytes <= self._capacity:
                return held
            self._catalog.shrink(self._capacity)  # the folder was filled under a larger bound
            return self._catalog.held(chain)

    def write(self, blocks: Sequence[Block]) -> list[BlockKey]:
        catalog, taken = self._catalog, []
        with self._changing(self._lock_wait_s) as folder:
            limit = min(self._capacity, catalog.index.used_bytes + folder.room())
            for block in blocks:
                if block.key not in catalog.index and block.parent is not None:
                    catalog.confirm(block.parent)
                size = footprint(len(block.data))
                orphan = block.parent is not None and block.parent not in catalog.index
                if orphan or block.key in catalog.index or size > self._capacity:
                    continue
                if limit < min(self._capacity, catalog.index.used_bytes + size):
                    self._short_of_space(hopeless=size > limit)
                if catalog.shrink(limit - size, spared=block.parent):
                    catalog.add(block)
                    taken.append(block.key)
        return [key for key in dict.fromkeys(taken) if key in catalog.index]

    def retain(self, kept: Sequence[BlockKey], released: Sequence[BlockKey]) -> None:
        """It binds this process's evictions, not those of others that share the folder."""
        self._catalog.retain(kept, released)

    def take_removed(self) -> list[BlockKey]:
        if self._damaged:
            with contextlib.suppress(TierError), self._changing(wait_s=0):
                pass
        return self._catalog.take_removed()

    def keys(self) -> list[BlockKey]:
        with self._changing(self._lock_wait_s):
            return list(self._catalog.index)

    def note_model(self, model_key: bytes, name: str) -> list[str]:
        """Records that this model uses the folder. Returns the names recorded under other keys, printable."""
        with self._changing(self._lock_wait_s) as folder:
            return record_model(folder, model_key, name)

    @contextlib.contextmanager
    def _changing(self, wait_s: float) -> Iterator[Folder]:
        with (
            self._failures(),
            Folder(self._root, create=True) as folder,
            self._catalog.changing(folder, wait_s),
        ):
            try:
                while self._damaged:
                    self._catalog.remove_if_damaged(*self._damaged.popleft())
                while self._absent:
                    self._catalog.confirm(self._absent.popleft())
                yield folder
            finally:
                self.used_bytes = self._catalog.index.used_bytes

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TierError(f"{self._root}: {error.strerror or error}") from error
        except SetupError as error:
            raise TierError(str(error).replace("\n", " ")) from error

    def _short_of_space(self, hopeless: bool) -> None:
        if hopeless:
            raise TierError(f"the disk of {self._root} is full")
        if not self._warned_of_space:
            self._warned_of_space = True
            log.warning("The disk of %s is nearly full, so new KV blocks replace old ones.", self._root)


def _opened(folder: Folder, keys: Sequence[BlockKey]) -> Generator[int, None, None]:
    """Each key's file in turn, with the disk already at work on the next ones. A failure waits its turn."""
    ahead: deque[int] = deque()
    failure = None
    try:
        for key in keys:
            try:
                ahead.append(open_block(folder, key))
            except (OSError, DamageError) as error:
                failure = error
                break
            with contextlib.suppress(OSError):
                os.posix_fadvise(ahead[-1], 0, 0, os.POSIX_FADV_WILLNEED)
            if len(ahead) == _READ_AHEAD_FILES:
                yield ahead[0]
                os.close(ahead.popleft())
        yield from ahead
        if failure:
            raise failure
    finally:
        for fd in ahead:
            os.close(fd)
