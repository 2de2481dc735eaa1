"""Short runs at start-up, which find what a model keeps and show that we would serve it rightly."""

import random
from array import array
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from greenroom.kernels.backend import Capacity, SequenceState, Span
from greenroom.kernels.transformers.attention import StepAttention
from greenroom.kernels.transformers.cache import PagedCache
from greenroom.kernels.transformers.interface import AttentionCall
from greenroom.kernels.transformers.model import Model
from greenroom.kernels.transformers.vetting import UnservableError
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.cache_shape import Store, attention_store
from greenroom.spec.errors import SetupError

_STEPS = ((5, 2), (1, 3), (2, 1), (1, 1), (1, 3))  # each step's rows of two sequences, a block long at most
_LENGTH, _PROMPT_LENGTH = 10, 6
# Of a row's logits, relative to their spread: well above rounding, and well below a wrong answer.
_TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}
_SAME_SHAPES = 0.05  # of that, between two runs whose sums have the same order


def _sequence(vocab_size: int, block: int) -> SequenceState:
    ordinary = range(vocab_size // 8, vocab_size // 2 + 1)  # special tokens lie at either end
    tokens = random.Random(block).choices(ordinary, k=_LENGTH)
    return SequenceState(array("i", tokens), [array("i", [block])], None)


def find_stores(model: Model, vocab_size: int, max_length: int) -> tuple[Store, ...]:
    """One for each call to attention. A configuration does not tell: models spell these in many ways."""
    stores: list[Store] = []

    def note(call: AttentionCall) -> Tensor:
        first, second = torch.arange(2, device=model.device)
        if call.mask.rule and call.mask.rule(0, 0, first, second):
            raise UnservableError("its attention is not causal")
        width, window = max(call.keys.shape[-1], call.values.shape[-1]), call.mask.window
        bites = window is not None and window < max_length
        stores.append(attention_store(len(stores), call.keys.shape[1], width, window if bites else None))
        return call.queries.new_zeros((*call.queries.shape[:2], call.values.shape[-1]))

    logits = model.forward([(_sequence(vocab_size, 0), 0, 3, 1)], note)
    if not stores:
        raise UnservableError("its attention bypasses transformers' attention interface")
    if logits.shape != (1, vocab_size):
        raise UnservableError(f"it does not give one logit for each of its {vocab_size} tokens")
    return tuple(stores)


class _LongPast(transformers.DynamicCache):  # type: ignore[misc]
    """Holds nothing, but says that it holds many tokens."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def check_answers(
    model: Model, stores: tuple[Store, ...], vocab_size: int, max_length: int, tick: Callable[[], None]
) -> None:
    """Two sequences that share their steps must come out as in the model's own forward pass."""
    cache = PagedCache(stores, Capacity(0, 0, 2, PAGE_TOKENS, model.dtype), model.device)
    sequences = [_sequence(vocab_size, block) for block in range(2)]
    tolerance, expected = _TOLERANCES[model.dtype], _own_logits(model, sequences)

    def run(spans: list[Span], **extra: Any) -> Tensor:
        attention = StepAttention(spans, cache, tick)
        logits = model.forward(spans, attention, **extra)
        if attention.layers_done != len(stores):
            raise UnservableError("the layers that it runs depend on its input")
        return logits

    parts: list[list[Tensor]] = [[], []]
    for counts in _STEPS:
        starts = [sum(map(len, own)) for own in parts]
        spans = list(zip(sequences, starts, counts, counts, strict=True))
        logits = run(spans)
        for own, part in zip(parts, logits.split_with_sizes(counts), strict=True):
            own.append(part)
    if not (error := _error(torch.stack([torch.cat(own) for own in parts]), expected)) < tolerance:
        doubt = "" if model.dtype == "float32" else ", or else it needs --dtype float32"
        raise UnservableError(
            f"over the paged cache its logits are {error:.1%} off those of its own forward pass, "
            f"so it mixes tokens or finds their positions in some way besides attention{doubt}"
        )
    # Some scale their queries by the cache's length, in a way that shows only thousands of tokens on.
    # A layer with a state of any kind fails here too, since this cache has no place for one.
    late = run(spans, cache=_LongPast(max(0, max_length - 1 - len(logits))))
    if not _error(late, logits) < tolerance * _SAME_SHAPES:
        raise UnservableError(
            "it takes positions from the length of transformers' own cache "
            "(with a lower --max-model-len that may not matter)"
        )


def _own_logits(model: Model, sequences: list[SequenceState]) -> Tensor:
    tokens = [sequence.tokens.tolist() for sequence in sequences]
    logits = model.own_forward(tokens, _PROMPT_LENGTH)
    if not logits.isfinite().all():
        raise SetupError(
            f"The model gives logits that are not finite in {model.dtype}.",
            "Check its weights, or try --dtype float32.",
        )
    prompts, positions = [own[:_PROMPT_LENGTH] for own in tokens], torch.arange(_PROMPT_LENGTH)[None]
    counted = model.own_forward(prompts, _PROMPT_LENGTH, position_ids=positions.to(model.device))
    if not _error(counted, logits[:, :_PROMPT_LENGTH]) < _TOLERANCES[model.dtype] * _SAME_SHAPES:
        raise UnservableError("it does not count positions from 0")
    return logits


def _error(logits: Tensor, expected: Tensor) -> float:
    """Not of the worst row, since rounding alone may send a token to another expert."""
    errors = (logits - expected).std(-1) / expected.std(-1).clamp(min=1e-9)
    return float(errors.quantile(0.75))
