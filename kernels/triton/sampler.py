"""The host's side of sampling: it describes each output row to the kernels, and reads their results.

The device remembers nothing of a sequence. One with penalties sends its tokens every step, which
is 4 bytes for a token whose keys and values take kilobytes.
"""

import math
import struct
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from greenroom.kernels.backend import Capacity, SequenceState, Span
from greenroom.kernels.noise import noise_key, position_key
from greenroom.kernels.triton.adjusting import ADJUSTMENT, adjust
from greenroom.kernels.triton.device import Device
from greenroom.kernels.triton.drawing import DRAW, SCORE, SCORE_RESULT_WORDS, draw, score
from greenroom.kernels.triton.numerics import LARGEST_VOCABULARY
from greenroom.kernels.triton.staging import Stage
from greenroom.spec.errors import SetupError
from greenroom.spec.sampling import MAX_ALTERNATIVES, SamplingParams, TokenScores
from greenroom.spec.sizes import ceil_div, round_up

_ADJUSTING_PROGRAMS = 32
_SPARE_WORDS = 1 << 20  # so that most steps' adjustments go in one copy
_SHARPEST = 1e30


class SequenceSampler:
    """What does not change from one of a sequence's rows to the next."""

    def __init__(self, params: SamplingParams, prompt_length: int) -> None:
        self.params = params
        self.prompt_length = prompt_length
        self.key = noise_key(params.seed, params.choice)
        self.sharpness = min(1 / params.temperature, _SHARPEST) if params.temperature else 0.0
        self.least = math.log(params.min_p) if params.min_p else -math.inf
        self.penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        self.is_penalised = self.penalties != (1, 0, 0)
        self.biases = b"".join(struct.pack("<if", *pair) for pair in params.logit_bias)
        self.barred = np.unique(np.array(params.stop_token_ids if params.min_tokens else (), np.int32))
        self.adjusts = bool(self.is_penalised or self.biases)
        self.highest_id = max((id for id, _ in params.logit_bias), default=0)


class BatchSampler:
    """Call `submit`, wait for the device, and then `results`, before the next `submit`."""

    def __init__(
        self, device: Device, capacity: Capacity, logits: torch.Tensor, sampled: torch.Tensor
    ) -> None:
        rows, vocab_size = logits.shape
        if vocab_size > LARGEST_VOCABULARY:
            raise SetupError(f"A vocabulary of {vocab_size} is too large for a GPU.", "Use --device cpu.")
        self._device = device
        self._logits = logits
        self._sampled = sampled
        self._vocab_size = vocab_size
        self._adjusted = device.empty(logits.shape, torch.float32).zero_()
        self._tallies = device.empty((min(rows, _ADJUSTING_PROGRAMS), vocab_size), torch.int32).zero_()
        self._scores = device.empty((rows, SCORE_RESULT_WORDS), torch.int32)
        self._host_tokens = device.pinned((rows,), torch.int32)
        self._host_scores = device.pinned(self._scores.shape, torch.int32)
        self._row_words = ADJUSTMENT.size // 4 + ceil_div(vocab_size, 32)
        longest = capacity.max_length or capacity.num_blocks * capacity.block_size
        one_sequence = longest + 3 * vocab_size + rows * self._row_words
        self._adjustments = Stage(device, one_sequence + _SPARE_WORDS, 1)
        self._scores_at = round_up(rows * DRAW.size // 4, 4)
        self._draws = Stage(device, self._scores_at + rows * SCORE.size // 4, 1)
        self._rows = 0
        self._scored: list[tuple[int, int]] = []  # rows, each with its count of alternatives

    def warm_up(self) -> None:
        """The stages hold zeros, which ask for token 0 of row 0 and no adjustment."""
        words = self._draws.words
        self._device.warm_up(
            [
                partial(self._adjusted[:1].copy_, self._logits[:1]),
                partial(adjust, self._adjusted, self._tallies, self._adjustments.words, 0, 0),
                partial(draw, self._adjusted[:1], self._sampled, words),
                partial(score, self._logits, self._sampled, self._scores[:1], words[self._scores_at :]),
            ]
        )

    def submit(self, spans: list[Span]) -> None:
        submit, stage = self._device.submit, self._draws
        draws = b"".join(self._describe(spans))
        self._rows = rows = len(draws) // DRAW.size
        if not rows:
            return
        submit(partial(self._adjusted[:rows].copy_, self._logits[:rows]))
        self._adjust(spans)
        stage.recycle()
        stage.put(draws)
        if self._scored:
            stage.take(self._scores_at - stage.used)
            stage.put(np.array(self._scored))
        stage.send()
        submit(partial(draw, self._adjusted[:rows], self._sampled, stage.words))
        submit(partial(self._host_tokens[:rows].copy_, self._sampled[:rows], non_blocking=True))
        if count := len(self._scored):
            scores = self._scores[:count]
            submit(partial(score, self._logits, self._sampled, scores, stage.words[self._scores_at :]))
            submit(partial(self._host_scores[:count].copy_, scores, non_blocking=True))

    def results(self) -> tuple[list[int], dict[int, TokenScores]]:
        words = self._host_scores.numpy()[: len(self._scored)]
        scores = {}
        pairs = zip(words[:, ::2].tolist(), words.view(np.float32)[:, 1::2].tolist(), strict=True)
        for (row, count), (integers, floats) in zip(self._scored, pairs, strict=True):
            scores[row] = TokenScores(floats[0], integers[0], integers[1 : 1 + count], floats[1 : 1 + count])
        return self._host_tokens.numpy()[: self._rows].tolist(), scores

    def _describe(self, spans: list[Span]) -> Iterator[bytes]:
        """Each row's DRAW. It also notes the rows to be scored."""
        self._scored, row = [], 0
        for state, start, count, outputs in spans:
            own: SequenceSampler = state.sampler
            params = own.params
            top_k = params.top_k if params.top_k < self._vocab_size else 0
            for following in range(start + count - outputs + 1, start + count + 1):
                in_prompt = following < own.prompt_length
                token = state.tokens[following] if in_prompt else -1
                key = position_key(own.key, following) if own.sharpness else 0
                yield DRAW.pack(key, token, own.sharpness, top_k, params.top_p, own.least)
                if (alternatives := params.prompt_logprobs if in_prompt else params.logprobs) is not None:
                    self._scored.append((row, min(alternatives, MAX_ALTERNATIVES, self._vocab_size)))
                row += 1

    def _adjust(self, spans: list[Span]) -> None:
        stage, row = self._adjustments, 0
        stage.recycle()
        entries: list[bytes] = []
        for state, start, count, outputs in spans:
            own: SequenceSampler = state.sampler
            end, row = start + count, row + outputs
            drawn = min(outputs, end + 1 - own.prompt_length)  # the other rows are the prompt's
            too_early = end + 1 - drawn < own.prompt_length + own.params.min_tokens
            if drawn <= 0 or not (own.adjusts or too_early or state.masks is not None):
                continue
            needed = end + len(own.biases) // 4 + len(own.barred) + drawn * self._row_words
            if needed + len(entries) * ADJUSTMENT.size // 4 > stage.room:
                self._send_adjustments(entries)
            entries += self._adjustments_of(state, end, drawn, row)
        self._send_adjustments(entries)

    def _adjustments_of(self, state: SequenceState, end: int, drawn: int, end_row: int) -> Iterator[bytes]:
        own: SequenceSampler = state.sampler
        if own.highest_id >= self._vocab_size:
            raise IndexError("a biased token is outside the vocabulary")
        stage, masks = self._adjustments, state.masks
        barred = own.barred[own.barred < self._vocab_size]
        biases_at, barred_at = stage.put(own.biases), stage.put(barred)
        history_at = stage.put(state.tokens[:end].tobytes()) if own.is_penalised else 0
        for from_end in range(drawn, 0, -1):
            following = end + 1 - from_end
            mask_at = -1 if masks is None or from_end > len(masks) else stage.put(masks[-from_end])
            too_early = following < own.prompt_length + own.params.min_tokens
            yield ADJUSTMENT.pack(
                *(end_row - from_end, biases_at, len(own.biases) // 8),
                *(history_at, following * own.is_penalised, own.prompt_length, *own.penalties),
                *(mask_at, barred_at, len(barred) * too_early),
            )

    def _send_adjustments(self, entries: list[bytes]) -> None:
        if entries:
            stage = self._adjustments
            place = stage.put(b"".join(entries))
            stage.send()
            self._device.submit(
                partial(adjust, self._adjusted, self._tallies, stage.words, place, len(entries))
            )
            entries.clear()
