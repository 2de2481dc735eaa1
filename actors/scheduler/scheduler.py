"""Continuous batching under one token budget, with prefix caching, priorities and preemption."""

import itertools
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Container, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import astuple, replace

from greenroom.actors.scheduler.borrower import Borrower
from greenroom.actors.scheduler.outputs import take_rows
from greenroom.actors.scheduler.prefix_cache import PrefixCache
from greenroom.actors.scheduler.sequence import Hold, Sequence
from greenroom.actors.scheduler.tables import Tables
from greenroom.actors.scheduler.tiers import Tiers
from greenroom.kv.events import EventLog
from greenroom.kv.keys import BlockKey, scope_key
from greenroom.spec import clock
from greenroom.spec.cache_shape import MOST_STATE_GUESSES
from greenroom.spec.options import MOST_DRAFT_TOKENS, BatchOptions, SessionOptions
from greenroom.spec.sizes import ceil_div
from greenroom.transport.messages import (
    Action,
    Admission,
    CacheInfo,
    EngineStats,
    Output,
    Step,
    StepResult,
    Submit,
    TableUpdate,
)

# No step can be queued behind one with drafts, so where steps overlap, drafts must add this share of tokens.
WORTH_A_GAP = 0.25
_by_order = attrgetter("order")


class Share(NamedTuple):
    """A sequence's part in a step in flight."""

    sequence: Sequence
    slot: int
    rows: int  # of output
    draft: list[int]


class Scheduler:
    """Call `schedule` for a step unless it is `busy`, and `confirm` with each result in order.

    The worker runs steps in order. So a sequence can give up its slot and blocks while a step still
    uses them: whoever gets them next comes in a later step.
    """

    def __init__(
        self,
        options: BatchOptions,
        cache: CacheInfo,
        sessions: SessionOptions | None = None,
        events: EventLog | None = None,
    ) -> None:
        self.cache = PrefixCache(cache, options.enable_prefix_caching, sessions or SessionOptions(), events)
        self.pool = self.cache.pool
        self.tiers: Tiers | None = None
        self.borrower: Borrower | None = None
        self.tally: dict[str, Any] = defaultdict(int)  # fields of the next EngineStats
        self.overlaps = cache.steps_in_flight > cache.stages  # a step may go on from one in flight
        self._options = options = options.or_step_tokens(cache.default_step_tokens)
        self._block_size = cache.block_size
        self._info = cache
        self._tables = Tables(self.cache)
        self._has_state = cache.tails.has_state
        self._filling: set[BlockKey] = set()  # blocks that the step being scheduled completes, if of state
        self._sequences: dict[int, Sequence] = {}
        self._on_trial: int | None = None  # the one sequence that may run
        # Both in order. A sequence that is in neither has holds.
        self._running: list[Sequence] = []
        self._waiting: list[Sequence] = []
        self._free_slots = list(range(options.num_slots))
        self._arrivals = itertools.count()
        self._step_number = 0
        self._first_after_idle = 1  # a step's number
        self._in_flight: deque[list[Share]] = deque()
        self._has_drafts_in_flight = False  # whose sequences' next positions are not known

    @property
    def busy(self) -> bool:
        return len(self._in_flight) >= self._info.steps_in_flight or self._has_drafts_in_flight

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._in_flight)

    def __contains__(self, sequence_id: object) -> bool:
        return sequence_id in self._sequences

    def streams(self) -> list[Sequence]:
        """The running sequences, if the next step will only decode. Otherwise nothing."""
        running = self._running
        if self.borrower and (stalled := self.borrower.stalled):
            running = [sequence for sequence in running if sequence not in stalled]
        prompts = any(s.gap > 1 or len(s.tokens) == s.prompt_length for s in running)
        return [] if prompts or (self._waiting and self._free_slots) else self._micro_batch(running)

    def _micro_batch(self, streams: list[Sequence]) -> list[Sequence]:
        """Those of the next step. A pipeline has a step in each stage, so each takes a part of them."""
        if self._info.stages == 1:
            return streams
        return [stream for stream in streams if stream.gap][: ceil_div(len(streams), self._info.stages)]

    def most_guesses(self, stream: Sequence, wanted: int = MOST_DRAFT_TOKENS) -> int:
        """That its next span could end in, if there are blocks for them."""
        count = max(0, min(wanted, stream.tokens_left - 1))
        if self._has_state:  # a block's state passes to the next only once its tokens are certain
            return min(count, MOST_STATE_GUESSES, -(stream.num_scheduled + 1) % self._block_size)
        return count

    def make_room(self, stream: Sequence, positions: int) -> tuple[int, list[TableUpdate]]:
        """For a head, which writes ahead of the step. Returns how many it has, and news for the worker."""
        assert stream.slot is not None
        start = stream.num_scheduled
        end = self._tables.cover(stream, min(start + positions, self._info.max_model_len))
        return end - start, self._tables.updates(stream, stream.slot)

    def submit(self, new: Submit, grammar: int | None = None, is_loan: bool = False) -> None:
        """A replay is no special case: it has more tokens known, as one that was preempted does."""
        length, source = len(new.token_ids) - new.num_generated, new.source
        if source and self._info.has_sparse_answers:  # a lender takes every token for a prompt's
            source = replace(source, num_blocks=min(source.num_blocks, length // self._block_size))
        sequence = self._sequences[new.sequence_id] = Sequence(
            id=new.sequence_id,
            tokens=list(new.token_ids),
            prompt_length=length,
            sampling=new.sampling,
            max_tokens=new.max_tokens,
            order=(new.priority, next(self._arrivals)),
            scope=new.scope,
            scope_key=scope_key(self._info.model_key, *astuple(new.scope)),
            arrived_at=clock.now(),
            grammar=grammar,
            trace=new.trace,
            session=new.session,
            source=source,
            is_loan=is_loan,
            has_sparse_answer=self._info.has_sparse_answers,
            voters=self._info.voters,
            num_to_score=0 if new.sampling.prompt_logprobs is None else length - 1 - new.num_scored,
        )
        sequence.marks.add(self.cache.prompt_mark(sequence))
        if self._on_trial in (None, sequence.id):
            insort(self._waiting, sequence, key=_by_order)
        else:
            sequence.holds.add("trial")

    def control(self, sequence_id: int, action: Action) -> None:
        if action != "abort":
            (self.hold if action == "hold" else self.release)(sequence_id, "client")
        elif sequence := self._sequences.get(sequence_id):
            self._end(sequence)

    def hold(self, sequence_id: int, reason: Hold) -> None:
        if sequence := self._sequences.get(sequence_id):
            sequence.holds.add(reason)
            self._withdraw(sequence)

    def release(self, sequence_id: int, reason: Hold) -> None:
        if (sequence := self._sequences.get(sequence_id)) and reason in sequence.holds:
            sequence.holds.remove(reason)
            if not sequence.holds:
                insort(self._waiting, sequence, key=_by_order)

    def isolate(self, sequence_id: int | None) -> None:
        self._on_trial = sequence_id
        for other in self._sequences:
            (self.release if sequence_id in (None, other) else self.hold)(other, "trial")

    def abort_all(self, but_with_adapters: Container[str] = ()) -> None:
        for sequence in list(self._sequences.values()):
            if sequence.scope.adapter not in but_with_adapters:
                self.control(sequence.id, "abort")

    def schedule(self, drafts: Mapping[int, list[int]] | None = None) -> Step | None:
        """Goes through running and waiting sequences in one order, giving each what it can.

        Only later sequences are preempted, so whatever enters the step stays in it. That is why
        blocks can be published as they are scheduled, and why sequences that arrive together
        compute their common prefix once: the first has all of it scheduled before the next gets any.
        """
        assert not self.busy
        step = Step(self._step_number + 1, [], [], [], {})
        shares: list[Share] = []
        self.cache.expire_sessions()
        self._filling.clear()
        running, waiting = self._running, self._waiting
        # Streams may hold every slot and every token, and must not thereby keep a higher priority out.
        if waiting and not self._free_slots and waiting[0].order[0] < running[-1].order[0]:
            self._preempt(running[-1])
        # A token is set aside for each stream, so that no long prompt can stall it.
        decoding = [s for s in running if s.gap <= 1]
        streams = set(self._micro_batch(decoding))
        resting = set(decoding) - streams if len(streams) < len(decoding) else set()
        drafts = self._guesses(streams, drafts or {})
        spare_tokens = self._options.max_num_batched_tokens - len(streams)
        spare_rows = self._options.extra_output_rows
        admitting = True
        index = 0
        while True:
            if admitting and spare_tokens and waiting and self._comes_next(waiting[0], index):
                # Nothing overtakes a sequence that does not fit, or it might never run.
                admitting = self._admit(waiting[0], index)
                if admitting:
                    streams.discard(running[index])  # it may have been preempted a moment ago
                    resting.discard(running[index])
            if index >= len(running):
                break
            sequence = running[index]
            index += 1
            if sequence in resting:
                continue
            if sequence in streams:
                if not sequence.gap and sequence.tokens_left <= 0:
                    continue  # its last token is on the way
                if not self._grow(sequence):
                    break
                if draft := drafts.get(sequence.id, []):
                    draft = self._fit_draft(sequence, draft[: min(spare_tokens, spare_rows)])
                    spare_tokens -= len(draft)
                    spare_rows -= len(draft)
                shares.append(self._add_span(sequence, 1, 1, draft, step))
                continue
            self._adopt_cached_blocks(sequence)
            if self._awaits_state(sequence) or (self.borrower and self.borrower.stalls(sequence)):
                continue
            start = sequence.num_scheduled
            first_output = max(start, sequence.first_output_position)
            end = min(len(sequence.tokens), start + spare_tokens, first_output + 1 + spare_rows)
            if end > start:
                if not self._grow(sequence):
                    break
                end = self._tables.cover(sequence, end)
                outputs = max(0, end - first_output)
                spare_tokens -= end - start
                spare_rows -= max(0, outputs - 1)
                shares.append(self._add_span(sequence, end - start, outputs, [], step))
            if end < len(sequence.tokens):
                spare_tokens = 0  # later prompts may share what is left of this one
        if self.tiers:
            self.tiers.fetcher.look_ahead(waiting)
        if not step.spans:
            if not self._in_flight:
                self._first_after_idle = step.number
            return None
        self._step_number = step.number
        self._in_flight.append(shares)
        self._has_drafts_in_flight = self.overlaps and bool(step.drafts)
        return step

    def confirm(self, result: StepResult) -> list[Output]:
        shares = self._in_flight.popleft()
        assert result.number == self._step_number - len(self._in_flight)
        self._has_drafts_in_flight &= bool(self._in_flight)
        outputs = []
        row = 0
        for sequence, slot, rows, draft in shares:
            row += rows
            sequence.num_steps -= 1
            if self._sequences.get(sequence.id) is not sequence:
                continue  # it was aborted, or the step before gave its last token
            if sequence.is_loan:
                if rows:
                    self._end(sequence)
            elif slot in result.errors:
                index = len(sequence.tokens) - sequence.prompt_length
                outputs.append(Output(sequence.id, index, [], error=result.errors[slot]))
                self._end(sequence)
            elif rows:
                sequence.forced = result.forced.get(slot)
                outputs.append(take_rows(sequence, result, row - rows, rows, draft, self.tally))
                self._follow(sequence, outputs[-1], bool(draft))
        if result.hisparse:
            self.tally["hisparse_lookups"] += result.hisparse[0]
            self.tally["hisparse_misses"] += result.hisparse[1]
        self.tally["steps"] += 1
        self.tally["model_s"] += result.model_s
        if result.number != self._first_after_idle:
            self.tally["between_steps_s"] += result.since_last_s
        return outputs

    def take_stats(self) -> EngineStats:
        running, usage = len(self._running), self.pool.num_used / self.pool.num_blocks
        stats = EngineStats(running, len(self._sequences) - running, usage, **self.tally)
        self.tally.clear()
        return stats

    def _comes_next(self, sequence: Sequence, index: int) -> bool:
        return index >= len(self._running) or sequence.order < self._running[index].order

    def _admit(self, sequence: Sequence, index: int) -> bool:
        """Gives it a slot, once there are blocks for all its tokens, so that a prompt seldom stalls."""
        if sequence.num_steps:
            return False  # it left while in flight, and has yet to hear what that step gave
        hits = self.cache.find(sequence)
        while not (self._free_slots and self._tables.fits(sequence, hits)):
            if not self._running or self._running[-1].order[0] <= sequence.order[0]:
                return False
            self._preempt(self._running[-1])
        if self.tiers and not self.tiers.fetcher.is_ready(sequence):
            return False
        self._waiting.remove(sequence)
        self._running.insert(index, sequence)
        self._tables.seat(sequence, hits)
        sequence.slot = self._free_slots.pop()
        self._skip_to(sequence, len(hits) * self._block_size)
        if sequence.queued_s is None:
            sequence.queued_s = clock.now() - sequence.arrived_at
        return True

    def _adopt_cached_blocks(self, sequence: Sequence) -> None:
        """Another sequence may have computed more of the prompt since this one was admitted."""
        first = sequence.num_scheduled // self._block_size
        if hits := self.cache.find(sequence, first):
            self._tables.adopt(sequence, first, hits)
            self._skip_to(sequence, (first + len(hits)) * self._block_size)

    def _awaits_state(self, sequence: Sequence) -> bool:
        """Keys are all written before any is read, but a step's sequences advance their states at once."""
        end = sequence.num_published
        return (
            bool(self._filling and end) and sequence.keys(end - 1, end, self._block_size)[0] in self._filling
        )

    def _skip_to(self, sequence: Sequence, position: int) -> None:
        sequence.num_cached += max(0, position - sequence.furthest)
        sequence.furthest = max(sequence.furthest, position)
        sequence.num_scheduled = position
        sequence.num_published = position // self._block_size

    def _grow(self, sequence: Sequence) -> bool:
        """Makes room for its newest token. False if that took preempting the sequence itself."""
        end = sequence.num_scheduled + 1
        while end > sequence.room and end > self._tables.cover(sequence, end):
            self._preempt(victim := self._running[-1])
            if victim is sequence:
                return False
        return True

    def _guesses(self, streams: set[Sequence], drafts: Mapping[int, list[int]]) -> dict[int, list[int]]:
        """Drafts and forced tokens follow a sequence's known tokens, so the first may be under way."""
        guesses = {}
        for sequence in streams:
            draft, forced = drafts.get(sequence.id), sequence.forced
            if forced and (draft or [])[: len(forced)] != forced:
                draft, sequence.guessed_by = forced, "grammar"
            if draft:
                guesses[sequence.id] = draft[1 - sequence.gap :]
        too_few = self.overlaps and sum(map(len, guesses.values())) < WORTH_A_GAP * len(streams)
        has_waited = drafts and not self._in_flight  # for them, so the gap is there already
        return {} if too_few and not has_waited else guesses

    def _fit_draft(self, sequence: Sequence, draft: list[int]) -> list[int]:
        """Returns as much of it as fits. A guess is never worth preempting for."""
        known, count = sequence.num_scheduled + 1, self.most_guesses(sequence, len(draft))
        return draft[: self._tables.cover(sequence, known + count) - known]

    def _add_span(self, sequence: Sequence, count: int, outputs: int, draft: list[int], step: Step) -> Share:
        slot, start = sequence.slot, sequence.num_scheduled
        assert slot is not None
        if not sequence.is_seated:
            sequence.is_seated, tokens = True, list(sequence.tokens)
            asked = sequence.sampling, sequence.grammar, sequence.scope.adapter
            step.admissions.append(Admission(slot, tokens, sequence.prompt_length, *asked))
        if count > 1 or start < sequence.prompt_length:
            self.tally["computed_tokens"] += count
        self._advance_to(sequence, start + count)
        if sequence.unsent_tail or sequence.num_blocks_sent < len(sequence.blocks):
            step.table_updates.extend(self._tables.updates(sequence, slot))
        if draft:
            step.drafts[slot] = draft
        step.spans.append((slot, start, count + len(draft), outputs + len(draft)))
        sequence.num_steps += 1
        return Share(sequence, slot, outputs + len(draft), draft)

    def _advance_to(self, sequence: Sequence, position: int) -> None:
        """Publishes the blocks that this fills, as far as their tokens are known. A guess is not."""
        sequence.num_scheduled = position
        if position > sequence.furthest:
            sequence.furthest = position
        first, end = sequence.num_published, min(position, len(sequence.tokens)) // self._block_size
        if end > first:
            self.cache.publish(sequence, first, sequence.blocks[first:end])
            sequence.num_published = end
            if sequence.tail:
                self.cache.publish_tail(sequence, first, end)
            if self._has_state:
                self._filling.update(sequence.keys(first, end, self._block_size))
            if self.tiers:
                self.tiers.saver.offer(sequence, is_leaving=False)

    def _follow(self, sequence: Sequence, output: Output, had_draft: bool) -> None:
        """Right guesses have left right KV. What wrong ones left is overwritten before it is read."""
        if output.admitted:
            self._tables.trim(sequence)  # of what only its prompt's last chunk needed
        if sequence.slot is not None and output.token_ids:
            if had_draft:
                self._advance_to(sequence, len(sequence.tokens) - 1)
            elif sequence.num_steps:  # the next step computes this token
                self._advance_to(sequence, sequence.num_scheduled)
        if output.finish_reason:
            self._end(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        """Its full blocks stay in the cache, so it often has little to compute again."""
        self._withdraw(sequence)
        insort(self._waiting, sequence, key=_by_order)
        self.tally["preemptions"] += 1

    def _end(self, sequence: Sequence) -> None:
        self._withdraw(sequence)
        del self._sequences[sequence.id]
        if sequence.trace:
            sequence.record_spans()

    def _withdraw(self, sequence: Sequence) -> None:
        if self.tiers:
            self.tiers.fetcher.cancel(sequence)
        if sequence.slot is not None:
            if self.tiers:
                self.tiers.saver.offer(sequence, is_leaving=True)
            if self.borrower:
                self.borrower.cancel(sequence)
            self._running.remove(sequence)
            self._free_slots.append(sequence.slot)
            self._tables.release(sequence)
            sequence.slot, sequence.is_seated, sequence.num_scheduled = None, False, 0
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
