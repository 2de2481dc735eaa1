"""Times made-up steps, and moves of blocks, on the real runner."""

import math
import random
import time
from collections.abc import Iterator
from itertools import count, cycle, islice

import msgspec
import numpy as np

from greenroom.cli.simulate.costs import Cache, Shape, Transfer
from greenroom.cli.simulate.regression import Timing
from greenroom.kernels.backend import BlockMover
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import BatchOptions, WorkerOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.sizes import ceil_div
from greenroom.transport.messages import Admission, Step, TableUpdate
from greenroom.workers.startup import start_runner

Spans = list[tuple[int, int, int, int]]  # as in a Step

_CONTEXT_STEPS = 8  # the longest context that is timed by default, in full steps
_LONGEST_HELD = 16  # contexts of that length, which a step's sequences may add up to
_MOVED_BYTES = 32 << 20  # as a worker's staging memory has for each direction
_PROMPT_SHARE = 0.25  # of the steps. They take most of the time


class Subject(msgspec.Struct, frozen=True):
    checkpoint: Checkpoint
    worker: WorkerOptions
    batch: BatchOptions
    context: int | None  # the longest to time


class Probe:
    def __init__(self, subject: Subject, seed: int = 0) -> None:
        self._runner, self.info = start_runner(subject.checkpoint, subject.worker, subject.batch)
        if not isinstance(mover := self._runner.executor, BlockMover):
            raise SetupError("This back end cannot move KV blocks.", "Use the cpu or triton back end.")
        info, self._mover = self.info, mover
        sizes = (info.num_blocks, info.block_size, mover.block_layout.size, info.max_model_len)
        self.cache = Cache(*sizes, info.tails.lengths, info.tails.has_state)
        self.hardware = self._runner.backend.description
        self._batch = subject.batch.or_step_tokens(info.default_step_tokens)
        wanted = subject.context or _CONTEXT_STEPS * info.default_step_tokens
        self.context = min(wanted, info.max_model_len - 1)
        self._random = random.Random(seed)
        self._tokens = self._random.choices(range(subject.checkpoint.config.vocab_size), k=2 * self.context)
        self._numbers = count(1)
        self._num_blocks = min(info.num_blocks, _LONGEST_HELD * self._blocks_for(0, self.context))
        self._blocks = cycle(range(self._num_blocks))
        # Memory that was never written is one page of zeros, and far quicker to read than a real cache.
        zeros = np.zeros(self.cache.block_bytes, np.uint8)
        for block in range(self._num_blocks):
            mover.import_blocks([block], [zeros])

    def shapes(self, prompt_share: float = _PROMPT_SHARE) -> Iterator[Spans]:
        """Steps as a scheduler makes them: streams, and now and then a chunk of a prompt beside them."""
        most_rows, slots = self._batch.max_num_batched_tokens, self._batch.num_slots
        while True:
            spans: Spans = []
            streams = self._spread(slots)
            if self._random.random() < prompt_share:
                streams = self._random.choice((0, min(streams, slots - 1, most_rows // 2)))
                rows = min(self.context, most_rows - streams)
                rows = self._random.choice((rows, self._spread(rows)))
                start = round((self.context - rows) * self._random.random() ** 2)
                spans.append((0, start, rows, self._random.randrange(2)))
            free = self._num_blocks - sum(self._blocks_for(start, rows) for _, start, rows, _ in spans)
            longest = min(self.context, self._num_blocks * self.info.block_size // max(1, streams))
            longest = round(longest * self._random.random() ** 2)
            for _ in range(streams):
                start = self._random.randint(longest // 2, max(longest // 2, longest - 1))
                if (free := free - self._blocks_for(start, 1)) >= 0:
                    spans.append((len(spans), start, 1, 1))
            if spans:
                yield spans

    def time(self, spans: Spans) -> Timing:
        step, size = Step(next(self._numbers), [], [], spans), self.info.block_size
        for slot, start, rows, outputs in spans:
            # Any tokens will do, but they must differ between sequences, or all would choose one expert.
            first = self._random.randrange(self.context)
            tokens = self._tokens[first : first + start + rows + (not outputs)]
            step.admissions.append(Admission(slot, tokens, len(tokens), SamplingParams(temperature=0)))
            for group, block in enumerate(self._first_blocks(start)):
                blocks = list(islice(self._blocks, ceil_div(start + rows, size) - block))
                step.table_updates.append(TableUpdate(slot, group, block, blocks))
        return Timing(Shape.of(spans), self._runner.run(step).model_s)

    def transfer(self) -> Transfer:
        """Between two engines of this machine, whose link is shared memory."""
        size = self.cache.block_bytes
        blocks = list(range(max(1, min(self._num_blocks, _MOVED_BYTES // size))))
        theirs, ours = (np.ones((len(blocks), size), np.uint8) for _ in range(2))
        copies, links = [], []
        for _ in range(5):
            began = time.perf_counter()
            if wait := self._mover.export_blocks(blocks, list(theirs)):
                wait()
            exported = time.perf_counter()
            ours[:] = theirs
            pulled = time.perf_counter()
            self._mover.import_blocks(blocks, list(ours))
            copies.append((exported - began + time.perf_counter() - pulled) / 2)
            links.append(pulled - exported)
        return Transfer(ours.size / float(np.median(links)), ours.size / float(np.median(copies)))

    def _spread(self, most: int) -> int:
        """From 1 to `most`, with as many in each octave."""
        return min(most, int(math.exp(self._random.uniform(0, math.log(most + 1)))))

    def _first_blocks(self, start: int) -> list[int]:
        """That a span reads, in each cache group."""
        return [0, *(max(0, start // self.info.block_size - length) for length in self.info.tails.lengths)]

    def _blocks_for(self, start: int, rows: int) -> int:
        return sum(
            ceil_div(start + rows, self.info.block_size) - first for first in self._first_blocks(start)
        )
