"""How well a model predicts a text, and how far its predictions are from another model's."""

import logging
from collections.abc import Iterator

import numpy as np

from greenroom.kernels.backend import BlockMover
from greenroom.kernels.weights import Array
from greenroom.kv.codecs import Codec
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import SPARSE_BUDGET, BatchOptions, WorkerOptions
from greenroom.workers.lone_sequence import LoneSequence
from greenroom.workers.startup import start_runner

log = logging.getLogger(__name__)

_BATCH = BatchOptions(max_num_seqs=1)


class Scorer:
    """A model that reads one chunk of at most `context` tokens at a time."""

    def __init__(self, checkpoint: Checkpoint, options: WorkerOptions, context: int) -> None:
        self._runner, cache = start_runner(checkpoint, options, _BATCH)
        if context > cache.max_model_len:
            raise SetupError(
                f"--context {context} is more than the {cache.max_model_len} tokens that a sequence holds.",
                "Lower it, or raise --max-model-len or --kv-cache-size.",
            )
        if cache.has_sparse_answers and context <= (budget := options.sparse_budget or SPARSE_BUDGET):
            log.warning(
                "--context %d is within --sparse-budget %d, so this scores dense attention", context, budget
            )
        self._cache = cache
        self.codec: Codec | None = None  # if set, the context is read as a cold tier would return it

    @property
    def mover(self) -> BlockMover:
        if not isinstance(executor := self._runner.executor, BlockMover):
            raise SetupError("This back end cannot export KV blocks.", "Use --backend cpu or triton.")
        return executor

    def log_probabilities(self, chunk: list[int], first: int) -> Iterator[Array]:
        """What follows each position from `first` to the last but one, a few rows at a time."""
        prompt_length = first if self._cache.has_sparse_answers else len(chunk)
        executor = self._runner.executor
        sequence = LoneSequence(self._runner, self._cache, chunk, prompt_length)
        for span in sequence.spans(0, first, _BATCH.max_num_batched_tokens, has_outputs=False):
            executor.run([span])
        if self.codec:
            self._pass_through(self.codec, first)
        for span in sequence.spans(first, len(chunk) - 1, _BATCH.extra_output_rows, has_outputs=True):
            count = len(executor.run([span])[0])
            rows = executor.logits(count).astype(np.float64)  # a small divergence is lost in 32 bits
            rows -= rows.max(axis=1, keepdims=True)
            rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
            yield rows

    def _pass_through(self, codec: Codec, tokens: int) -> None:
        """Only whole blocks reach a tier."""
        mover = self.mover
        layout = mover.block_layout
        blocks = list(range(tokens // layout.block_size))
        contents = [np.empty(layout.size, np.uint8) for _ in blocks]
        if finish := mover.export_blocks(blocks, contents):
            finish()
        for content in contents:
            codec.decode(codec.encode(content.tobytes()), content.data)
        mover.import_blocks(blocks, contents)


def score_chunk(chunk: list[int], model: Scorer, base: Scorer | None) -> dict[str, Array]:
    """Figures for each token in the chunk's second half, which has the first half for context."""
    first = len(chunk) // 2
    base_rows = base.log_probabilities(chunk, first) if base else None
    position, parts = first + 1, []
    for rows in model.log_probabilities(chunk, first):
        actual = (np.arange(len(rows)), chunk[position : position + len(rows)])
        position += len(rows)
        part = {"loss": -rows[actual]}
        if base_rows:
            expected = next(base_rows)
            part["base_loss"] = -expected[actual]
            part["divergence"] = np.einsum("ij,ij->i", np.exp(expected), expected - rows)
            part["same_top"] = expected.argmax(axis=1) == rows.argmax(axis=1)
        parts.append(part)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
