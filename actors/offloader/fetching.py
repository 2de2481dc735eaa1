"""One `Fetch`: each tier goes on from where the quicker ones ended, and then the engine gets the blocks."""

import time
from functools import partial

from greenroom.actors.offloader.level import Level
from greenroom.actors.offloader.passage import Passage
from greenroom.transport.messages import Fetch, Fetched


class Fetching:
    def __init__(self, fetch: Fetch, passage: Passage) -> None:
        self._fetch = fetch
        self._passage = passage
        self._buffers = passage.window.buffers(fetch.slots)
        self._found = 0
        self._tiers: list[str] = []

    def ask(self, levels: list[Level]) -> None:
        fetch, found = self._fetch, self._found
        left = len(fetch.keys) - found
        if not (left and levels and self._passage.is_open):
            self._deliver()
            return
        level, *slower = levels
        if not level.can_read():
            self.ask(slower)
        elif level.speed.is_slower_than(fetch.recompute_s, left, time.monotonic()):
            self.ask(slower)
            level.report(skipped_reads=1)
        else:
            read = partial(self._passage.read, level, fetch.keys[found:], self._buffers[found:])
            level.run("read", read, partial(self._hear, level, slower))

    def _hear(self, level: Level, slower: list[Level], count: int | None, seconds: float) -> None:
        level.speed.observe(count, seconds, time.monotonic())
        count, asked, size = count or 0, len(self._fetch.keys) - self._found, self._passage.block_size
        self._found += count
        self._tiers += [level.name] * count
        self.ask(slower)
        read_bytes = count * self._passage.stored_size(level)
        level.report(queries=asked * size, hits=count * size, read_bytes=read_bytes, read_s=seconds)

    def _deliver(self) -> None:
        fetch, passage, found = self._fetch, self._passage, self._found

        def commit() -> int:
            passage.window.commit(fetch.slots[:found], self._buffers[:found])
            return found

        if found:
            passage.run(commit, lambda count: passage.tell(Fetched(fetch.number, count or 0, self._tiers)))
        else:
            passage.tell(Fetched(fetch.number, 0))
