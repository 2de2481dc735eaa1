"""Runs the scheduler's steps on a model, and keeps each slot's tokens and block tables."""

import queue
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from greenroom.kernels.backend import (
    Backend,
    DeviceExecutor,
    Executor,
    QueuedStep,
    Sampled,
    SequenceState,
    Span,
)
from greenroom.spec.sampling import TokenScores
from greenroom.transport.messages import Admission, Step, StepResult, TableUpdate, verified
from greenroom.workers.adapters.bank import Adapters
from greenroom.workers.drafting.chain import Guesser
from greenroom.workers.grammar import Grammar, GrammarError, GrammarState


class Growth(msgspec.Struct, gc=False):  # which is quicker to make than a tuple with names
    """A sequence to which a step adds tokens. By the step's end, another may have its slot."""

    state: SequenceState
    grammar: GrammarState | None
    draft: list[int]
    position: int  # of the first new token
    row: int  # that gives it


@dataclass(slots=True)
class Batch:
    number: int
    spans: list[Span]
    growths: dict[int, Growth]  # by slot
    queued: QueuedStep | None = None


class Runner:
    def __init__(self, backend: Backend, executor: Executor, num_cache_groups: int = 1) -> None:
        self.backend = backend
        self.executor = executor
        self.run_spans: Callable[[list[Span]], tuple[list[int], dict[int, TokenScores]]] = executor.run
        self.grammars: dict[int, Grammar] = {}  # by number
        self.reports_forced_tokens = True
        self.head: Guesser | None = None
        self.adapters: Adapters | None = None
        self._num_cache_groups = num_cache_groups
        self._slots: dict[int, SequenceState] = {}
        self._admissions: dict[int, Admission] = {}  # by slot
        self._ends: dict[int, int] = {}  # by slot: of its latest span
        self._constrained: dict[int, GrammarState] = {}  # by slot
        self._ended = time.perf_counter()

    def run(self, step: Step) -> StepResult:
        batch = self._prepare(step, None)
        began = time.perf_counter()
        self._mask(batch)
        token_ids, scores = self.run_spans(batch.spans)
        idle_s, self._ended = began - self._ended, time.perf_counter()
        return self._settle(batch, Sampled(token_ids, scores, self._ended - began, idle_s))

    def follow(self, step: Step) -> Batch:
        """For a rank that does not sample. It must `adopt` the result before a step that needs its tokens."""
        self.run_spans((batch := self._prepare(step, None)).spans)
        return batch

    def adopt(self, batch: Batch, result: StepResult) -> None:
        self._settle(batch, Sampled(result.token_ids, {}, 0.0, 0.0))

    def forget_grammar(self, number: int) -> None:
        del self.grammars[number]

    def update_tables(self, updates: list[TableUpdate]) -> None:
        for update in updates:
            table = self._slots[update.slot].block_tables[update.group]
            table[update.first :] = array("i", [0] * (update.first - len(table)) + update.block_ids)

    def seated(self, slot: int) -> tuple[SequenceState, Admission]:
        return self._slots[slot], self._admissions[slot]

    def _prepare(self, step: Step, unsettled: Batch | None) -> Batch:
        slots = self._slots
        for new in step.admissions:
            self._admit(new)
        self.update_tables(step.table_updates)
        batch, end_row = Batch(step.number, [], {}), 0
        for slot, start, count, outputs in step.spans:
            state, draft = slots[slot], step.drafts.get(slot, [])
            if start == len(state.tokens):
                assert unsettled is not None
                state.tokens.append(~unsettled.growths[slot].row)
            state.tokens.extend(draft)
            state.num_guesses = len(draft)
            if adapter := self._admissions[slot].adapter:  # at each step, since its slot may change hands
                assert self.adapters is not None
                state.adapter = self.adapters.slot(adapter)
            if start > self._ends[slot]:  # cached blocks stand for those between
                state.first_remembered = start
            self._ends[slot] = start + count
            batch.spans.append((state, start, count, outputs))
            end_row += outputs
            if start + count == len(state.tokens):
                position, row = start + count - len(draft), end_row - 1 - len(draft)
                batch.growths[slot] = Growth(state, self._constrained.get(slot), draft, position, row)
        return batch

    def _admit(self, new: Admission) -> None:
        tables = [array("i") for _ in range(self._num_cache_groups)]
        sampler = self.backend.sampler(new.sampling, new.prompt_length)
        self._slots[new.slot] = SequenceState(array("i", new.token_ids), tables, sampler, slot=new.slot)
        self._admissions[new.slot], self._ends[new.slot] = new, 0
        if new.grammar is None:
            self._constrained.pop(new.slot, None)
        else:
            generated = new.token_ids[new.prompt_length :]
            self._constrained[new.slot] = GrammarState(self.grammars[new.grammar], generated)

    def _mask(self, batch: Batch) -> None:
        for growth in batch.growths.values():
            if growth.grammar:
                growth.state.masks = growth.grammar.masks(growth.draft)

    def _settle(self, batch: Batch, sampled: Sampled) -> StepResult:
        """New tokens are kept here, so that a decode step need not carry them back."""
        result = StepResult(batch.number, *sampled, {}, {})
        for slot, growth in batch.growths.items():
            count = 1 + len(growth.draft)
            new_tokens = sampled.token_ids[growth.row : growth.row + count]
            if growth.draft:
                new_tokens = verified(growth.draft, new_tokens)
            # They replace the draft, or the stand-in that the next step has put there, or nothing.
            growth.state.tokens[growth.position : growth.position + count] = array("i", new_tokens)
            if (grammar := growth.grammar) is None:
                continue
            try:
                grammar.accept(new_tokens)
            except GrammarError as error:
                result.errors[slot] = str(error)
            else:
                if self.reports_forced_tokens and (forced := grammar.forced()):
                    result.forced[slot] = forced
        return result


class OverlappingRunner(Runner):
    """Keeps a device busy with two steps in flight. For each step, call `launch`, `wait` and `finish`.

        device:  ... forward 1 | sample 1 | forward 2              | sample 2 | forward 3 ...
        host:      launch 2               | finish 1, launch 3                | finish 2, launch 4

    A forward pass takes the newest tokens from the device. Sampling is queued only when the step
    before has finished, since penalties and grammars need its tokens on the host.
    """

    def __init__(self, backend: Backend, executor: DeviceExecutor, num_cache_groups: int = 1) -> None:
        super().__init__(backend, executor, num_cache_groups)
        self._device_executor = executor
        self._buffer_counts = (0, 0)
        self._in_flight: deque[Batch] = deque()
        self._to_wait_for: queue.SimpleQueue[QueuedStep] = queue.SimpleQueue()

    def run(self, step: Step) -> StepResult:
        self.launch(step)
        self.wait()
        return self.finish()

    def launch(self, step: Step) -> None:
        batch = self._prepare(step, self._in_flight[0] if self._in_flight else None)
        self._device_executor.forward(batch.spans)
        self._in_flight.append(batch)
        if len(self._in_flight) == 1:
            self._sample(batch)

    def wait(self) -> None:
        """For the oldest step not yet waited for. This alone may be called from another thread."""
        self._to_wait_for.get().wait()

    def finish(self) -> StepResult:
        batch = self._in_flight.popleft()
        assert batch.queued is not None
        result = self._settle(batch, batch.queued.result())
        if self._in_flight:
            self._sample(self._in_flight[0])
        before, now = self._buffer_counts, self._device_executor.buffer_counts()
        if now != before:
            self._buffer_counts = now
            result = msgspec.structs.replace(result, hisparse=(now[0] - before[0], now[1] - before[1]))
        return result

    def _sample(self, batch: Batch) -> None:
        self._mask(batch)
        batch.queued = self._device_executor.sample(batch.spans)
        self._to_wait_for.put(batch.queued)
