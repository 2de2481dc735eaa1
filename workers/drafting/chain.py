"""A draft as it grows, and what can make it grow."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from greenroom.kernels.backend import SequenceState
from greenroom.spec.sampling import TokenScores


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
