"""What is remembered of earlier prompts, so that a later request can be compared with one."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Literal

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


@dataclass
class _Shelf:
    """One tenant's prompts, least recently used first."""

    prompts: OrderedDict[Label, Remembered] = field(default_factory=OrderedDict)
    size: int = 0


class PromptHistory:
    def __init__(self, max_bytes: int = MAX_HISTORY_BYTES) -> None:
        self._max_bytes = max_bytes
        self._shelves: dict[str, _Shelf] = defaultdict(_Shelf)  # by tenant
        self._size = 0

    def find(self, tenant: str, label: Label) -> Remembered | None:
        prompts = self._shelves[tenant].prompts
        if found := prompts.get(label):
            prompts.move_to_end(label)
        return found

    def put(self, tenant: str, label: Label, prompt: Remembered) -> None:
        shelf = self._shelves[tenant]
        self._drop(shelf, label)
        shelf.prompts[label] = prompt
        shelf.size += prompt.size
        self._size += prompt.size
        # The tenant that holds the most gives way, so none can be pushed below an equal share.
        while self._size > self._max_bytes:
            fullest = max(self._shelves.values(), key=lambda each: each.size)
            self._drop(fullest, next(iter(fullest.prompts)))

    def forget(self, tenant: str, label: Label) -> None:
        self._drop(self._shelves[tenant], label)

    def _drop(self, shelf: _Shelf, label: Label) -> None:
        if prompt := shelf.prompts.pop(label, None):
            shelf.size -= prompt.size
            self._size -= prompt.size
