"""Runs the scheduler's steps on a model, and keeps each slot's tokens and block tables."""

from array import array

from greenroom.kernels.backend import Backend, Executor, SequenceState
from greenroom.transport.messages import Step, StepResult


class Runner:
    def __init__(self, backend: Backend, executor: Executor, num_cache_groups: int = 1) -> None:
        self.backend = backend
        self.executor = executor
        self._num_cache_groups = num_cache_groups
        self._slots: dict[int, SequenceState] = {}

    def run(self, step: Step) -> StepResult:
        slots = self._slots
        for new in step.admissions:
            tables = [array("i") for _ in range(self._num_cache_groups)]
            sampler = self.backend.sampler(new.sampling, new.prompt_length)
            slots[new.slot] = SequenceState(array("i", new.token_ids), tables, sampler)
        for update in step.table_updates:
            slots[update.slot].block_tables[update.group][update.first :] = array("i", update.block_ids)

        spans = [(slots[slot], start, count, outputs) for slot, start, count, outputs in step.spans]
        token_ids, scores = self.executor.run(spans)

        # New tokens are kept here, so that a decode step need not carry them back.
        row = 0
        for state, start, count, outputs in spans:
            row += outputs
            if start + count == len(state.tokens):
                state.tokens.append(token_ids[row - 1])
        return StepResult(step.number, token_ids, scores)
