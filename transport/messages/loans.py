"""Between two schedulers, one of which lends the other a sequence's blocks. Each loan is:

    Borrow, then for each chunk: Lent -> the borrower's worker copies it -> Return -> Returned

A chunk's slots are leased. The borrower uses its copy only if `Returned` says that the lease still held.
"""

from greenroom.transport.messages.base import Message
from greenroom.transport.messages.engine import StagingInfo
from greenroom.transport.messages.requests import Scope


class Borrow(Message, frozen=True):
    """Asks for the whole blocks of these tokens, from block `first` on. The borrower has those before."""

    borrower: str
    loan: int
    token_ids: list[int]
    first: int
    computes: bool
    scope: Scope
    priority: int
    trace: str


class Lent(Message, frozen=True):
    loan: int
    first: int
    slots: list[int]
    staging: StagingInfo
    num_cached: int  # of these blocks, which were not computed for this loan


class Return(Message, frozen=True):
    borrower: str
    loan: int
    first: int


class Returned(Message, frozen=True):
    loan: int
    first: int


class EndLoan(Message, frozen=True):
    """From either side. What has not been `Returned` is void."""

    loan: int
