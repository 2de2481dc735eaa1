"""The real scheduler and runner in one process, without actors."""

from functools import cached_property

import numpy as np

from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.cli.hub import find_checkpoint, find_drafter
from greenroom.spec.options import BatchOptions, DraftOptions, WorkerOptions
from greenroom.workers.grammar_compiler import GrammarCompiler
from greenroom.workers.lone_sequence import LoneSequence
from greenroom.workers.startup import start_runner


class Engine:
    def __init__(self, path, batch=None, backend_object=None, draft=None, **options):
        """`draft` is DraftOptions, or a head's folder, or "mtp"."""
        self.batch = batch or BatchOptions()
        worker = WorkerOptions(**{"kv_cache_bytes": 64 << 20, "threads": 2} | options)
        self.checkpoint = find_checkpoint(str(path))
        if draft is not None and not isinstance(draft, DraftOptions):
            draft = DraftOptions(head=find_drafter(str(draft), self.checkpoint))
        self.runner, self.cache = start_runner(self.checkpoint, worker, self.batch, backend_object, draft)
        self.scheduler = Scheduler(self.batch, self.cache)
        self.steps, self.overlapped_steps, self._in_flight = [], 0, 0

    @cached_property
    def compiler(self):
        return GrammarCompiler(self.checkpoint)

    def logits(self, tokens, chunk=100, reverse=True):
        """The logits at every position, computed `chunk` tokens at a time. It overwrites the cache."""
        sequence, rows = LoneSequence(self.runner, self.cache, tokens), []
        if reverse:
            sequence.state.block_tables[0].reverse()
        for span in sequence.spans(0, len(tokens), chunk, has_outputs=True):
            count = len(self.runner.executor.run([span])[0])
            rows.append(self.runner.executor.logits(count).copy())
        return np.concatenate(rows)

    def submit(self, submit):
        number = None if submit.grammar is None else hash(submit.grammar)
        if number is not None and number not in self.runner.grammars:
            self.runner.grammars[number] = self.compiler.compile(submit.grammar)
        self.scheduler.submit(submit, number)

    def step(self, drafts=None):
        """The outputs of the next step to finish, with as many in flight as the runner takes."""
        if not self.scheduler.overlaps:
            step = self.scheduler.schedule(drafts)
            return step and self.scheduler.confirm(self.runner.run(step))
        while not self.scheduler.busy and (step := self.scheduler.schedule(drafts)):
            self.runner.launch(step)
            self.steps.append(step)
            self.overlapped_steps += self._in_flight
            self._in_flight += 1
        if not self._in_flight:
            return None
        self._in_flight -= 1
        self.runner.wait()
        return self.scheduler.confirm(self.runner.finish())

    def generate(self, submits, guess=lambda id, generated: []):
        """Each sequence's tokens, scores and prompt scores, by id."""
        results = {submit.sequence_id: ([], [], []) for submit in submits}
        for submit in submits:
            self.submit(submit)
        while (outputs := self.step({id: guess(id, len(own[0])) for id, own in results.items()})) is not None:
            for output in outputs:
                new = (output.token_ids, output.scores, output.prompt_scores)
                for so_far, more in zip(results[output.sequence_id], new, strict=True):
                    so_far += more or []
        return results


def oracle_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().numpy()
