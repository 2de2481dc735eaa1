"""Those whom a scheduler can ask for drafts, and what each has to be told."""

from abc import ABC, abstractmethod

from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.actors.scheduler.sequence import Sequence
from greenroom.transport.messages import (
    CacheInfo,
    DraftContext,
    HeadContext,
    Prices,
    Propose,
    ProposeFromHead,
)

_DEADLINE_S = 0.002
_LATENESS = 1.5  # times the patience that a model is told of
# Suffix decoding gets only the end of a long prompt, which bounds its time and memory. A model needs all
# of it, so new sequences take turns.
_TOKENS_PER_ROUND, _LEAST_WINDOW = 16_384, 512


class DraftSource(ABC):
    def __init__(self, actor: str, is_learned: bool) -> None:
        self.actor = actor
        self.is_learned = is_learned  # so it takes real time, and cannot guess past a step in flight
        self.owes_answer = False  # one that is late is not asked again until it has answered

    @abstractmethod
    def request(
        self, round: int, prices: Prices, streams: list[Sequence], scheduler: Scheduler
    ) -> object: ...

    def deadline_s(self, prices: Prices) -> float:
        """How long a step waits for it. 0 is for as long as it takes."""
        return 0.0


class DrafterSource(DraftSource):
    def __init__(self, actor: str, has_model: bool, is_on_this_host: bool) -> None:
        super().__init__(actor, has_model)
        self._is_on_this_host = is_on_this_host
        self._num_sent: dict[Sequence, int] = {}

    def request(self, round: int, prices: Prices, streams: list[Sequence], scheduler: Scheduler) -> Propose:
        gone = [sequence for sequence in self._num_sent if sequence.id not in scheduler]
        ended = [self._context(sequence, 0) for sequence in gone]
        for sequence in gone:
            del self._num_sent[sequence]
        window, spare, contexts = max(_LEAST_WINDOW, _TOKENS_PER_ROUND // len(streams)), _TOKENS_PER_ROUND, []
        for sequence in streams:
            if sequence not in self._num_sent:
                if not self.is_learned:
                    self._num_sent[sequence] = max(0, len(sequence.tokens) - window)
                elif spare <= 0:
                    continue
                spare -= len(sequence.tokens)
            contexts.append(self._context(sequence, scheduler.most_guesses(sequence)))
        return Propose(round, prices, contexts, ended)

    def deadline_s(self, prices: Prices) -> float:
        if self.is_learned:
            return _DEADLINE_S + _LATENESS * prices.patience_s
        return 0.0 if self._is_on_this_host else _DEADLINE_S  # here it answers in this turn of the mailbox

    def _context(self, sequence: Sequence, most: int) -> DraftContext:
        sent, self._num_sent[sequence] = self._num_sent.get(sequence), len(sequence.tokens)
        return DraftContext(
            sequence.id,
            sequence.scope,
            len(sequence.tokens) - sequence.prompt_length,
            sequence.sampling.temperature == 0,
            sequence.tokens[sent:],
            most,
            sequence.tokens_left,
            sequence.sampling if sent is None else None,
        )


class HeadSource(DraftSource):
    """It needs no deadline, since no step could run on its worker meanwhile."""

    def __init__(self, worker: str, cache: CacheInfo) -> None:
        super().__init__(worker, is_learned=True)
        self._cache = cache

    def request(
        self, round: int, prices: Prices, streams: list[Sequence], scheduler: Scheduler
    ) -> ProposeFromHead:
        request = ProposeFromHead(round, prices, [], [])
        for sequence in streams:
            if sequence.is_seated and (
                most := min(self._cache.head_guesses, scheduler.most_guesses(sequence))
            ):
                assert sequence.slot is not None
                room, updates = scheduler.make_room(sequence, self._cache.head_positions)
                request.table_updates.extend(updates)
                if room:
                    request.streams.append(HeadContext(sequence.id, sequence.slot, min(most, room), room))
        return request
