"""A draft as it grows, and what can make it grow."""

from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple, Protocol

from greenroom.kernels.backend import SequenceState
from greenroom.spec.sampling import SamplingParams, TokenScores
from greenroom.transport.messages import Draft

# What a guess's hit rate is kept by: greedy or sampled, first or later, whether a hint agreed, how sure.
Kind = tuple[bool, bool, bool, int]


class Guess(NamedTuple):
    token: int
    scores: TokenScores
    chance: float | None = None  # that it is right if those before it are, where the guesser says so itself


@dataclass(slots=True, eq=False)
class Chain:
    """Its state is a copy, with a sampler that has the sequence's noise and gives scores."""

    state: SequenceState  # the known tokens, and then the guesses
    num_known: int
    most: int  # guesses, at least 1
    room: int  # positions that have a block, from that of the newest known token on. At least `most`
    guesses: list[Guess] = field(default_factory=list)
    params: SamplingParams = field(default_factory=SamplingParams)  # of its sampler
    hints: list[int] = field(default_factory=list)  # a cheaper drafter's guesses
    # For each guess that has been rated:
    kinds: list[Kind] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that it is right if those before it are
    confidence: float = 1.0  # that all are

    @property
    def is_open(self) -> bool:
        count = len(self.guesses)
        return count < self.most and not (count and self.guesses[-1].token in self.params.stop_token_ids)

    @property
    def next_hints(self) -> list[int]:
        """Those that follow its guesses, unless the two have parted."""
        count = len(self.guesses)
        return self.hints[count:] if self.hints[:count] == [guess.token for guess in self.guesses] else []

    def draft(self, sequence_id: int, guesser: str) -> Draft:
        tokens = [guess.token for guess in self.guesses]
        return Draft(sequence_id, tokens, list(accumulate(self.chances, mul)), guesser)

    def add(self, guess: Guess) -> None:
        self.guesses.append(guess)
        self.state.tokens.append(guess.token)


class Guesser(Protocol):
    @property
    def most_chains(self) -> int: ...

    def extend(self, chains: list[Chain]) -> None:
        """Adds one guess or more to each, and never more than its `most` in all.

        A round's first call has chains with no guesses. Each later one has some of those of the call before.
        """
