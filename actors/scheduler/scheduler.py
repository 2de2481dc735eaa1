"""Continuous batching under one token budget, with prefix caching, priorities and preemption."""

import itertools
import time
from bisect import insort
from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from greenroom.actors.scheduler.sequence import Sequence
from greenroom.kv.keys import scope_key
from greenroom.kv.pool import BlockPool
from greenroom.spec.options import BatchOptions
from greenroom.spec.sizes import ceil_div
from greenroom.transport.messages import (
    Action,
    Admission,
    Admitted,
    CacheInfo,
    EngineStats,
    FinishReason,
    Output,
    Step,
    StepResult,
    Submit,
    TableUpdate,
    verified,
)

FULL_ATTENTION = 0  # the cache group in which every layer keeps every token
_by_order = attrgetter("order")


class Scheduler:
    """Call `schedule` for a step, then `confirm` with its result, in turn."""

    def __init__(self, options: BatchOptions, cache: CacheInfo) -> None:
        self.pool = BlockPool(cache.num_blocks)
        self._options = options
        self._block_size = cache.block_size
        self._model_key = cache.model_key
        self._sequences: dict[int, Sequence] = {}
        # Both in order. A sequence that is in neither is held back, for a slow client or for its grammar.
        self._running: list[Sequence] = []
        self._waiting: list[Sequence] = []
        self._free_slots = list(range(min(options.max_num_seqs, options.max_num_batched_tokens)))
        self._arrivals = itertools.count()
        self._step_number = 0
        self._was_idle = True
        self._in_flight: list[tuple[Sequence, int]] = []  # each with its count of output rows
        self._deferred: list[tuple[int, Action]] = []
        self._tally: dict[str, Any] = defaultdict(int)  # the counts of the next EngineStats

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def __contains__(self, sequence_id: object) -> bool:
        return sequence_id in self._sequences

    def streams(self) -> list[Sequence]:
        """The running sequences, if the next step will only decode. Otherwise nothing."""
        prompts = any(
            len(s.tokens) - s.num_scheduled > 1 or len(s.tokens) == s.prompt_length for s in self._running
        )
        return [] if prompts or (self._waiting and self._free_slots) else self._running

    def submit(self, new: Submit, grammar: int | None = None, held: bool = False) -> None:
        length = len(new.token_ids)
        sequence = self._sequences[new.sequence_id] = Sequence(
            id=new.sequence_id,
            tokens=list(new.token_ids),
            prompt_length=length,
            sampling=new.sampling,
            max_tokens=new.max_tokens,
            order=(new.priority, next(self._arrivals)),
            scope=new.scope,
            scope_key=scope_key(self._model_key, new.scope.tenant, new.scope.salt),
            arrived_at=time.monotonic(),
            grammar=grammar,
            trace=new.trace,
            num_to_score=0 if new.sampling.prompt_logprobs is None else length - 1,
        )
        if not held:
            insort(self._waiting, sequence, key=_by_order)

    def control(self, sequence_id: int, action: Action) -> None:
        if self.busy:  # a step pins its blocks until it is acknowledged
            self._deferred.append((sequence_id, action))
        elif sequence := self._sequences.get(sequence_id):
            if action == "abort":
                self._end(sequence)
            elif action == "hold":
                self._withdraw(sequence)
            elif sequence.slot is None and sequence not in self._waiting:
                insort(self._waiting, sequence, key=_by_order)

    def abort_all(self) -> None:
        for sequence_id in list(self._sequences):
            self.control(sequence_id, "abort")

    def schedule(self, drafts: Mapping[int, list[int]] | None = None) -> Step | None:
        """Goes through running and waiting sequences in one order, giving each what it can.

        Only later sequences are preempted, so whatever enters the step stays in it. That is why
        blocks can be published as they are scheduled, and why sequences that arrive together
        compute their common prefix once: the first has all of it scheduled before the next gets any.
        """
        assert not self.busy
        step = Step(self._step_number + 1, [], [], [], {})
        running, waiting = self._running, self._waiting
        # Streams may hold every slot and every token, and must not thereby keep a higher priority out.
        if waiting and not self._free_slots and waiting[0].order[0] < running[-1].order[0]:
            self._preempt(running[-1])
        # A token is set aside for each stream, so that no long prompt can stall it.
        streams = {s for s in running if len(s.tokens) - s.num_scheduled == 1}
        spare_tokens = self._options.max_num_batched_tokens - len(streams)
        spare_rows = self._options.extra_output_rows
        admitting = True
        index = 0
        while True:
            if admitting and spare_tokens and waiting and self._comes_next(waiting[0], index):
                # Nothing overtakes a sequence that does not fit, or it might never run.
                admitting = self._admit(waiting[0], index, step)
                if admitting:
                    streams.discard(running[index])  # it may have been preempted a moment ago
            if index >= len(running):
                break
            sequence = running[index]
            index += 1
            if sequence in streams:
                if not self._grow(sequence):
                    break
                draft = drafts.get(sequence.id) if drafts else None
                if sequence.forced and (draft or [])[: len(sequence.forced)] != sequence.forced:
                    draft = sequence.forced
                if draft:
                    guesses = self._attach_draft(sequence, draft[: min(spare_tokens, spare_rows)], step)
                    spare_tokens -= guesses
                    spare_rows -= guesses
                self._add_span(sequence, 1, 1, step)
                continue
            self._adopt_cached_blocks(sequence)
            start, first_output = sequence.num_scheduled, sequence.first_output_position
            end = min(len(sequence.tokens), start + spare_tokens, first_output + 1 + spare_rows)
            if end > start:
                outputs = max(0, end - first_output)
                spare_tokens -= end - start
                spare_rows -= max(0, outputs - 1)
                self._add_span(sequence, end - start, outputs, step)
            if end < len(sequence.tokens):
                spare_tokens = 0  # later prompts may share what is left of this one
        if not step.spans:
            self._was_idle = True
            return None
        self._step_number = step.number
        return step

    def confirm(self, result: StepResult) -> list[Output]:
        assert self.busy and result.number == self._step_number
        outputs = []
        row = 0
        for sequence, rows in self._in_flight:
            sequence.num_computed = sequence.num_scheduled
            assert sequence.slot is not None
            if sequence.slot in result.errors:
                index = len(sequence.tokens) - sequence.prompt_length
                outputs.append(Output(sequence.id, index, [], error=result.errors[sequence.slot]))
                self._end(sequence)
            elif rows:
                sequence.forced = result.forced.get(sequence.slot)
                outputs.append(self._take_rows(sequence, result, row, rows))
            row += rows
        self._in_flight = []
        self._tally["steps"] += 1
        self._tally["model_s"] += result.model_s
        if not self._was_idle:
            self._tally["between_steps_s"] += result.since_last_s
        self._was_idle = False
        deferred, self._deferred = self._deferred, []
        for sequence_id, action in deferred:
            self.control(sequence_id, action)
        return outputs

    def take_stats(self) -> EngineStats:
        running, usage = len(self._running), self.pool.num_used / self.pool.num_blocks
        tally, self._tally = self._tally, defaultdict(int)
        return EngineStats(running, len(self._sequences) - running, usage, **tally)

    def _comes_next(self, sequence: Sequence, index: int) -> bool:
        return index >= len(self._running) or sequence.order < self._running[index].order

    def _admit(self, sequence: Sequence, index: int, step: Step) -> bool:
        """Gives it a slot, and blocks for all its tokens, so that a prompt never stalls half-way."""
        hits = self._find_cached_blocks(sequence, 0)
        fresh = ceil_div(len(sequence.tokens), self._block_size) - len(hits)
        while not self._free_slots or fresh + self.pool.count_free(hits) > self.pool.num_free:
            if not self._running or self._running[-1].order[0] <= sequence.order[0]:
                return False
            self._preempt(self._running[-1])
        self._waiting.remove(sequence)
        self._running.insert(index, sequence)
        self.pool.share(hits)
        sequence.blocks = hits + [self.pool.allocate() for _ in range(fresh)]
        sequence.slot = self._free_slots.pop()
        self._skip_to(sequence, len(hits) * self._block_size)
        if sequence.queued_s is None:
            sequence.queued_s = time.monotonic() - sequence.arrived_at
        tokens = list(sequence.tokens)
        step.admissions.append(
            Admission(sequence.slot, tokens, sequence.prompt_length, sequence.sampling, sequence.grammar)
        )
        return True

    def _find_cached_blocks(self, sequence: Sequence, first: int) -> list[int]:
        if not self._options.enable_prefix_caching:
            return []
        end = sequence.first_output_position // self._block_size
        return self.pool.find(sequence.keys(first, end, self._block_size))

    def _adopt_cached_blocks(self, sequence: Sequence) -> None:
        """Another sequence may have computed more of the prompt since this one was admitted."""
        first = sequence.num_scheduled // self._block_size
        if hits := self._find_cached_blocks(sequence, first):
            end = first + len(hits)
            self.pool.share(hits)
            self.pool.release(sequence.blocks[first:end])
            sequence.blocks[first:end] = hits
            sequence.num_blocks_sent = min(sequence.num_blocks_sent, first)
            self._skip_to(sequence, end * self._block_size)

    def _skip_to(self, sequence: Sequence, position: int) -> None:
        sequence.num_cached += max(0, position - sequence.furthest)
        sequence.furthest = max(sequence.furthest, position)
        sequence.num_scheduled = sequence.num_computed = position
        sequence.num_published = position // self._block_size

    def _grow(self, sequence: Sequence) -> bool:
        """Makes room for its newest token. False if that took preempting the sequence itself."""
        if len(sequence.tokens) > len(sequence.blocks) * self._block_size:
            while not self.pool.num_free:
                self._preempt(victim := self._running[-1])
                if victim is sequence:
                    return False
            sequence.blocks.append(self.pool.allocate())
        return True

    def _attach_draft(self, sequence: Sequence, draft: list[int], step: Step) -> int:
        """Returns how much of it fits. A guess is never worth preempting for."""
        room = (len(sequence.blocks) + self.pool.num_free) * self._block_size - len(sequence.tokens)
        if draft := draft[: max(0, min(room, sequence.tokens_left - 1))]:
            while len(sequence.blocks) * self._block_size < len(sequence.tokens) + len(draft):
                sequence.blocks.append(self.pool.allocate())
            assert sequence.slot is not None
            sequence.draft = step.drafts[sequence.slot] = draft
        return len(draft)

    def _add_span(self, sequence: Sequence, count: int, outputs: int, step: Step) -> None:
        slot, start = sequence.slot, sequence.num_scheduled
        assert slot is not None
        self._advance_to(sequence, start + count)
        if (sent := sequence.num_blocks_sent) < len(sequence.blocks):
            step.table_updates.append(TableUpdate(slot, FULL_ATTENTION, sent, sequence.blocks[sent:]))
            sequence.num_blocks_sent = len(sequence.blocks)
        if sequence.draft:
            count = outputs = 1 + len(sequence.draft)
        step.spans.append((slot, start, count, outputs))
        self._in_flight.append((sequence, outputs))

    def _advance_to(self, sequence: Sequence, position: int) -> None:
        """Publishes the blocks that this fills. A guess counts only once it has been verified."""
        sequence.num_scheduled = position
        if position > sequence.furthest:
            sequence.furthest = position
        first, end = sequence.num_published, position // self._block_size
        if end > first and self._options.enable_prefix_caching:
            for index, key in enumerate(sequence.keys(first, end, self._block_size), first):
                self.pool.publish(sequence.blocks[index], key)
            sequence.num_published = end

    def _take_rows(self, sequence: Sequence, result: StepResult, row: int, rows: int) -> Output:
        index = len(sequence.tokens) - sequence.prompt_length
        prompt_scores = None
        if sequence.num_to_score:
            scored = min(rows, sequence.num_to_score)
            prompt_scores = [result.scores[row + offset] for offset in range(scored)]
            sequence.num_to_score -= scored
            row += scored
            if scored == rows:
                return Output(sequence.id, index, [], None, None, prompt_scores)

        admitted = None
        if index == 0:
            sequence.first_output_at = time.monotonic()
            admitted = Admitted(sequence.num_cached, sequence.queued_s or 0.0)
            self._tally["prefix_queries"] += sequence.prompt_length
            self._tally["prefix_hits"] += sequence.num_cached
        if sequence.draft:
            new = self._take_verified(sequence, sequence.draft, result.token_ids[row : row + rows])
        else:
            new = [result.token_ids[row]] if sequence.max_tokens else []
            sequence.tokens += new
        scores = None
        if sequence.sampling.logprobs is not None:
            scores = [result.scores[row + offset] for offset in range(len(new))]
        finish: FinishReason | None = None
        if new and new[-1] in sequence.sampling.stop_token_ids:
            finish = "stop"
        elif index + len(new) >= sequence.max_tokens:
            finish = "length"
        if finish:
            self._end(sequence)
        return Output(sequence.id, index, new, finish, scores, prompt_scores, admitted)

    def _take_verified(self, sequence: Sequence, draft: list[int], sampled: list[int]) -> list[int]:
        """Right guesses have left right KV. What wrong ones left is overwritten before it is read."""
        new, stops = verified(draft, sampled), sequence.sampling.stop_token_ids
        new = new[: next((count for count, token in enumerate(new, 1) if token in stops), None)]
        sequence.tokens += new
        sequence.draft = None
        self._advance_to(sequence, len(sequence.tokens) - 1)
        sequence.num_computed = sequence.num_scheduled
        self._tally["draft_tokens"] += len(draft)
        self._tally["accepted_tokens"] += len(new) - 1
        return new

    def _preempt(self, sequence: Sequence) -> None:
        """Its full blocks stay in the cache, so it often has little to compute again."""
        self._withdraw(sequence)
        insort(self._waiting, sequence, key=_by_order)
        self._tally["preemptions"] += 1

    def _end(self, sequence: Sequence) -> None:
        self._withdraw(sequence)
        del self._sequences[sequence.id]
        if sequence.trace:
            sequence.record_spans()

    def _withdraw(self, sequence: Sequence) -> None:
        if sequence.slot is not None:
            self._running.remove(sequence)
            self._free_slots.append(sequence.slot)
            self.pool.release(sequence.blocks)
            sequence.slot, sequence.blocks = None, []
            sequence.num_blocks_sent = sequence.num_scheduled = sequence.num_computed = 0
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
