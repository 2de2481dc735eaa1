"""The records in memory."""

from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from greenroom.spec.records import RequestRecord, Summary, root_id
from greenroom.spec.shelf import Shelf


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


class Memory:
    """A reader whose `tenant` is None sees every tenant's."""

    def __init__(self, most_count: int, most_bytes: int) -> None:
        self._shelf: Shelf[str, Entry] = Shelf(most_bytes=most_bytes, most_items=most_count)

    def add(self, entry: Entry) -> bool:
        """False if it is there already. A round that is refused and sent again replaces its refusal."""
        earlier = self._shelf.get(entry.tenant, entry.id)
        if earlier and earlier.began >= entry.began:
            return False
        self._shelf.put(entry.tenant, entry.id, entry, entry.size)
        return True

    def get(self, tenant: str | None, id: str) -> Entry | None:
        return next(filter(None, (self._shelf.get(name, id) for name in self._open_to(tenant))), None)

    def newest(self, tenant: str | None, limit: int, related_to: str | None = None) -> list[Entry]:
        entries = [entry for name in self._open_to(tenant) for entry in self._shelf.items_of(name)]
        if related_to is not None:
            root = root_id(related_to)
            entries = [entry for entry in entries if entry.id.startswith(root) and root_id(entry.id) == root]
        return sorted(entries, key=lambda entry: entry.began, reverse=True)[:limit]

    def _open_to(self, tenant: str | None) -> list[str]:
        return self._shelf.tenants if tenant is None else [tenant]
