"""How well a model predicts a text, and how far its predictions are from another model's."""

from array import array
from collections.abc import Iterator

import numpy as np

from greenroom.kernels.backend import BlockMover, SequenceState
from greenroom.kernels.weights import Array
from greenroom.kv.codecs import Codec
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import BatchOptions, WorkerOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.sizes import ceil_div
from greenroom.workers.startup import start_runner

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
        self._blocks = array("i", range(ceil_div(context, cache.block_size)))
        self.codec: Codec | None = None  # if set, the context is read as a cold tier would return it

    @property
    def mover(self) -> BlockMover:
        if not isinstance(executor := self._runner.executor, BlockMover):
            raise SetupError("This back end cannot export KV blocks.", "Use --backend cpu or triton.")
        return executor

    def log_probabilities(self, chunk: list[int], first: int) -> Iterator[Array]:
        """What follows each position from `first` to the last but one, a few rows at a time."""
        backend, executor = self._runner.backend, self._runner.executor
        state = SequenceState(
            array("i", chunk), [self._blocks], backend.sampler(SamplingParams(), len(chunk))
        )
        for start in range(0, first, _BATCH.max_num_batched_tokens):
            executor.run([(state, start, min(_BATCH.max_num_batched_tokens, first - start), 0)])
        if self.codec:
            self._pass_through(self.codec, first)
        for start in range(first, len(chunk) - 1, _BATCH.extra_output_rows):
            count = min(_BATCH.extra_output_rows, len(chunk) - 1 - start)
            executor.run([(state, start, count, count)])
            rows = executor.logits(count).astype(np.float64)  # a small divergence is lost in 32 bits
            rows -= rows.max(axis=1, keepdims=True)
            rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
            yield rows

    def _pass_through(self, codec: Codec, tokens: int) -> None:
        """Only whole blocks reach a tier."""
        mover = self.mover
        layout = mover.block_layout
        blocks = self._blocks[: tokens // layout.block_size].tolist()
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
