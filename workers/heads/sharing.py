"""Finds a head's copies of its model's embedding and LM head, so that the model's own can serve."""

import numpy as np
from msgspec.structs import replace

from greenroom.kernels.weights import CODE_FORMATS, Dense, Weight
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.head_config import EMBEDDING, LM_HEAD, HeadCheckpoint
from greenroom.workers.loading.sources import open_source
from greenroom.workers.loading.weights import stored_name

_ROWS_AT_ONCE = 1024
_FLOAT_ERROR = 2**-8  # of bfloat16, the coarsest
_NEGLIGIBLE = 1e-5  # unused tokens have rows that float16 flushes to zero


def without_copies(head: HeadCheckpoint, target: Checkpoint) -> HeadCheckpoint:
    tensors = dict(head.weights.tensors)
    originals = {EMBEDDING: EMBEDDING}
    if not head.token_ids:
        originals[LM_HEAD] = EMBEDDING if target.config.tie_word_embeddings else LM_HEAD
    for name in originals.keys() & tensors.keys():
        source = open_source(target)
        original = stored_name(source, originals[name])
        if original in source and _is_copy(open_source(head.weights).read(name), source.read(original)):
            del tensors[name]
    return replace(head, weights=replace(head.weights, tensors=tensors))


def _is_copy(own: Weight, original: Weight) -> bool:
    """Either may have been rounded since, as in a GGUF file."""
    runs = (slice(first, first + _ROWS_AT_ONCE) for first in range(0, own.shape[0], _ROWS_AT_ONCE))
    return own.shape == original.shape and all(_agree(own.select(run), original.select(run)) for run in runs)


def _agree(own: Weight, original: Weight) -> bool:
    """Row by row, since training may have changed just one, such as the mask token's."""
    if not isinstance(original, Dense):
        error = 3 / 2 ** CODE_FORMATS[original.format].bits
    elif isinstance(own, Dense) and own.format == original.format:
        return np.array_equal(own.values, original.values)
    else:
        error = _FLOAT_ERROR
    values = own.to_float32()
    sizes, differences = (np.sqrt(np.square(x).mean(1)) for x in (values, values - original.to_float32()))
    return bool((differences <= error * sizes + _NEGLIGIBLE).all())
