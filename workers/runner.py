"""Runs the scheduler's steps on a model, and keeps each slot's tokens and block tables."""

import time
from array import array

from greenroom.kernels.backend import Backend, Executor, SequenceState
from greenroom.transport.messages import Step, StepResult, verified


class Runner:
    def __init__(self, backend: Backend, executor: Executor, num_cache_groups: int = 1) -> None:
        self.backend = backend
        self.executor = executor
        self._num_cache_groups = num_cache_groups
        self._slots: dict[int, SequenceState] = {}
        self._ended = time.perf_counter()

    def run(self, step: Step) -> StepResult:
        slots = self._slots
        for new in step.admissions:
            tables = [array("i") for _ in range(self._num_cache_groups)]
            sampler = self.backend.sampler(new.sampling, new.prompt_length)
            slots[new.slot] = SequenceState(array("i", new.token_ids), tables, sampler)
        for update in step.table_updates:
            slots[update.slot].block_tables[update.group][update.first :] = array("i", update.block_ids)
        for slot, draft in step.drafts.items():
            slots[slot].tokens.extend(draft)

        spans = [(slots[slot], start, count, outputs) for slot, start, count, outputs in step.spans]
        began = time.perf_counter()
        token_ids, scores = self.executor.run(spans)
        since_last_s, self._ended = began - self._ended, time.perf_counter()

        # New tokens are kept here, so that a decode step need not carry them back.
        row = 0
        for slot, start, count, outputs in step.spans:
            tokens = slots[slot].tokens
            row += outputs
            if slot in step.drafts:
                tokens[start + 1 :] = array("i", verified(step.drafts[slot], token_ids[row - outputs : row]))
            elif start + count == len(tokens):
                tokens.append(token_ids[row - 1])
        return StepResult(step.number, token_ids, scores, self._ended - began, since_last_s)
