"""Brings a running sequence's blocks from another engine, while the steps go on without it.

    Borrow -> Lent -> PullBlocks -> the worker copies the lender's slots to its own -> Return
           -> Returned, so the lease held while it read -> MoveBlocks -> the blocks are published

The sequence has its blocks from its admission, so what is computed for it always has a place to go.
"""

import logging
from collections import deque
from dataclasses import dataclass, field

from greenroom.actors.scheduler.prefix_cache import PrefixCache
from greenroom.actors.scheduler.sequence import Sequence
from greenroom.actors.scheduler.transfers import LoanLink, Slots
from greenroom.kv.keys import BlockKey
from greenroom.transport.messages import (
    BlocksPulled,
    Borrow,
    EndLoan,
    Lent,
    MoveBlocks,
    PullBlocks,
    Return,
    Returned,
    Source,
)

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Debt:
    number: int  # the loan's
    sequence: Sequence
    source: Source
    end: int  # of its blocks in group 0
    coming: dict[int, BlockKey]  # by index: the blocks that are not yet here, then those of their tail
    awaited: dict[int, BlockKey]  # those that cannot yet be used: with a tail, none can until all are here
    tail: list[int] = field(default_factory=list)  # held until then
    unconfirmed: dict[int, list[int]] = field(default_factory=dict)  # filled slots, by their first block


class Borrower:
    def __init__(
        self, link: LoanLink, cache: PrefixCache, model_key: BlockKey, slots: range, chunk: int
    ) -> None:
        self.stalled: set[Sequence] = set()  # known to have no part in the next step
        self._link = link
        self._cache = cache
        self._model_key = model_key
        self._slots = Slots(slots)
        self._chunk = chunk
        self._debts: dict[int, Debt] = {}
        self._offered: deque[Lent] = deque()  # they wait for slots
        self._pulling: dict[int, tuple[Lent, list[int]]] = {}  # slots stay taken even if the loan ends
        self._importing: dict[int, list[int]] = {}

    @property
    def num_leases(self) -> int:
        return len(self._debts) + self._slots.num_taken

    @property
    def awaits_computing(self) -> bool:
        return any(debt.source.computes for debt in self._debts.values())

    def stalls(self, sequence: Sequence) -> bool:
        """Whether its next block is on its way, for it or for another. If need be, this asks its source."""
        if sequence in self.stalled:
            return True
        index, size = sequence.num_published, self._cache.block_size
        if not (self._debts or sequence.source) or index >= self._cache.reusable_blocks(sequence):
            return False
        [key] = sequence.keys(index, index + 1, size)
        # A lender computes a loan at its borrower's priority, so a more urgent sequence does not wait for it.
        shared = (debt for debt in self._debts.values() if debt.sequence.order[0] <= sequence.order[0])
        if any(debt.awaited.get(index) == key for debt in shared) or self._ask(sequence):
            self.stalled.add(sequence)
        return sequence in self.stalled

    def cancel(self, sequence: Sequence) -> None:
        """It is giving up its blocks. It keeps its source, and asks again if it is admitted again."""
        self.stalled.discard(sequence)
        for debt in [debt for debt in self._debts.values() if debt.sequence is sequence]:
            self._link.send(debt.source.scheduler, EndLoan(debt.number))
            self._close(debt)
            sequence.source = debt.source

    def lent(self, lent: Lent) -> None:
        self._offered.append(lent)
        self._pull()

    def pulled(self, answer: BlocksPulled) -> None:
        lent, slots = self._pulling.pop(answer.number)
        debt = self._debts.get(lent.loan)
        if debt and answer.is_whole:
            debt.unconfirmed[lent.first] = slots
            self._link.send(debt.source.scheduler, Return(self._link.scheduler, lent.loan, lent.first))
            return
        self._slots.give_back(slots)
        if debt:
            self._link.send(debt.source.scheduler, EndLoan(debt.number))
            self._fail(debt)
        self._pull()

    def returned(self, answer: Returned) -> None:
        if (debt := self._debts.get(answer.loan)) is None:
            return
        sequence, pool = debt.sequence, self._cache.pool
        indices = range(answer.first, answer.first + len(debt.unconfirmed[answer.first]))
        if indices.stop - max(indices.start, debt.end) > pool.num_free:  # no room for the tail
            self._link.send(debt.source.scheduler, EndLoan(debt.number))
            self._fail(debt)
            return
        slots, end = debt.unconfirmed.pop(answer.first), min(indices.stop, debt.end)
        first = max(answer.first, sequence.num_published)  # it may have found some meanwhile
        if blocks := sequence.blocks[first:end]:
            self._cache.publish(sequence, first, blocks)
            sequence.furthest = max(sequence.furthest, end * self._cache.block_size)
            self._link.tally["transferred_tokens"] += len(blocks) * self._cache.block_size
            sequence.count_brought("engine", len(blocks) * self._cache.block_size)
        for index in indices:
            key = debt.coming.pop(index)
            if index >= debt.end:
                blocks.append(block := pool.allocate())
                debt.tail.append(block)
                pool.publish(block, key)
        self._importing[number := self._link.next_number()] = slots
        if blocks:
            self._link.tell_worker(MoveBlocks(number, blocks, slots[-len(blocks) :], to_cache=True))
        else:
            self.moved(number)
        self.stalled.clear()
        if not debt.coming:
            self._close(debt)

    def moved(self, number: int) -> bool:
        """Returns whether the move was one of its own."""
        if slots := self._importing.pop(number, None):
            self._slots.give_back(slots)
            self._pull()
        return bool(slots)

    def ended(self, number: int) -> None:
        """The lender has no more. Unless it was to compute, or a lease ran out, that is no failure."""
        if debt := self._debts.get(number):
            (self._fail if debt.source.computes or debt.unconfirmed else self._close)(debt)

    def peer_down(self, peer: str) -> None:
        for debt in [debt for debt in self._debts.values() if debt.source.scheduler == peer]:
            self._fail(debt)

    def _ask(self, sequence: Sequence) -> bool:
        source, sequence.source = sequence.source, None
        if source is None or source.scheduler not in self._link.peers:
            return False
        size, first = self._cache.block_size, sequence.num_published
        end = min(source.num_blocks, self._cache.reusable_blocks(sequence))
        if end <= first:
            return False
        number = self._link.next_number()
        tail = self._cache.tail_keys(sequence, end)
        coming = dict(enumerate(sequence.keys(first, end, size) + tail, first))
        self._debts[number] = Debt(number, sequence, source, end, coming, dict(coming) if tail else coming)
        ask = Borrow(
            self._link.scheduler,
            number,
            self._model_key,
            sequence.tokens[: end * size + 1],
            first,
            self._chunk,
            source.computes,
            sequence.scope,
            sequence.order[0],
            sequence.trace,
        )
        self._link.send(source.scheduler, ask)
        return True

    def _pull(self) -> None:
        while self._offered:
            lent = self._offered[0]
            if debt := self._debts.get(lent.loan):
                if self._slots.num_free < len(lent.slots):
                    return
                number, slots = self._link.next_number(), self._slots.take(len(lent.slots))
                self._pulling[number] = lent, slots
                lender = debt.source.scheduler
                self._link.tell_worker(PullBlocks(number, lender, lent.staging, lent.slots, slots))
            self._offered.popleft()

    def _fail(self, debt: Debt) -> None:
        missing = sum(index < debt.end for index in debt.awaited) * self._cache.block_size
        log.info("%s did not send the KV of %d tokens. Computing instead.", debt.source.scheduler, missing)
        self._link.tally["failed_transfers"] += 1
        self._close(debt)

    def _close(self, debt: Debt) -> None:
        del self._debts[debt.number]
        self._cache.pool.release(debt.tail)
        for slots in debt.unconfirmed.values():
            self._slots.give_back(slots)
        self.stalled.clear()
        self._pull()
