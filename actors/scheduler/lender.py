"""Gives another engine the blocks of a prompt: those in the pool, and if asked, the rest as it computes them.

    a block is published -> pinned -> MoveBlocks -> the worker fills staging slots -> Lent -> Return

A block is pinned as soon as the step that fills it is sent, since its move runs after that step. So
a prompt's first chunks travel while its later ones are computed.
"""

import logging
from dataclasses import dataclass, field

from msgspec.structs import astuple

from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.actors.scheduler.transfers import LoanLink, Slots
from greenroom.kv.keys import BlockKey, chain, scope_key, tail_keys
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import (
    Borrow,
    CacheInfo,
    EndLoan,
    Lent,
    MoveBlocks,
    Return,
    Returned,
    Source,
    StagingInfo,
    Submit,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LeaseDeadline:
    loan: int
    first: int


@dataclass(eq=False)
class Loan:
    number: int
    borrower: str
    keys: list[BlockKey]
    chunk: int
    next: int  # the first block that is in no slot yet
    pinned: list[int] = field(default_factory=list)  # that one, and those after it
    leases: dict[int, list[int]] = field(default_factory=dict)  # slots, by their first block

    @property
    def sequence_id(self) -> int:
        """Of what computes it here. The router's ids are positive."""
        return ~self.number


class Lender:
    def __init__(
        self,
        link: LoanLink,
        scheduler: Scheduler,
        cache: CacheInfo,
        staging: StagingInfo,
        slots: range,
        chunk: int,
        lease_s: float,
    ) -> None:
        self._link = link
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._cache = cache
        self._staging = staging
        self._slots = Slots(slots)
        self._chunk = chunk
        self._lease_s = lease_s
        self._is_paused = False
        self._loans: dict[int, Loan] = {}
        self._exporting: dict[int, Lent] = {}  # by the move's number. Its slots are its own till then

    @property
    def num_leases(self) -> int:
        return len(self._loans) + self._slots.num_taken

    def begin(self, ask: Borrow, may_compute: bool) -> None:
        if ask.model_key != self._cache.model_key:
            self._link.send(ask.borrower, EndLoan(ask.loan))
            return
        root = scope_key(self._cache.model_key, *astuple(ask.scope))
        keys = chain(root, ask.token_ids[:-1], self._cache.block_size)
        keys += tail_keys(keys, self._cache.tails)
        loan = Loan(ask.loan, ask.borrower, keys, min(ask.chunk, self._chunk), ask.first)
        self._loans[loan.number] = loan
        self._pin(loan)
        lacks = loan.next + len(loan.pinned) < len(keys)
        fits = len(ask.token_ids) <= self._cache.max_model_len
        if ask.computes and lacks and fits and may_compute and not self._is_paused:
            # What the borrower has, such as an answer that it generated, is not computed again here.
            source = Source(ask.borrower, ask.first, computes=False)
            new = Submit(
                loan.sequence_id,
                ask.token_ids,
                SamplingParams(temperature=0),
                max_tokens=0,
                priority=ask.priority,
                scope=ask.scope,
                trace=ask.trace,
                source=source,
            )
            self._scheduler.submit(new, is_loan=True)

    def go_on(self) -> None:
        """Call this after each step is sent, before any block that it published can be evicted."""
        for loan in list(self._loans.values()):
            self._pin(loan)
            while loan.pinned and self._slots.num_free:
                self._export(loan)
            is_exporting = any(lent.loan == loan.number for lent in self._exporting.values())
            if not (loan.pinned or loan.leases or is_exporting or loan.sequence_id in self._scheduler):
                self._end(loan)

    def moved(self, number: int) -> bool:
        """Returns whether that freed slots."""
        if (lent := self._exporting.pop(number, None)) is None:
            return False
        if (loan := self._loans.get(lent.loan)) is None:
            self._slots.give_back(lent.slots)
            return True
        loan.leases[lent.first] = lent.slots
        self._link.send(loan.borrower, lent)
        self._link.post(LeaseDeadline(loan.number, lent.first), self._lease_s)
        return False

    def take_back(self, back: Return) -> None:
        if (loan := self._loans.get(back.loan)) and back.first in loan.leases:
            self._slots.give_back(loan.leases.pop(back.first))
            self._link.send(loan.borrower, Returned(loan.number, back.first))

    def expire(self, deadline: LeaseDeadline) -> bool:
        """Returns whether the lease still held, which ends its loan."""
        if (loan := self._loans.get(deadline.loan)) is None or deadline.first not in loan.leases:
            return False
        log.warning("%s did not take its KV blocks within %g s (lease_s).", loan.borrower, self._lease_s)
        self._link.tally["expired_leases"] += 1
        self._end(loan)
        return True

    def ended(self, number: int) -> None:
        if loan := self._loans.get(number):
            self._drop(loan)

    def peer_down(self, peer: str) -> None:
        for loan in [loan for loan in self._loans.values() if loan.borrower == peer]:
            self._drop(loan)

    def pause(self, is_paused: bool) -> None:
        """While paused it computes for nobody, and so keeps nobody waiting."""
        self._is_paused = is_paused
        if is_paused:
            for loan in self._loans.values():
                self._scheduler.control(loan.sequence_id, "abort")

    def _pin(self, loan: Loan) -> None:
        first = loan.next + len(loan.pinned)
        found = self._pool.find(loan.keys[index] for index in range(first, len(loan.keys)))
        self._pool.share(found)
        loan.pinned += found

    def _export(self, loan: Loan) -> None:
        slots, number = self._slots.take(min(loan.chunk, len(loan.pinned))), self._link.next_number()
        blocks, loan.pinned = loan.pinned[: len(slots)], loan.pinned[len(slots) :]
        self._exporting[number] = Lent(loan.number, loan.next, slots, self._staging)
        self._link.tell_worker(MoveBlocks(number, blocks, slots, to_cache=False))
        self._pool.release(blocks)
        loan.next += len(slots)

    def _end(self, loan: Loan) -> None:
        self._link.send(loan.borrower, EndLoan(loan.number))
        self._drop(loan)

    def _drop(self, loan: Loan) -> None:
        del self._loans[loan.number]
        self._scheduler.control(loan.sequence_id, "abort")
        self._pool.release(loan.pinned)
        for slots in loan.leases.values():
            self._slots.give_back(slots)
