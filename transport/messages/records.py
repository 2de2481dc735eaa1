"""Between the gateways and the recorder. A record travels as a line of JSON, as spec/records.py has it."""

from greenroom.transport.messages.base import Message


class KeepRecord(Message, frozen=True):
    gateway: str
    number: int
    line: bytes


class RecordKept(Message, frozen=True):
    """It is in the folder, or never will be."""

    number: int


class AskRecords(Message, frozen=True):
    gateway: str
    number: int
    tenant: str | None  # None is the admin, who reads every tenant's
    id: str | None = None  # for that whole record. Otherwise it asks for summaries
    related_to: str | None = None
    limit: int = 1


class FoundRecords(Message, frozen=True):
    number: int
    found: list[bytes]  # as JSON, the newest first
