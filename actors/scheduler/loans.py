"""Blocks that pass between engines. Whatever goes wrong with a loan, the borrower just computes the rest."""

from greenroom.actors.scheduler.borrower import Borrower
from greenroom.actors.scheduler.lender import LeaseDeadline, Lender
from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.actors.scheduler.transfers import LoanLink, halves
from greenroom.transport.messages import (
    BlocksMoved,
    BlocksPulled,
    Borrow,
    CacheInfo,
    EndLoan,
    Lent,
    Return,
    Returned,
    StagingInfo,
)

LoanMessage = Borrow | Lent | BlocksPulled | Return | Returned | EndLoan | BlocksMoved | LeaseDeadline


class Loans:
    def __init__(
        self,
        link: LoanLink,
        scheduler: Scheduler,
        cache: CacheInfo,
        staging: StagingInfo,
        slots: range,
        lease_s: float,
    ) -> None:
        # Each direction has its own slots, so two engines that lend to each other cannot lock up.
        outward, inward = halves(slots)
        chunk = max(1, min(staging.blocks_at_once, len(outward) // 2))  # one fills while another is read
        self.lender = Lender(link, scheduler, cache, staging, outward, chunk, lease_s)
        self.borrower = scheduler.borrower = Borrower(link, scheduler.cache, cache.model_key, inward, chunk)

    @property
    def num_leases(self) -> int:
        return self.lender.num_leases + self.borrower.num_leases

    def peer_down(self, peer: str) -> None:
        self.lender.peer_down(peer)
        self.borrower.peer_down(peer)

    def handle(self, message: LoanMessage) -> bool:
        """Returns whether the scheduler should take a turn, which also lets the lender go on."""
        match message:
            case Borrow():
                # Engines that each waited for the other's computing could wait for ever.
                self.lender.begin(message, may_compute=not self.borrower.awaits_computing)
            case Return():
                self.lender.take_back(message)
            case LeaseDeadline():
                return self.lender.expire(message)
            case Lent():
                self.borrower.lent(message)
                return False
            case BlocksPulled():
                self.borrower.pulled(message)
            case Returned():
                self.borrower.returned(message)
            case EndLoan(loan):
                self.lender.ended(loan)
                self.borrower.ended(loan)
            case BlocksMoved(number):
                return self.lender.moved(number) or self.borrower.moved(number)
        return True
