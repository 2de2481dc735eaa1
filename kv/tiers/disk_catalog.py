"""One process's index of a folder, kept in step with the files and with the other processes.

The files are the truth. Parents are written first and deleted last, so no crash strands a child.
"""

import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from greenroom.kv.index import PrefixIndex
from greenroom.kv.keys import BlockKey
from greenroom.kv.tiers.disk_block import DamageError, Header, footprint, inspect, write_block
from greenroom.kv.tiers.disk_folder import INCOMING, Folder
from greenroom.kv.tiers.disk_journal import Added, Journal, JournalError, Record, Removed, Used
from greenroom.kv.tiers.tier import Block

log = logging.getLogger(__name__)

# The journal is compacted beyond this, which is about four times what it then takes.
_JOURNAL_BYTES_PER_BLOCK = 350
_JOURNAL_SLACK_BYTES = 2**20


class Catalog:
    """All but `retain` and `take_removed` must be called within `changing`."""

    _folder: Folder
    _lock: int

    def __init__(self) -> None:
        self.index = PrefixIndex()
        self.files_deleted = 0
        self._journal = Journal()
        self._unwritten: list[Record] = []
        self._must_rewrite = False
        self._marked = False
        self._kept: set[BlockKey] = set()  # never in the journal, where they would outlive the process
        self._removed: dict[BlockKey, None] = {}

    @contextlib.contextmanager
    def changing(self, folder: Folder, wait_s: float) -> Iterator[None]:
        with folder.locked(wait_s) as lock:
            self._folder, self._lock = folder, lock
            self._marked = os.fstat(lock).st_size > 0
            try:
                self._catch_up()
            except BaseException:
                self._forget_place()
                raise
            try:
                yield
            finally:
                self._commit()
            if self._marked:
                os.ftruncate(lock, 0)

    def held(self, chain: Sequence[BlockKey]) -> int:
        return next((at for at, key in enumerate(chain) if key not in self.index), len(chain))

    def use(self, chain: Sequence[BlockKey], first: int) -> int:
        held = self.index.use(chain, first)
        if held > first:
            self._unwritten.append(Used(list(chain[:held]), first))
        return held

    def add(self, block: Block) -> None:
        self._mark()
        write_block(self._folder, block)
        self._adopt(block.key, Header(block.parent, len(block.data), block.cost))

    def shrink(self, size: int, spared: BlockKey | None = None) -> bool:
        """Evicts until at most `size` bytes are used, and says whether that could be done."""
        while self.index.used_bytes > size:
            if (key := self.index.evict(spared)) is None:
                return False
            self._delete([key])
        return True

    def remove_if_damaged(self, key: BlockKey, size: int | None = None) -> None:
        """Looks again, since another process may have put a sound block there since the damage was seen."""
        with contextlib.suppress(DamageError, FileNotFoundError):
            header = inspect(self._folder, key, whole=True)
            if size in (None, header.size):
                return
        self._delete(self.index.remove(key) or [key])

    def confirm(self, key: BlockKey) -> None:
        """Notices files that were deleted behind the journal's back. Where one has gone, more may have."""
        if key in self.index and not self._folder.stat(key.hex()):
            self._reconcile()

    def retain(self, kept: Sequence[BlockKey], released: Sequence[BlockKey]) -> None:
        self._kept.difference_update(released)
        self._kept.update(kept)
        self.index.retain(kept, released)

    def take_removed(self) -> list[BlockKey]:
        removed, self._removed = self._removed, {}
        return [key for key in removed if key not in self.index]

    def _mark(self) -> None:
        """While files and journal may differ the lock file is one byte long, which even a full disk allows.

        Whoever finds it so knows that the last holder did not finish.
        """
        if not self._marked:
            os.ftruncate(self._lock, 1)
            self._marked = True

    def _catch_up(self) -> None:
        if self._marked:
            log.warning("The last change to the KV cache in %s did not finish.", self._folder.path)
        before, problem, afresh = self.index, None, True
        try:
            afresh, records = self._journal.read(self._folder)
            if afresh:
                self.index = PrefixIndex()
                self.index.retain(list(self._kept), [])
            for record in records:
                self._replay(record, report=not afresh)
        except JournalError as error:
            problem = error
        self._must_rewrite = problem is not None
        if self.index is not before:
            self._removed |= {key: None for key, *_ in before.entries() if key not in self.index}
        if afresh or problem or self._marked:
            self._reconcile()
        if problem and len(self.index):
            log.warning("The journal in %s was %s, and is rebuilt.", self._folder.path, problem)

    def _replay(self, record: Record, report: bool) -> None:
        if isinstance(record, Added):
            if record.key in self.index or not (record.parent is None or record.parent in self.index):
                raise JournalError("inconsistent")
            self.index.add(record.key, record.parent, record.size, record.cost, record.uses)
        elif isinstance(record, Used):
            self.index.use(record.chain, record.first)
        else:
            removed = self.index.remove(record.key)
            if report:
                self._removed |= dict.fromkeys(removed)

    def _reconcile(self) -> None:
        """Makes the index agree with the files. It opens only those that the index lacks."""
        self._folder.unlink(INCOMING)
        present = self._folder.block_keys()
        lost = [key for key, *_ in self.index.entries() if key not in present]
        for key in reversed(lost):
            removed = self.index.remove(key)
            self._delete(removed)
            present.difference_update(removed)

        waiting: defaultdict[BlockKey | None, list[tuple[BlockKey, Header]]] = defaultdict(list)
        unknown = [key for key in present if key not in self.index]
        for key in unknown:
            with contextlib.suppress(DamageError, FileNotFoundError):
                header = inspect(self._folder, key, whole=False)
                waiting[header.parent].append((key, header))
        parents = [parent for parent in waiting if parent is None or parent in self.index]
        while parents:
            for key, header in waiting.pop(parents.pop(), []):
                self._adopt(key, header)
                parents.append(key)
        useless = [key for key in unknown if key not in self.index]
        self._delete(useless)
        if lost or useless:
            message = "In %s, %d KV blocks had gone, and %d damaged or stranded ones are removed."
            log.warning(message, self._folder.path, len(lost), len(useless))

    def _adopt(self, key: BlockKey, header: Header) -> None:
        size = footprint(header.size)
        self.index.add(key, header.parent, size, header.cost)
        self._unwritten.append(Added(key, header.parent, size, header.cost, 1))

    def _delete(self, keys: list[BlockKey]) -> None:
        """They have left the index already."""
        self._unwritten += map(Removed, keys)
        self._removed |= dict.fromkeys(keys)
        for key in keys:
            self._mark()
            self.files_deleted += self._folder.unlink(key.hex())

    def _commit(self) -> None:
        longest = _JOURNAL_SLACK_BYTES + _JOURNAL_BYTES_PER_BLOCK * len(self.index)
        emptied = self._unwritten and not len(self.index)
        try:
            if self._must_rewrite or emptied or self._journal.length > longest:
                self._journal.rewrite(self._folder, [Added(*entry) for entry in self.index.entries()])
            elif self._unwritten:
                self._journal.append(self._folder, self._unwritten)
        except BaseException:
            self._forget_place()
            raise
        self._unwritten = []

    def _forget_place(self) -> None:
        """The index is no longer what the journal says, so the next change starts from the top."""
        self._journal, self._unwritten = Journal(), []
