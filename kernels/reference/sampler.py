"""Choosing a token, written for clarity: it sorts the whole vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from greenroom.kernels.backend import Span
from greenroom.kernels.noise import gumbel_noise, noise_key
from greenroom.kernels.weights import Array
from greenroom.spec.sampling import SamplingParams, TokenScores


@dataclass(frozen=True)
class ReferenceSampler:
    params: SamplingParams
    prompt_length: int

    def next(
        self, logits: torch.Tensor, tokens: Sequence[int], position: int, mask: Array | None = None
    ) -> tuple[int, TokenScores | None]:
        """The token that follows `position`: the prompt's own, or else a new one."""
        following = position + 1
        if following < self.prompt_length:
            token, alternatives = tokens[following], self.params.prompt_logprobs
        else:
            token = self._draw(self._adjust(logits, tokens[:following], mask), following)
            alternatives = self.params.logprobs
        return token, None if alternatives is None else _score(logits, token, alternatives)

    def _adjust(self, logits: torch.Tensor, tokens: Sequence[int], mask: Array | None) -> torch.Tensor:
        params, logits = self.params, logits.clone()
        history = torch.tensor(list(tokens))
        generated = history[self.prompt_length :]
        for token, bias in params.logit_bias:
            logits[token] += bias
        seen, penalty = logits[history], params.repetition_penalty
        logits[history] = torch.where(seen > 0, seen / penalty, seen * penalty)
        counts = torch.bincount(generated, minlength=len(logits))
        logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
        if mask is not None:
            allowed = np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little")
            logits[torch.from_numpy(allowed == 0)] = -torch.inf
        if len(generated) < params.min_tokens:
            best = int(logits.argmax())
            logits[list(params.stop_token_ids)] = -torch.inf
            if logits.max() == -torch.inf:  # a grammar that has ended outranks min_tokens
                logits[best] = 0
        return logits

    def _draw(self, logits: torch.Tensor, position: int) -> int:
        params = self.params
        if params.temperature == 0:
            return int(logits.argmax())
        ranked, ids = (logits.double() / params.temperature).sort(descending=True, stable=True)
        weights = (ranked - ranked[0]).exp()
        weights = weights[weights >= params.min_p][: params.top_k or None]
        if params.top_p < 1:
            weights = weights[weights.cumsum(0) - weights < params.top_p * weights.sum()]
        ids = ids[: len(weights)]
        noise = torch.from_numpy(gumbel_noise(noise_key(params.seed, params.choice), position, len(logits)))
        perturbed = torch.full_like(noise, -torch.inf)
        perturbed[ids] = weights.log() + noise[ids]
        return int(perturbed.argmax())


def sample_spans(
    logits: torch.Tensor, spans: list[Span], tick: Callable[[], None]
) -> tuple[list[int], dict[int, TokenScores]]:
    """`logits` has the spans' output rows, in order."""
    tokens: list[int] = []
    scores = {}
    for state, start, count, outputs in spans:
        for position in range(start + count - outputs, start + count):
            tick()
            from_end = start + count - position
            mask = None if state.masks is None or from_end > len(state.masks) else state.masks[-from_end]
            token, score = state.sampler.next(logits[len(tokens)], state.tokens, position, mask)
            if score is not None:
                scores[len(tokens)] = score
            tokens.append(token)
    return tokens, scores


def _score(logits: torch.Tensor, token: int, alternatives: int) -> TokenScores:
    logprobs = logits.log_softmax(0)
    ids = logits.argsort(descending=True, stable=True)
    top = ids[:alternatives]
    rank = int((ids == token).nonzero()) + 1
    return TokenScores(float(logprobs[token]), rank, top.tolist(), logprobs[top].tolist())
