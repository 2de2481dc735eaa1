"""The scheduler's side of speculation. A round asks every source, and ends in one choice for the batch."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from greenroom.actors.scheduler.budget import better_drafts, choose
from greenroom.actors.scheduler.draft_sources import DraftSource
from greenroom.actors.scheduler.pacing import WORTHWHILE, Pacing
from greenroom.actors.scheduler.scheduler import WORTH_A_GAP, Scheduler
from greenroom.actors.scheduler.step_cost import StepCost
from greenroom.transport.actor import Runtime
from greenroom.transport.messages import Draft, Drafts, Prices

LEAST_CONFIDENCE = 0.08


@dataclass(frozen=True)
class DraftDeadline:
    round: int


@dataclass
class Round:
    prices: Prices
    began: float
    awaited: list[DraftSource]
    is_learned: bool
    drafts: list[Draft]
    is_catching_up: bool = False


class Speculation:
    def __init__(self, runtime: Runtime, clock: Callable[[], float] = time.perf_counter) -> None:
        self.cost = StepCost()
        self.drafter: DraftSource | None = None  # while it is up
        self.head: DraftSource | None = None
        self.number = 0  # of the latest round
        self._runtime = runtime
        self._clock = clock
        self._round: Round | None = None
        self._pacing = Pacing()

    @property
    def is_waiting(self) -> bool:
        return self._round is not None

    @property
    def takes_time(self) -> bool:
        """Whether the open round waits for a draft model. A head is quicker than a report."""
        return bool(self._round and self.drafter and self.drafter.is_learned)

    @property
    def has_sources(self) -> bool:
        return bool(self.drafter or self.head)

    def needs_results(self, scheduler: Scheduler) -> bool:
        """Whether the next step should wait for those in flight, so that a round can come between."""
        if self._pacing.is_resting or not (scheduler.overlaps and scheduler.has_steps_in_flight):
            return False
        return any(source.is_learned for source in self._free()) and bool(scheduler.streams())

    def ask(self, scheduler: Scheduler) -> None:
        """Opens a round, if one is due."""
        sources = self._free()
        if not sources or scheduler.busy or not (streams := scheduler.streams()):
            return
        is_learned = any(source.is_learned for source in sources)
        if self._pacing.skips(len(streams), is_learned and scheduler.overlaps):
            return
        if is_learned and scheduler.overlaps and scheduler.has_steps_in_flight:
            return
        self.number += 1
        prices = self._prices(len(streams))
        self._round = Round(prices, self._clock(), sources, is_learned, [])
        for source in sources:
            source.owes_answer = True
            self._runtime.send(source.actor, source.request(self.number, prices, streams, scheduler))
        if deadline_s := max(source.deadline_s(prices) for source in sources):
            self._runtime.post(DraftDeadline(self.number), deadline_s)

    def hear(self, message: Drafts | DraftDeadline) -> bool:
        """True if the open round now waits for nothing. A deadline ends its wait for the drafter."""
        round = self._round if message.round == self.number else None
        source = self.head if isinstance(message, Drafts) and message.is_from_head else self.drafter
        if isinstance(message, Drafts) and source:
            source.owes_answer = False
        if round is None:
            return False
        if isinstance(message, Drafts):
            round.drafts += message.drafts
            round.is_catching_up |= message.is_catching_up
        round.awaited = [each for each in round.awaited if each in self._sources() and each is not source]
        return not round.awaited

    def close(self, scheduler: Scheduler) -> dict[int, list[int]]:
        """The guesses to verify, by sequence."""
        round, streams = self._round, scheduler.streams()
        self._round = None
        if round is None or not streams:  # since it opened, they have ended or a prompt has come
            return {}
        under_way = {sequence.id for sequence in streams if not sequence.gap}
        most = {each.id: scheduler.most_guesses(each) + (each.id in under_way) for each in streams}
        drafts = [draft.cut(most[draft.sequence_id]) for draft in round.drafts if draft.sequence_id in most]
        drafts = better_drafts(drafts, round.prices.min_confidence)
        step_s = self.cost.seconds(len(streams))
        drafting = (self._clock() - round.began) / step_s if round.is_learned and step_s else 0.0
        guesses, speedup = choose(self.cost, len(streams), drafts, drafting, under_way)
        if not round.is_catching_up:  # which is an investment, and says nothing of the rounds to come
            self._pacing.observe(speedup)
            expected = max(speedup, self._pacing.speedup) if round.is_learned else speedup
            # No step can be queued behind one with drafts. A learned round has paid that price already.
            spoils_overlap = scheduler.overlaps and not round.is_learned
            if expected < max(WORTHWHILE, 1 + WORTH_A_GAP * spoils_overlap):
                self._pacing.rest(len(streams), round.is_learned and scheduler.overlaps, expected)
                if spoils_overlap:
                    return {}
        guessers = {draft.sequence_id: draft.guesser for draft in drafts}
        for sequence in streams:
            sequence.guessed_by = guessers.get(sequence.id, "")
        return guesses

    def abandon(self) -> None:
        """The sequences have moved on, so the answers would follow older tokens."""
        self._round = None

    def _sources(self) -> list[DraftSource]:
        return [source for source in (self.drafter, self.head) if source]

    def _free(self) -> list[DraftSource]:
        return [source for source in self._sources() if not source.owes_answer]

    def _prices(self, streams: int) -> Prices:
        """The more that drafts gain, the less a token is worth, and so the surer a guess must be."""
        step_s, speedup = self.cost.seconds(streams), max(1.0, self._pacing.speedup)
        row = streams * (self.cost.growth(streams) - 1)  # in tokens of a plain step
        if step_s:  # the next row may be the last cheap one, and a guesser serves every stream
            row = max(row, self.cost.seconds(2 * streams) / step_s - 1)
        return Prices(max(LEAST_CONFIDENCE, row * speedup), step_s / streams / speedup, step_s)
