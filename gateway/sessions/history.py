"""What is remembered of earlier prompts, so that a later request can be compared with one."""

from dataclasses import dataclass
from typing import Literal

from greenroom.spec.shelf import Shelf

MAX_HISTORY_BYTES = 64 << 20
_ENTRY_BYTES = 1024  # at least what an entry takes besides its fingerprint, with the longest key

Label = tuple[Literal["response", "key"], str]


@dataclass(frozen=True, slots=True)
class Remembered:
    request_id: str
    model: str
    salt: bytes  # a digest
    fingerprint: bytes  # stays encoded, so that its size is known and only a comparison pays to read it
    at: float  # on the wall clock, which gateways on several machines share

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + len(self.fingerprint)


class PromptHistory:
    """The least recently used go first."""

    def __init__(self, max_bytes: int = MAX_HISTORY_BYTES) -> None:
        self._shelf: Shelf[Label, Remembered] = Shelf(most_bytes=max_bytes)

    def find(self, tenant: str, label: Label) -> Remembered | None:
        self._shelf.renew(tenant, [label])
        return self._shelf.get(tenant, label)

    def put(self, tenant: str, label: Label, prompt: Remembered) -> None:
        self._shelf.put(tenant, label, prompt, prompt.size)

    def forget(self, tenant: str, label: Label) -> None:
        self._shelf.drop(tenant, label)
