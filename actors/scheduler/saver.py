"""Copies computed blocks to the tiers, behind the steps.

    Offer -> Wanted -> MoveBlocks -> the worker fills staging slots -> Store -> Stored

No block is held for this. One that has left the pool by its turn is dropped, and a move runs before
any later step that might overwrite its blocks.
"""

from collections import OrderedDict

from greenroom.actors.scheduler.prefix_cache import PrefixCache
from greenroom.actors.scheduler.sequence import Sequence
from greenroom.actors.scheduler.transfers import Slots, TierLink
from greenroom.kv.keys import BlockKey
from greenroom.transport.messages import ChainLink, MoveBlocks, Offer, Session, Store, Wanted

_LEAST_BLOCKS = 16  # between a running sequence's offers
_MOST_OFFERS = 1024  # unanswered


class Saver:
    def __init__(self, link: TierLink, cache: PrefixCache, slots: range) -> None:
        self._link = link
        self._cache = cache
        self._slots = Slots(slots)
        self._offers: dict[int, list[BlockKey]] = {}  # chains, by number
        self._backlog: OrderedDict[BlockKey, ChainLink] = OrderedDict()
        self._exporting: dict[int, Store] = {}
        self._storing: dict[int, Store] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._offers or self._backlog or self._exporting or self._storing)

    def offer(self, sequence: Sequence, is_leaving: bool) -> None:
        """An offer names the whole chain, so they come at its prompt's end, its own, and at growing gaps."""
        offered, published = sequence.num_offered, sequence.num_published
        if is_leaving:
            is_due = published > offered or bool(published and (sequence.session or sequence.tail))
        else:
            ends_prompt = offered < sequence.prompt_length // self._cache.block_size <= published
            is_due = ends_prompt or published - offered >= max(_LEAST_BLOCKS, offered // 8)
        if is_due and self._link.is_up and len(self._offers) < _MOST_OFFERS:
            sequence.num_offered = max(offered, published)
            # A tail is large, so tiers get one only where a sequence is likely to go on from it.
            marks = sorted(mark for mark in sequence.marks if offered < mark < published)
            for mark in marks if self._cache.tails.lengths else ():
                self._send(sequence, mark, first=mark, has_tail=True)
            has_tail = is_leaving or published in sequence.marks
            self._send(sequence, published, offered, has_tail, sequence.session if is_leaving else None)

    def _send(
        self, sequence: Sequence, end: int, first: int, has_tail: bool, session: Session | None = None
    ) -> None:
        number, tail = self._link.next_number(), self._cache.tail_keys(sequence, end) if has_tail else []
        chain = self._offers[number] = sequence.keys(0, end, self._cache.block_size) + tail
        self._link.tell_offloader(Offer(self._link.scheduler, number, chain, first, sequence.scope, session))

    def wanted(self, answer: Wanted) -> None:
        chain = self._offers.pop(answer.number, [])
        stores = (*self._exporting.values(), *self._storing.values())
        under_way = {link.key for store in stores for link in store.links}
        for index in range(answer.first, len(chain)):
            if chain[index] not in under_way:
                self._backlog[chain[index]] = ChainLink(
                    chain[index], chain[index - 1] if index else None, index
                )
        while len(self._backlog) > self._cache.pool.num_blocks:  # the oldest have surely been evicted
            self._backlog.popitem(last=False)
            self._link.tally["unsaved_blocks"] += 1
        self._go_on()

    def moved(self, number: int) -> None:
        if (store := self._exporting.pop(number, None)) is None:
            return
        if self._link.is_up:
            self._storing[number] = store
            self._link.tell_offloader(store)
        else:
            self._slots.give_back(store.slots)

    def stored(self, number: int) -> None:
        if store := self._storing.pop(number, None):
            self._slots.give_back(store.slots)
            self._go_on()

    def give_up(self) -> None:
        """The offloader is gone, and it only ever read these slots."""
        self._offers.clear()
        self._backlog.clear()
        for number in list(self._storing):
            self.stored(number)

    def _go_on(self) -> None:
        links: list[ChainLink] = []
        blocks: list[int] = []
        while self._backlog and len(links) < self._slots.num_free:
            key, link = self._backlog.popitem(last=False)
            if found := self._cache.pool.find([key]):
                links.append(link)
                blocks += found
            else:
                self._link.tally["unsaved_blocks"] += 1
        if links:
            store = Store(self._link.scheduler, self._link.next_number(), links, self._slots.take(len(links)))
            self._exporting[store.number] = store
            self._link.tell_worker(MoveBlocks(store.number, blocks, store.slots, to_cache=False))
