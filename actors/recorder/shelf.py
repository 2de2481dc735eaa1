"""The records in memory."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from greenroom.spec.records import RequestRecord, Summary, root_id


@dataclass(frozen=True, slots=True)
class Entry:
    id: str
    tenant: str
    began: float
    summary: bytes  # both as JSON
    line: bytes

    @classmethod
    def of(cls, line: bytes, most_bytes: int) -> "Entry":
        """One that is too large keeps its figures, and loses its request and answers."""
        if len(line) > most_bytes:
            record = msgspec.json.decode(line, type=RequestRecord)
            shared = [stage for stage in record.timeline if not stage.answer]
            line = msgspec.json.encode(replace(record, request=None, answers=[], timeline=shared))
        summary = msgspec.json.decode(line, type=Summary)
        return cls(summary.id, summary.tenant, summary.began, msgspec.json.encode(summary), line)

    @property
    def size(self) -> int:
        return len(self.summary) + len(self.line)


class Shelf:
    """The tenant that holds the most gives up its oldest, so that a busy one cannot push out the others'."""

    def __init__(self, most_count: int, most_bytes: int) -> None:
        self._most_count = most_count
        self._most_bytes = most_bytes
        self._by_tenant: dict[str, OrderedDict[str, Entry]] = {}  # then by id, the oldest first
        self._sizes: Counter[str] = Counter()
        self._count = self._bytes = 0

    def add(self, entry: Entry) -> bool:
        """False if it is there already. A round that is refused and sent again replaces its refusal."""
        own = self._by_tenant.setdefault(entry.tenant, OrderedDict())
        if earlier := own.get(entry.id):
            if earlier.began >= entry.began:
                return False
            self._account(own.pop(entry.id), -1)
        own[entry.id] = entry
        self._account(entry, 1)
        while self._bytes > self._most_bytes:
            self._evict(max(self._by_tenant, key=self._sizes.__getitem__))
        while self._count > self._most_count:
            self._evict(max(self._by_tenant, key=lambda tenant: len(self._by_tenant[tenant])))
        return True

    def get(self, tenant: str | None, id: str) -> Entry | None:
        return next((own[id] for own in self._open_to(tenant) if id in own), None)

    def newest(self, tenant: str | None, limit: int, related_to: str | None = None) -> list[Entry]:
        entries = [entry for own in self._open_to(tenant) for entry in own.values()]
        if related_to is not None:
            root = root_id(related_to)
            entries = [entry for entry in entries if entry.id.startswith(root) and root_id(entry.id) == root]
        return sorted(entries, key=lambda entry: entry.began, reverse=True)[:limit]

    def _open_to(self, tenant: str | None) -> Iterable[OrderedDict[str, Entry]]:
        return [own for name, own in self._by_tenant.items() if tenant in (None, name)]

    def _evict(self, tenant: str) -> None:
        self._account(self._by_tenant[tenant].popitem(last=False)[1], -1)
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant], self._sizes[tenant]

    def _account(self, entry: Entry, sign: int) -> None:
        self._count += sign
        self._bytes += sign * entry.size
        self._sizes[entry.tenant] += sign * entry.size
