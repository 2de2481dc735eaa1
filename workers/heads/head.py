"""What all heads have: a part in the model's pass, passes of their own, and the model's vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from greenroom.kernels.backend import Span
from greenroom.kernels.draft_ops import Pass, PassExecutor
from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.head_config import EMBEDDING, LM_HEAD, HeadCheckpoint, HeadLimits
from greenroom.workers.drafting.chain import Chain, Guess
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.llama import Llama
from greenroom.workers.models.rope import rope_frequencies


class Head(ABC):
    """A `Guesser`. The model must have computed all of a chain's known tokens but the newest."""

    def __init__(
        self, checkpoint: HeadCheckpoint, weights: Weights, model: Llama, limits: HeadLimits
    ) -> None:
        self.config = config = checkpoint.weights.config
        self.model, self.taps, self.switches, self.limits = (
            model,
            checkpoint.taps,
            checkpoint.switches,
            limits,
        )
        self.embedding, self.lm_head = model.embedding, model.head
        if EMBEDDING in weights:
            self.embedding = weights.matrix("model.embed_tokens", config.vocab_size, config.hidden_size)
        if LM_HEAD in weights:
            self.lm_head = weights.matrix("lm_head", checkpoint.vocab_size, config.hidden_size)
        self.token_ids = np.array(checkpoint.token_ids, np.int32)
        self.rope = rope_frequencies(config)
        self.executors: Sequence[PassExecutor] = ()  # of its passes, once they are compiled

    @property
    def most_chains(self) -> int:
        return self.limits.chains

    @abstractmethod
    def follow(self, ops: Ops, states: list[Tensor]) -> None:
        """The context part. From the tapped states, it leaves in the cache what later guesses attend to."""

    @abstractmethod
    def passes(self) -> list[Pass]: ...

    @abstractmethod
    def extend(self, chains: list[Chain]) -> None: ...

    def with_model(self, ops: Ops) -> Tensor:
        logits, states = self.model.tapped(ops, self.taps)
        self.follow(ops, states)
        return logits

    def widened(self, ops: Ops, logits: Tensor) -> Tensor:
        """To the model's vocabulary, by whose ids the sampler finds each token's noise."""
        if not len(self.token_ids):
            return logits
        return ops.draft.spread(logits, self.token_ids, self.config.vocab_size)

    def logits(self, ops: Ops, normed: Tensor) -> Tensor:
        return self.widened(ops, ops.linear(ops.output_rows(normed), self.lm_head))

    def run_masked(self, executor: PassExecutor, chains: list[Chain], spans: list[Span]) -> None:
        """Rows after a chain's newest token hold the mask token. Each output row becomes a guess."""
        for state, start, count, _ in spans:
            state.tokens.extend([self.switches.mask_token_id] * (start + count - len(state.tokens)))
        tokens, scores = executor.run(spans)
        first = 0
        for chain, (state, _, _, outputs) in zip(chains, spans, strict=True):
            del state.tokens[chain.num_known :]
            for row in range(first, first + outputs):
                chain.add(Guess(tokens[row], scores[row]))
            first += outputs


def newest_rows(chains: list[Chain]) -> list[Span]:
    return [(chain.state, len(chain.state.tokens) - 1, 1, 1) for chain in chains]
