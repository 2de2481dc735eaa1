"""The scheduler's side of the tiers below its pool. Whatever goes wrong there, a block is just computed."""

from collections.abc import Callable

from msgspec.structs import replace

from greenroom.actors.scheduler.fetcher import FetchDeadline, Fetcher
from greenroom.actors.scheduler.prefix_cache import PrefixCache
from greenroom.actors.scheduler.saver import Saver
from greenroom.actors.scheduler.transfers import TierLink, halves
from greenroom.transport.messages import BlocksMoved, Drained, Fetched, FlushTiers, OpenTiers, Stored, Wanted

TierMessage = BlocksMoved | Fetched | FetchDeadline | Wanted | Stored | Drained


class Tiers:
    def __init__(
        self, link: TierLink, cache: PrefixCache, opening: OpenTiers, slots: range, timeout_s: float
    ) -> None:
        # Each direction has its own slots, so writes never hold up a read.
        reads, writes = halves(slots)
        self.link = link
        self.fetcher = Fetcher(link, cache, reads, opening.staging.blocks_at_once, timeout_s)
        self.saver = Saver(link, cache, writes)
        self._opening = opening
        self._when_flushed: Callable[[], None] | None = None
        self._flush_is_due = False

    def offloader_up(self) -> None:
        self.link.is_up = True
        self._opening = replace(self._opening, epoch=self._opening.epoch + 1)
        self.link.tell_offloader(self._opening)
        self.fetcher.restart()

    def offloader_down(self) -> None:
        self.link.is_up = False
        self.fetcher.give_up()
        self.saver.give_up()
        self._flushed()

    def flush(self, then: Callable[[], None]) -> None:
        """Calls back once all that was offered is written, or the offloader is gone."""
        self._when_flushed, self._flush_is_due = then, True
        if self.link.is_up:
            self._flush_if_saved()
        else:
            self._flushed()

    def handle(self, message: TierMessage) -> bool:
        """Returns whether a waiting sequence may now be ready."""
        was_loading = self.fetcher.num_loads
        match message:
            case Fetched():
                self.fetcher.fetched(message)
            case FetchDeadline():
                self.link.tally["tier_timeouts"] += self.fetcher.missed(message)
            case BlocksMoved(number):
                self.fetcher.moved(number)
                self.saver.moved(number)
            case Wanted():
                self.fetcher.is_late = False
                self.saver.wanted(message)
            case Stored(number):
                self.saver.stored(number)
            case Drained():
                self._flushed()
        self._flush_if_saved()
        return self.fetcher.num_loads < was_loading

    def _flush_if_saved(self) -> None:
        if self._flush_is_due and self.saver.is_idle:
            self._flush_is_due = False
            self.link.tell_offloader(FlushTiers(self.link.scheduler))

    def _flushed(self) -> None:
        then, self._when_flushed, self._flush_is_due = self._when_flushed, None, False
        if then:
            then()
