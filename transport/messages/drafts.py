"""Between a scheduler and its sources of drafts: the drafter, and a worker that has a head."""

from greenroom.spec.options import MOST_DRAFT_TOKENS
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages.base import Message, Record
from greenroom.transport.messages.engine import TableUpdate
from greenroom.transport.messages.requests import Scope


class DrafterReady(Message, frozen=True):
    has_model: bool


class DraftContext(Record, frozen=True):
    """A sequence, for a drafter, which keeps its own copy of the text."""

    sequence_id: int
    scope: Scope
    num_generated: int
    greedy: bool
    token_ids: list[int]  # those that the drafter has not yet been sent
    most: int = MOST_DRAFT_TOKENS  # guesses that a step could verify
    tokens_left: int = 0
    sampling: SamplingParams | None = None  # the first time, to a drafter with a model


class HeadContext(Record, frozen=True):
    """A sequence, for its worker, which knows the rest."""

    sequence_id: int
    slot: int
    most: int
    room: int  # positions that have a block, from that of its newest token on


class Prices(Record, frozen=True):
    """What a source needs to tell whether a guess is worth making."""

    min_confidence: float  # a guess less likely than this would not repay its row in the step
    token_s: float = 0.0  # the time that the engine takes for a token, and so what a right guess saves
    patience_s: float = 0.0  # the most that drafting should take


class Propose(Message, frozen=True):
    round: int
    prices: Prices
    streams: list[DraftContext]
    ended: list[DraftContext]


class ProposeFromHead(Message, frozen=True):
    """In its turn among the steps, and with none in flight."""

    round: int
    prices: Prices
    streams: list[HeadContext]
    table_updates: list[TableUpdate]


class Draft(Record, frozen=True):
    sequence_id: int
    token_ids: list[int]
    confidences: list[float]  # that each token, and all before it, are right
    guesser: str = "suffix"  # or "model", or "head"

    def cut(self, most: int) -> "Draft":
        return Draft(self.sequence_id, self.token_ids[:most], self.confidences[:most], self.guesser)

    def worth(self, min_confidence: float) -> float:
        """The tokens that it is expected to give, less the price of its rows."""
        return sum(each - min_confidence for each in self.confidences if each > min_confidence)


class Drafts(Message, frozen=True):
    """A sequence may have several, from different guessers."""

    round: int
    drafts: list[Draft]
    is_from_head: bool = False
    is_catching_up: bool = False  # its model is reading the sequences, and expects to gain from then on
    foreseen: tuple[int, int] = (0, 0)  # of the sequences that it drafted ahead for: hits, and all
