"""Brings a waiting sequence's blocks from the tiers into the pool, where its admission then finds them.

    Fetch -> the offloader fills staging slots -> Fetched -> MoveBlocks -> the worker copies them in

A block is published as soon as its move is sent, since any step that reads it comes later. The next
Fetch goes out at once, so that reading and copying overlap. Where blocks need a tail, it is looked for
last: after the last block that was found, and then after a few earlier ones.
"""

import logging
from dataclasses import dataclass, field

from greenroom.actors.scheduler.prefix_cache import PrefixCache
from greenroom.actors.scheduler.sequence import Sequence
from greenroom.actors.scheduler.transfers import Slots, TierLink
from greenroom.kv.keys import BlockKey
from greenroom.spec.sizes import ceil_div
from greenroom.transport.messages import Fetch, Fetched, MoveBlocks

log = logging.getLogger(__name__)

_LOOK_AHEAD = 8  # waiting sequences whose reads may begin before their turn
_SHARES = 4  # a Fetch takes this share of the slots at most
_TAIL_TRIES = 8  # the marks that tiers have tails for lie at, or just before, where two chains part


@dataclass(frozen=True)
class FetchDeadline:
    number: int


@dataclass(eq=False)
class Load:
    sequence: Sequence
    blocks: list[int]  # its first ones, held so that the later ones are not stranded
    keys: list[BlockKey]  # of all that it could reuse
    lacking: list[BlockKey]  # what it is asking for: the rest of those, or else part of a tail
    tail_ends: list[int] | None = None  # once it asks for tails: the counts of blocks left to try, last first
    tail: list[int] = field(default_factory=list)  # held too
    fetch: int | None = None  # the number of the one that is out


class Fetcher:
    def __init__(
        self, link: TierLink, cache: PrefixCache, slots: range, chunk: int, timeout_s: float
    ) -> None:
        self.recompute_s: float | None = None  # for a block
        self.is_late = False  # the offloader has missed a deadline, and has said nothing since
        self._link = link
        self._cache = cache
        self._slots = Slots(slots)
        self._chunk = min(chunk, ceil_div(len(slots), _SHARES))
        self._timeout_s = timeout_s
        self._loads: dict[Sequence, Load] = {}
        self._fetching: dict[
            int, list[int]
        ] = {}  # slots, by number. Those of a load that has ended stay lent
        self._importing: dict[int, list[int]] = {}

    @property
    def num_loads(self) -> int:
        return len(self._loads)

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether the pool has all that the tiers will give. The first call asks them."""
        if sequence.has_asked_tiers:
            return sequence not in self._loads
        cache = self._cache
        keys = sequence.keys(0, cache.reusable_blocks(sequence), cache.block_size)
        if (index := len(cache.find(sequence))) == len(keys) or not self._link.is_up or self.is_late:
            return True
        if any(load.keys[index : index + 1] == [keys[index]] for load in self._loads.values()):
            return False  # another is asking for the same
        hits = cache.held(sequence)
        sequence.has_asked_tiers = True
        cache.pool.share(hits)
        load = self._loads[sequence] = Load(sequence, hits, keys, keys[len(hits) :])
        if not load.lacking:
            self._try_tail(load)
        self._go_on()
        return sequence not in self._loads

    def look_ahead(self, waiting: list[Sequence]) -> None:
        """Only for as many as fit together, or each one's blocks would evict the other's."""
        room = self._cache.pool.num_free
        for sequence in waiting[:_LOOK_AHEAD]:
            room -= ceil_div(len(sequence.tokens), self._cache.block_size)
            if room < 0:
                break
            self.is_ready(sequence)

    def cancel(self, sequence: Sequence) -> None:
        sequence.has_asked_tiers = False
        if load := self._loads.get(sequence):
            self._end(load)
            self._go_on()  # another may have been waiting for its slots, and its deadline is gone

    def fetched(self, answer: Fetched) -> None:
        if (slots := self._fetching.pop(answer.number, None)) is None:
            return
        self.is_late = False
        pool, load = self._cache.pool, self._load_of(answer.number)
        count = min(answer.count, pool.num_free) if load else 0
        self._slots.give_back(slots[count:])
        if load and count:
            blocks, number = [pool.allocate() for _ in range(count)], self._link.next_number()
            self._importing[number] = slots[:count]
            self._link.tell_worker(MoveBlocks(number, blocks, slots[:count], to_cache=True))
            self._take(load, blocks)
            for tier in answer.tiers[:count] if load.tail_ends is None else ():
                load.sequence.count_brought(tier, self._cache.block_size)
        if load:
            load.fetch = None
            if count < len(slots) or not load.lacking:
                self._try_tail(load)
        self._go_on()

    def moved(self, number: int) -> None:
        if slots := self._importing.pop(number, None):
            self._slots.give_back(slots)
            self._go_on()

    def missed(self, deadline: FetchDeadline) -> bool:
        """Whether the deadline still mattered. Every load then stops where it is."""
        if not self._load_of(deadline.number):
            return False
        log.warning("The KV tiers gave no answer in %g s. Computing instead.", self._timeout_s)
        self.is_late = True
        self.give_up()
        return True

    def give_up(self) -> None:
        for load in list(self._loads.values()):
            self._end(load)

    def restart(self) -> None:
        """Only now is the offloader before this one sure to be dead, and to write to no slot."""
        self.is_late = False
        while self._fetching:
            self._slots.give_back(self._fetching.popitem()[1])

    def _take(self, load: Load, blocks: list[int]) -> None:
        if load.tail_ends is None:
            self._cache.publish(load.sequence, len(load.blocks), blocks)
            load.blocks += blocks
        else:
            for block, key in zip(blocks, load.lacking, strict=False):
                self._cache.pool.publish(block, key)
            load.tail += blocks
        del load.lacking[: len(blocks)]

    def _try_tail(self, load: Load) -> None:
        """Turns to the next tail that would save more than any in the pool, or else ends the load."""
        cache, end = self._cache, len(load.blocks)
        if load.tail_ends is None:
            ends = {*range(end, end - _TAIL_TRIES, -1), min(end, cache.prompt_mark(load.sequence))}
            load.tail_ends = sorted(ends)
        if load.tail_ends and load.tail_ends[-1] > cache.last_tail(load.sequence, 0, end):
            keys = cache.tail_keys(load.sequence, load.tail_ends.pop())
            found = [block for key in keys for block in cache.pool.find([key])]
            cache.pool.share(found)
            cache.pool.release(load.tail)
            load.tail, load.lacking = found, [key for key in keys if key not in cache.pool]
        else:
            self._end(load)

    def _go_on(self) -> None:
        for load in [load for load in self._loads.values() if load.fetch is None]:
            if slots := self._slots.take(min(self._chunk, len(load.lacking))):
                load.fetch = number = self._link.next_number()
                self._fetching[number] = slots
                keys = load.lacking[: len(slots)]
                self._link.tell_offloader(Fetch(self._link.scheduler, number, keys, slots, self.recompute_s))
                self._link.post(FetchDeadline(number), self._timeout_s)
            elif not self._importing and all(other.fetch is None for other in self._loads.values()):
                self._end(load)  # every slot is with a read that nothing waits for

    def _load_of(self, number: int) -> Load | None:
        return next((load for load in self._loads.values() if load.fetch == number), None)

    def _end(self, load: Load) -> None:
        del self._loads[load.sequence]
        self._cache.pool.release(load.blocks + load.tail)
