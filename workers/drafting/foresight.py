"""Speculative speculative decoding: while a step verifies a draft, draft for its likely outcomes.

An outcome is some right guesses and then a token of the model's own. If all that were verified were right,
that token is most likely the draft model's next, so the trunk simply grows on. Otherwise it is most likely a
runner-up, and a branch starts from each of the likeliest.
"""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from greenroom.workers.drafting.chain import Chain
from greenroom.workers.drafting.draft_cache import DraftCache, Stream
from greenroom.workers.drafting.draft_model import DraftModel, ModelChain
from greenroom.workers.drafting.odds import Odds, rivals

_FAN_OUT = 3  # runners-up for each guess
_LEAST_CHANCE = 0.01  # of an outcome that gets a branch
_BRANCHES_AT_ONCE = 4  # for each sequence, so that the likeliest are done if time runs out
DEPTH = 8  # the most guesses for an outcome


@dataclass(eq=False)
class Tree:
    stream: Stream
    trunk: ModelChain
    num_offered: int  # of the trunk's guesses
    branches: list[ModelChain] = field(default_factory=list)

    def continuation(self, tokens: Sequence[int]) -> tuple[Chain, int] | None:
        """A chain that has guessed past these tokens, and its first guess that does."""
        start = self.trunk.num_known
        for chain in (self.trunk, *self.branches):
            first = len(tokens) - chain.num_known
            if 0 <= first < len(chain.guesses) and chain.state.tokens[start : len(tokens)] == tokens[start:]:
                return chain, first
        return None


class Foresight:
    def __init__(self, model: DraftModel, cache: DraftCache, odds: Odds) -> None:
        self._model = model
        self._cache = cache
        self._odds = odds

    def grow(self, trees: list[Tree], floor: float, is_wanted: threading.Event) -> None:
        """Stops within a pass of the event."""
        for tree in trees:
            self._widen(tree)
        self._pass([tree.trunk for tree in trees if tree.trunk.is_open], is_wanted)
        outcomes = [(*outcome, tree) for tree in trees for outcome in self._outcomes(tree)]
        outcomes.sort(key=lambda outcome: -outcome[0])
        # A trunk's guesses count from past the token that follows the last one offered.
        growing = [(tree.trunk, tree.num_offered + 1) for tree in trees]
        wave = _BRANCHES_AT_ONCE * len(trees)
        while (growing or outcomes) and not is_wanted.is_set():
            held: list[int] = []
            for _, index, token, tree in outcomes[:wave]:
                if branch := self._branch(tree, index, token, held):
                    growing.append((branch, 0))
            del outcomes[:wave]
            while growing and not is_wanted.is_set():
                growing = [(chain, first) for chain, first in growing if is_promising(chain, first, floor)]
                self._pass([chain for chain, _ in growing], is_wanted)
            self._cache.pool.release(held)

    def _widen(self, tree: Tree) -> None:
        trunk, blocks = tree.trunk, tree.stream.blocks
        most = tree.num_offered + 1 + DEPTH
        if most > trunk.most and self._cache.cover(blocks, trunk.num_known + most):
            trunk.most, trunk.state.block_tables = most, self._cache.tables(blocks)

    def _outcomes(self, tree: Tree) -> Iterable[tuple[float, int, int]]:
        """Each one's chance, the guess that it replaces, and with which token."""
        trunk, reached = tree.trunk, 1.0
        for index, chance in enumerate(trunk.chances[: tree.num_offered + 1]):
            guess = trunk.guesses[index]
            others = rivals(guess, trunk.params, trunk.num_known + index)
            rest = max(1 - others.pop(guess.token, 0.0), 1e-6)
            for token in sorted(others, key=others.__getitem__, reverse=True)[:_FAN_OUT]:
                if (likelihood := reached * (1 - chance) * others[token] / rest) >= _LEAST_CHANCE:
                    yield likelihood, index, token
            reached *= chance

    def _branch(self, tree: Tree, index: int, token: int, held: list[int]) -> ModelChain | None:
        """It shares the trunk's whole blocks before the fork, and computes the rest again in its own."""
        fork = tree.trunk.num_known + index
        shared = min(fork, tree.trunk.num_computed) // self._cache.size
        blocks = tree.stream.blocks[:shared]
        if fork - shared * self._cache.size >= self._model.most_rows:
            return None
        if not self._cache.cover(blocks, fork + 1 + DEPTH):
            return None
        held += blocks[shared:]
        branch = self._model.chain(tree.stream, blocks, DEPTH)
        branch.state.tokens = tree.trunk.state.tokens[:fork]
        branch.state.tokens.append(token)
        branch.num_known, branch.num_computed = fork + 1, shared * self._cache.size
        tree.branches.append(branch)
        return branch

    def _pass(self, chains: list[ModelChain], is_wanted: threading.Event) -> None:
        most = self._model.most_chains
        for first in range(0, len(chains), most):
            if not is_wanted.is_set():
                self._model.extend(list(chains[first : first + most]))
        for chain in chains:
            self._odds.rate(chain)


def is_promising(chain: Chain, first: int, floor: float) -> bool:
    """Whether its guesses from `first` on could do with another."""
    confidence = 1.0
    for chance in chain.chances[first:]:
        confidence *= chance
    return chain.is_open and confidence > floor
