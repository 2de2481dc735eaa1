"""Runs a model's steps and keeps its hidden states, so that no token is computed twice."""

from typing import cast

import numpy as np
from msgspec.structs import replace

from greenroom.kernels.backend import Forward
from greenroom.kernels.choice import choose_backend
from greenroom.kernels.draft_ops import HeadBackend, PassExecutor, Ring
from greenroom.kernels.ops import Ops, Tensor
from greenroom.kernels.weights import Array
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import usable_cores
from greenroom.spec.options import BatchOptions, WorkerOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Step, StepResult
from greenroom.workers.models.llama import Llama
from greenroom.workers.startup import start_runner
from greenroom.workers.training.shape import EPSILON, HeadShape


class Recorder:
    """A step does not name its sequences, so they are told apart by their sampling, which must differ."""

    def __init__(
        self, checkpoint: Checkpoint, options: WorkerOptions, batch: BatchOptions, shape: HeadShape
    ) -> None:
        backend = choose_backend(options, options.threads or usable_cores())
        if not isinstance(backend, HeadBackend):
            raise SetupError("This back end cannot give a model's hidden states.", "Leave out --backend.")
        self.batch = replace(batch, enable_prefix_caching=False)  # a cached block has no states
        self._shape = shape
        self._ring = Ring("tapped", batch.num_slots, batch.max_num_batched_tokens, shape.tapped)
        self._runner, self.cache = start_runner(checkpoint, options, self.batch, backend, wrap=self._tapping)
        self._rows: dict[SamplingParams, list[Array]] = {}
        self._by_slot: dict[int, list[Array]] = {}

    def run(self, step: Step) -> StepResult:
        result = self._runner.run(step)
        for new in step.admissions:  # one that was preempted begins again
            self._rows[new.sampling] = self._by_slot[new.slot] = []
        places = [(slot, at) for slot, start, count, _ in step.spans for at in range(start, start + count)]
        slots, positions = np.array(places).T
        executor = cast(PassExecutor, self._runner.executor)
        rows = executor.remembered(self._ring, (slots, positions % self._ring.length))
        if not np.isfinite(rows).all():
            raise SetupError("The model's hidden states are not finite.", "Try --dtype float32.")
        # The head's first norms would do this anyway, and then even the largest outlier fits a float16.
        taps = rows.reshape(len(rows), -1, self._shape.hidden)
        taps = taps / np.sqrt(np.square(taps).mean(-1, keepdims=True) + EPSILON)
        for (slot, _), row in zip(places, taps.reshape(rows.shape), strict=True):
            self._by_slot[slot].append(row.astype(np.float16))
        return result

    def take(self, sampling: SamplingParams) -> Array:
        """Of a finished sequence: a row for each token but the last, with each tap divided by its RMS."""
        return np.stack(self._rows.pop(sampling))

    def _tapping(self, model: Forward) -> Forward:
        def forward(ops: Ops) -> Tensor:
            logits, states = cast(Llama, model).tapped(ops, self._shape.taps)
            ops.draft.remember(self._ring, ops.draft.join(states))
            return logits

        return forward
