"""The scheduler's side of the tiers below its pool. Whatever goes wrong there, a block is just computed."""

from greenroom.actors.scheduler.fetcher import FetchDeadline, Fetcher
from greenroom.actors.scheduler.prefix_cache import PrefixCache
from greenroom.actors.scheduler.saver import Saver
from greenroom.actors.scheduler.transfers import TierLink
from greenroom.transport.messages import BlocksMoved, Drain, Fetched, OpenTiers, Stored, Wanted

TierMessage = BlocksMoved | Fetched | FetchDeadline | Wanted | Stored | Drain
_LEARNING_RATE = 0.25


class Tiers:
    def __init__(self, link: TierLink, cache: PrefixCache, opening: OpenTiers, timeout_s: float) -> None:
        # Each direction has its own slots, so writes never hold up a read.
        slots = range(opening.staging.num_slots)
        self.link = link
        self.fetcher = Fetcher(
            link, cache, slots[: len(slots) // 2], opening.staging.blocks_at_once, timeout_s
        )
        self.saver = Saver(link, cache, slots[len(slots) // 2 :])
        self._opening = opening
        self._block_size = cache.block_size
        self._is_draining = False

    def offloader_up(self) -> None:
        self.link.is_up = True
        self.link.tell_offloader(self._opening)
        self.fetcher.restart()

    def offloader_down(self) -> None:
        self.link.is_up = False
        self.fetcher.give_up()
        self.saver.give_up()

    def observe_prefill(self, rows: int, seconds: float) -> None:
        latest, earlier = seconds / rows * self._block_size, self.fetcher.recompute_s
        self.fetcher.recompute_s = (
            latest if earlier is None else earlier + _LEARNING_RATE * (latest - earlier)
        )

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
            case Drain():
                self._is_draining = True
        if self._is_draining and self.saver.is_idle:
            self._is_draining = False
            self.link.tell_offloader(Drain())
        return self.fetcher.num_loads < was_loading
