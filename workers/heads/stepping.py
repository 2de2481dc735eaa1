"""Heads that guess a token a pass, from the token before it and the hidden state before that.

The entry at position p is made from token p and the state of p - 1, so a block depends on no later token.
That state is the model's where the model has computed it. Beyond, it is the head's own last output.
"""

from abc import abstractmethod

from greenroom.kernels.draft_ops import Pass, Ring
from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.head_config import HeadCheckpoint, HeadLimits
from greenroom.spec.options import MOST_DRAFT_TOKENS
from greenroom.workers.drafting.chain import Chain, Guess
from greenroom.workers.heads.head import Head, newest_rows
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.llama import Llama

FIRST_KEY = 1  # no state comes before position 0, so it has no entry


class SteppingHead(Head):
    def __init__(
        self, checkpoint: HeadCheckpoint, weights: Weights, model: Llama, limits: HeadLimits
    ) -> None:
        super().__init__(checkpoint, weights, model, limits)
        # The next round may start after any row of a verification.
        self.states = Ring("states", limits.slots, MOST_DRAFT_TOKENS + 1, self.config.hidden_size)

    @abstractmethod
    def fuse(self, ops: Ops, states: list[Tensor]) -> Tensor:
        """One state from those that were tapped."""

    @abstractmethod
    def write(self, ops: Ops, previous: Tensor) -> None:
        """What `step` does to the cache, and no more."""

    @abstractmethod
    def step(self, ops: Ops, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The state for the next position, and the input of the LM head."""

    def follow(self, ops: Ops, states: list[Tensor]) -> None:
        state = self.fuse(ops, states)
        self.write(ops, ops.draft.recall(self.states, -1, own=state))
        ops.draft.remember(self.states, state)

    def guess(self, ops: Ops) -> Tensor:
        state, normed = self.step(ops, ops.draft.recall(self.states, -1))
        ops.draft.remember(self.states, state)
        return self.logits(ops, normed)

    def passes(self) -> list[Pass]:
        return [Pass(self.guess, self.limits.rows, self.limits.rows)]

    def extend(self, chains: list[Chain]) -> None:
        tokens, scores = self.executors[0].run(newest_rows(chains))
        for row, chain in enumerate(chains):
            chain.add(Guess(tokens[row], scores[row]))
