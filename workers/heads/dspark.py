"""DSpark: DFlash, whose tokens are picked one by one with a bias from the token before, and a confidence."""

import math
from dataclasses import replace

from greenroom.kernels.draft_ops import Pass, Ring
from greenroom.kernels.ops import Ops, Tensor
from greenroom.spec.head_config import HeadCheckpoint, HeadLimits
from greenroom.workers.drafting.chain import Chain, Guess
from greenroom.workers.heads.dflash import DFlash
from greenroom.workers.heads.head import newest_rows
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models.llama import Llama


class Markov:
    """A bias on the logits, of low rank. It depends on the token before, and may on the row's output."""

    def __init__(self, checkpoint: HeadCheckpoint, weights: Weights, chains: int) -> None:
        config, rank = checkpoint.weights.config, checkpoint.switches.markov_rank
        self.kind, hidden = checkpoint.switches.markov_head_type, config.hidden_size
        self.embedding = weights.matrix("markov_head.markov_w1", config.vocab_size, rank)
        self.to_logits = weights.matrix("markov_head.markov_w2", checkpoint.vocab_size, rank)
        if self.kind == "gated":
            self.gate = weights.matrix("markov_head.gate_proj", rank, hidden + rank, bias=True)
        elif self.kind == "rnn":
            name, thirds = "markov_head.joint_proj", [slice(i * rank, (i + 1) * rank) for i in range(3)]
            biases = weights.array(f"{name}.bias", (3 * rank,))
            self.gate, self.candidate, self.output = weights.slices(
                f"{name}.weight", (3 * rank, 2 * rank + hidden), thirds, biases
            )
            self.states = Ring("markov", chains, 2, rank)

    def __call__(self, ops: Ops, token: Tensor, output: Tensor, logits: Tensor) -> Tensor:
        if self.kind == "gated":
            token = ops.gated(token, ops.linear(ops.draft.join([output, token]), self.gate), "sigmoid")
        elif self.kind == "rnn":
            token = self._recur(ops, token, output)
        return ops.linear(token, self.to_logits, add_to=logits)

    def _recur(self, ops: Ops, token: Tensor, output: Tensor) -> Tensor:
        state = ops.draft.recall(self.states, -1)
        joined = ops.draft.join([state, token, output])
        kept = ops.gated(state, ops.linear(joined, self.gate), "sigmoid")
        candidate = ops.activated(joined, self.candidate, "tanh")
        taken = ops.gated(candidate, ops.linear(joined, self.gate, -1.0), "sigmoid")  # 1 - sigmoid(gate)
        ops.draft.remember(self.states, ops.add(kept, taken))
        return ops.activated(joined, self.output, "tanh")


class DSpark(DFlash):
    def __init__(
        self, checkpoint: HeadCheckpoint, weights: Weights, model: Llama, limits: HeadLimits
    ) -> None:
        super().__init__(checkpoint, weights, model, limits)
        switches = self.switches
        self.markov = Markov(checkpoint, weights, limits.chains) if switches.markov_rank else None
        self.confidence = None
        if switches.enable_confidence_head:
            inputs = self.config.hidden_size + switches.markov_rank * switches.confidence_head_with_markov
            self.confidence = weights.matrix("confidence_head.proj", 1, inputs, bias=True, exact=True)
        # The LM head is read once for the whole block, and not for each pick.
        self.plain_logits = Ring("logits", limits.chains, switches.block_size, checkpoint.vocab_size)
        self.log_odds = Ring("confidence", limits.chains, 1, 1)

    def keep(self, ops: Ops, outputs: Tensor) -> None:
        super().keep(ops, outputs)
        ops.draft.remember(self.plain_logits, ops.linear(outputs, self.lm_head))

    def pick(self, ops: Ops) -> Tensor:
        logits = ops.draft.recall(self.plain_logits, self.offset)
        features = output = ops.draft.recall(self.outputs, self.offset)
        if self.markov:
            token = ops.embed(self.markov.embedding)
            logits = self.markov(ops, token, output, logits)
            if self.confidence is not None and self.switches.confidence_head_with_markov:
                features = ops.draft.join([output, token])
        if self.confidence is not None:
            ops.draft.remember(self.log_odds, ops.linear(features, self.confidence))
        return self.widened(ops, ops.output_rows(logits))

    def passes(self) -> list[Pass]:
        return [Pass(self.block, self.limits.rows, 0), Pass(self.pick, self.most_chains, self.most_chains)]

    def extend(self, chains: list[Chain]) -> None:
        picker = self.executors[1]
        if not chains[0].guesses:
            self.run_block(chains)
            if self.markov and self.markov.kind == "rnn":
                self._start_recurrence(chains)
        tokens, scores = picker.run(newest_rows(chains))
        log_odds = None if self.confidence is None else picker.remembered(self.log_odds)
        for row, chain in enumerate(chains):
            chance = None if log_odds is None else _sigmoid(float(log_odds[chain.state.slot, 0, 0]))
            chain.add(Guess(tokens[row], scores[row], chance))

    def _start_recurrence(self, chains: list[Chain]) -> None:
        """It starts from zeros at the block's first row, also where that row guesses nothing."""
        for chain in chains:
            chain.state.first_remembered = chain.num_known - 1 - self.offset
        if self.offset:  # that row is the pick of the position before, and its token is the newest
            states = [replace(c.state, tokens=c.state.tokens[:]) for c in chains]
            for state in states:
                state.tokens[-2] = state.tokens[-1]
            self.executors[1].run([(state, len(state.tokens) - 2, 1, 0) for state in states])


def _sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2  # which cannot overflow
