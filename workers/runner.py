"""Runs the scheduler's steps on a model, and keeps each slot's tokens and block tables."""

import time
from array import array

from greenroom.kernels.backend import Backend, Executor, SequenceState
from greenroom.transport.messages import Admission, Step, StepResult, verified
from greenroom.workers.grammar import Grammar, GrammarError, GrammarState


class Runner:
    def __init__(self, backend: Backend, executor: Executor, num_cache_groups: int = 1) -> None:
        self.backend = backend
        self.executor = executor
        self.grammars: dict[int, Grammar] = {}  # by number
        self.reports_forced_tokens = True
        self._num_cache_groups = num_cache_groups
        self._slots: dict[int, SequenceState] = {}
        self._constrained: dict[int, GrammarState] = {}  # by slot
        self._ended = time.perf_counter()

    def run(self, step: Step) -> StepResult:
        slots, constrained = self._slots, self._constrained
        for new in step.admissions:
            self._admit(new)
        for update in step.table_updates:
            slots[update.slot].block_tables[update.group][update.first :] = array("i", update.block_ids)
        for slot, draft in step.drafts.items():
            slots[slot].tokens.extend(draft)

        began = time.perf_counter()
        spans = []
        for slot, start, count, outputs in step.spans:
            state = slots[slot]
            if slot in constrained and start + count == len(state.tokens):
                state.masks = constrained[slot].masks(step.drafts.get(slot, ()))
            spans.append((state, start, count, outputs))
        token_ids, scores = self.executor.run(spans)
        since_last_s, self._ended = began - self._ended, time.perf_counter()
        result = StepResult(step.number, token_ids, scores, self._ended - began, since_last_s, {}, {})

        # New tokens are kept here, so that a decode step need not carry them back.
        row = 0
        for slot, start, count, outputs in step.spans:
            tokens = slots[slot].tokens
            row += outputs
            if slot in step.drafts:
                new_tokens = verified(step.drafts[slot], token_ids[row - outputs : row])
                tokens[start + 1 :] = array("i", new_tokens)
            elif start + count == len(tokens):
                tokens.extend(new_tokens := token_ids[row - 1 : row])
            else:
                continue
            if slot in constrained:
                self._follow_grammar(slot, new_tokens, result)
        return result

    def _admit(self, new: Admission) -> None:
        tables = [array("i") for _ in range(self._num_cache_groups)]
        sampler = self.backend.sampler(new.sampling, new.prompt_length)
        self._slots[new.slot] = SequenceState(array("i", new.token_ids), tables, sampler)
        if new.grammar is None:
            self._constrained.pop(new.slot, None)
        else:
            generated = new.token_ids[new.prompt_length :]
            self._constrained[new.slot] = GrammarState(self.grammars[new.grammar], generated)

    def _follow_grammar(self, slot: int, new_tokens: list[int], result: StepResult) -> None:
        state = self._constrained[slot]
        try:
            state.accept(new_tokens)
        except GrammarError as error:
            result.errors[slot] = str(error)
        else:
            if self.reports_forced_tokens and (forced := state.forced()):
                result.forced[slot] = forced
