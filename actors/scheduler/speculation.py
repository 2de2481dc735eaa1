"""The scheduler's side of speculation: what to ask a drafter, and which guesses repay their rows."""

from collections.abc import Container

from greenroom.actors.scheduler.sequence import Sequence
from greenroom.actors.scheduler.step_cost import StepCost
from greenroom.transport.messages import Draft, DraftContext, Propose

LEAST_CONFIDENCE = 0.08
WORTHWHILE_GAIN = 1.05
# The drafter gets only the end of a long prompt, which bounds its time and memory.
_TOKENS_PER_ROUND, _LEAST_WINDOW = 16_384, 512


class Speculation:
    def __init__(self) -> None:
        self.cost = StepCost()
        self.round = 0
        self._rest = 0  # steps to go without asking
        self._num_sent: dict[Sequence, int] = {}

    def restart(self) -> None:
        """The drafter is new, and knows no sequence."""
        self._num_sent.clear()

    def ask(self, streams: list[Sequence], unfinished: Container[int]) -> Propose | None:
        self._rest = min(self._rest, len(streams) - 1)
        if self._rest:
            self._rest -= 1
            return None
        break_even = self.cost.exponent(len(streams))
        gone = [sequence for sequence in self._num_sent if sequence.id not in unfinished]
        ended = list(map(self._context, gone))
        for sequence in gone:
            del self._num_sent[sequence]
        window = max(_LEAST_WINDOW, _TOKENS_PER_ROUND // len(streams))
        for sequence in streams:
            self._num_sent.setdefault(sequence, max(0, len(sequence.tokens) - window))
        self.round += 1
        return Propose(
            self.round, list(map(self._context, streams)), ended, max(LEAST_CONFIDENCE, break_even)
        )

    def choose(
        self, streams: int, drafts: list[Draft], under_way: Container[int] = (), least_gain: float = 0.0
    ) -> dict[int, list[int]]:
        """Takes the surest guesses of the whole batch, as many as give the most tokens a second.

        The first guess of a sequence in `under_way` is at a token that a step in flight will give.
        """
        if not streams:  # since the drafter was asked, they have ended or a prompt has come
            return {}
        guesses = sorted(
            (-confidence, length, index)
            for index, draft in enumerate(drafts)
            for length, confidence in enumerate(draft.confidences, 1)
            if length > (draft.sequence_id in under_way)
        )
        tokens, time = float(streams), 1.0
        best_rate, best_count = tokens, 0
        for count, (negative_confidence, _, _) in enumerate(guesses, 1):
            tokens -= negative_confidence
            time *= self.cost.growth(streams + count - 1)
            if tokens / time > best_rate:
                best_rate, best_count = tokens / time, count
        # Drafting takes time for each stream. After a round that gained little, a batch of n streams
        # rests for n - 1 steps, so fruitless drafting costs what it costs a single stream.
        if best_rate < max(WORTHWHILE_GAIN, 1 + least_gain) * streams:
            self._rest = streams - 1
            if least_gain:
                return {}
        # A draft's confidences only fall, so its longest chosen prefix comes last.
        return {drafts[i].sequence_id: drafts[i].token_ids[:length] for _, length, i in guesses[:best_count]}

    def _context(self, sequence: Sequence) -> DraftContext:
        new = sequence.tokens[self._num_sent[sequence] :]
        self._num_sent[sequence] = len(sequence.tokens)
        greedy = sequence.sampling.temperature == 0
        return DraftContext(
            sequence.id, sequence.scope, len(sequence.tokens) - sequence.prompt_length, greedy, new
        )
