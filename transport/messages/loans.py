"""Between two schedulers, one of which lends the other a sequence's blocks. Each loan is:

    Borrow, then for each chunk: Lent -> the borrower's worker copies it -> Return -> Returned

A chunk's slots are leased. The borrower uses its copy only if `Returned` says that the lease still held.
"""

from greenroom.transport.messages.base import Message
from greenroom.transport.messages.engine import StagingInfo
from greenroom.transport.messages.requests import Scope


class Borrow(Message, frozen=True):
    """Asks for the blocks of all these tokens but the last, from block `first` on. It has those before.

    Their tail follows them, and is numbered on from them.
    """

    borrower: str
    loan: int
    model_key: bytes  # the lender may have restarted with another since the router chose it
    token_ids: list[int]
    first: int
    chunk: int  # the most blocks in one `Lent`
    computes: bool
    scope: Scope
    priority: int
    trace: str


class Lent(Message, frozen=True):
    loan: int
    first: int
    slots: list[int]
    staging: StagingInfo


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
