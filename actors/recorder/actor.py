"""The recorder as an actor. Only its jobs touch the disk, and no failure there ends it."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from greenroom.actors.recorder.folder import Folder
from greenroom.actors.recorder.memory import Entry, Memory
from greenroom.spec.options import Deployment
from greenroom.spec.records import parse_record
from greenroom.transport.actor import Actor, Runtime
from greenroom.transport.messages import AskRecords, FoundRecords, KeepRecord, RecordKept

log = logging.getLogger(__name__)

_LARGEST_SHARE = 4  # one record takes at most this part of the memory
_MOST_UNWRITTEN_BYTES = 32 << 20


@dataclass(frozen=True)
class Loaded:
    memory: Memory


@dataclass(frozen=True)
class Written:
    keep: KeepRecord
    failure: str | None


class Recorder(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._options = options = deployment.records
        self._memory = Memory(options.count, options.memory_bytes)
        self._largest = options.memory_bytes // _LARGEST_SHARE
        self._folder = Folder(Path(options.folder), options.folder_bytes) if options.folder else None
        self._unwritten_bytes = 0
        self._is_failing = False

    async def start(self) -> None:
        if self._folder:
            self.run_job(partial(self._load, self._folder))
        else:
            self.ready()

    def handle(self, message: object) -> None:
        match message:
            case KeepRecord():
                self._keep(message)
            case AskRecords():
                self.send(message.gateway, FoundRecords(message.number, self._find(message)))
            case Written(keep, failure):
                self._unwritten_bytes -= len(keep.line)
                self._settle(keep, failure)
            case Loaded(memory):
                self._memory = memory
                self.ready()

    def _keep(self, keep: KeepRecord) -> None:
        # A gateway sends again what the recorder before this one did not answer, but may have written.
        is_new = self._memory.add(Entry.of(keep.line, self._largest))
        if not (is_new and self._folder):
            self.send(keep.gateway, RecordKept(keep.number))
        elif self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
            self._settle(keep, "The disk is too slow")
        else:
            self._unwritten_bytes += len(keep.line)
            self.run_job(partial(_write, self._folder, keep))

    def _settle(self, keep: KeepRecord, failure: str | None) -> None:
        if failure and not self._is_failing:
            log.warning("Records are not reaching %s. %s.", self._options.folder, failure)
        self._is_failing = bool(failure)
        self.send(keep.gateway, RecordKept(keep.number))

    def _find(self, ask: AskRecords) -> list[bytes]:
        if ask.id is None:
            return [entry.summary for entry in self._memory.newest(ask.tenant, ask.limit, ask.related_to)]
        entry = self._memory.get(ask.tenant, ask.id)
        return [entry.line] if entry else []

    def _load(self, folder: Folder) -> Loaded:
        options, skipped = self._options, 0
        memory = Memory(options.count, options.memory_bytes)
        try:
            for line in folder.lines_of_newest(options.memory_bytes):
                try:
                    parse_record(line)
                    memory.add(Entry.of(line, self._largest))
                except ValueError:
                    skipped += 1
        except OSError as error:
            log.warning("Could not read the earlier records. %s.", error)
        if skipped:
            log.warning("Skipped %d lines in %s that are not whole records.", skipped, options.folder)
        return Loaded(memory)


def _write(folder: Folder, keep: KeepRecord) -> Written:
    try:
        folder.append(keep.line)
    except OSError as error:
        return Written(keep, str(error))
    return Written(keep, None)
