"""Which grammars the worker holds compiled. A sequence is held back until its own is."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.transport.messages import CompileGrammar, ForgetGrammar, GrammarCompiled, Output, Scope, Submit

MAX_GRAMMARS = 128
MAX_SOURCE_CHARACTERS = 4 << 20  # in all, which stands in for their compiled size

Key = tuple[Scope, str]  # so that a quick start tells nobody what another tenant has asked for


@dataclass(slots=True)
class Entry:
    number: int
    compiled: bool = False
    users: list[int] = field(default_factory=list)  # sequences, some of which may have ended

    def in_use(self, scheduler: Scheduler) -> bool:
        self.users = [id for id in self.users if id in scheduler]
        return bool(self.users)


class Grammars:
    def __init__(self, tell_worker: Callable[[object], None]) -> None:
        self._tell_worker = tell_worker
        self._numbers = itertools.count()
        self._entries: OrderedDict[Key, Entry] = OrderedDict()  # the least recently used first
        self._compiling: Key | None = None

    def submit(self, new: Submit, scheduler: Scheduler) -> None:
        if new.grammar is None:
            scheduler.submit(new)
            return
        key = (new.scope, new.grammar)
        is_new = key not in self._entries
        entry = self._entries[key] = Entry(next(self._numbers)) if is_new else self._entries[key]
        self._entries.move_to_end(key)
        scheduler.submit(new, entry.number)
        if not entry.compiled:
            scheduler.hold(new.sequence_id, "grammar")
        entry.users.append(new.sequence_id)
        if len(entry.users).bit_count() == 1:  # now and then, so that the list stays short at little cost
            entry.in_use(scheduler)
        if is_new:
            self._tidy(scheduler)

    def settle(self, result: GrammarCompiled, scheduler: Scheduler) -> list[Output]:
        """Releases the sequences that waited for it, or ends them and returns their last outputs."""
        assert self._compiling is not None
        key, self._compiling = self._compiling, None
        entry = self._entries[key] if result.error is None else self._entries.pop(key)
        assert entry.number == result.number
        entry.compiled = True
        waited = entry.users if entry.in_use(scheduler) else []
        for id in waited:
            if result.error is None:
                scheduler.release(id, "grammar")
            else:
                scheduler.control(id, "abort")
        self._tidy(scheduler)
        return [] if result.error is None else [Output(id, 0, [], error=result.error) for id in waited]

    def _tidy(self, scheduler: Scheduler) -> None:
        """Forgets what is too much or no longer wanted, and has the worker compile one at a time."""
        characters = sum(len(source) for _, source in self._entries)
        for key, entry in list(self._entries.items()):
            too_much = len(self._entries) > MAX_GRAMMARS or characters > MAX_SOURCE_CHARACTERS
            if key != self._compiling and (too_much or not entry.compiled) and not entry.in_use(scheduler):
                del self._entries[key]
                characters -= len(key[1])
                if entry.compiled:
                    self._tell_worker(ForgetGrammar(entry.number))
            elif not entry.compiled and self._compiling is None:
                self._compiling = key
                self._tell_worker(CompileGrammar(entry.number, key[1]))
