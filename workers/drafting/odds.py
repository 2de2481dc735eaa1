"""How likely a guess is to be right: from the guesser's own scores, corrected by how such guesses fared."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from greenroom.kernels.noise import noise_key, some_gumbel_noise
from greenroom.spec.sampling import SamplingParams
from greenroom.workers.drafting.chain import Chain, Guess, Kind

ALTERNATIVES = 4
_EDGES = 12  # of sureness, closer together near 1, where a difference matters to long drafts
_PRIOR_COUNT, _MEMORY = 6, 200


def drafting_params(params: SamplingParams, vocab_size: int) -> SamplingParams:
    """The sequence's own noise and limits, so that the guesser mostly samples what the model will."""
    return replace(
        params,
        logit_bias=tuple(pair for pair in params.logit_bias if pair[0] < vocab_size),
        stop_token_ids=tuple(token for token in params.stop_token_ids if token < vocab_size),
        logprobs=ALTERNATIVES,
        prompt_logprobs=None,
    )


def rivals(guess: Guess, params: SamplingParams, position: int) -> dict[int, float]:
    """The chance of the guess and of each likely token, as the guesser sees it.

    The noise is known. So a token counts as likely by how far it led the race, whatever its probability.
    """
    scores = guess.scores
    logprobs = dict(zip(scores.top_ids, scores.top_logprobs, strict=True))
    logprobs[guess.token] = scores.logprob
    chances = {token: math.exp(logprob) for token, logprob in logprobs.items() if logprob <= 0}
    if params.temperature == 0 or not chances:
        return chances
    noise = some_gumbel_noise(noise_key(params.seed, params.choice), position, chances)
    leads = [logprobs[token] + params.temperature * each for token, each in zip(chances, noise, strict=True)]
    peak = max(leads)
    if not math.isfinite(peak):
        return {}
    weights = [math.exp(lead - peak) for lead in leads]
    scale = sum(chances.values()) / sum(weights)
    return {token: weight * scale for token, weight in zip(chances, weights, strict=True)}


class Odds:
    """Hit rates by kind of guess. It holds no text."""

    def __init__(self) -> None:
        self._rates: dict[Kind, tuple[float, int]] = {}

    def rate(self, chain: Chain) -> None:
        """Gives the chain's new guesses their chances."""
        for index in range(len(chain.chances), len(chain.guesses)):
            guess = chain.guesses[index]
            sureness = guess.chance
            if sureness is None:
                sureness = rivals(guess, chain.params, chain.num_known + index).get(guess.token, 0.0)
            sureness = min(1.0, sureness) if sureness > 0 else 0.0  # which also turns away NaN
            level = int(_EDGES * (1 - math.sqrt(1 - sureness)))
            is_hinted = chain.hints[index : index + 1] == [guess.token]
            kind = (chain.params.temperature == 0, index == 0, is_hinted, min(level, _EDGES - 1))
            chance = self._rates.setdefault(kind, (0.05 + 0.85 * sureness, _PRIOR_COUNT))[0]
            chain.kinds.append(kind)
            chain.chances.append(chance)
            chain.confidence *= chance

    def judge(self, chain: Chain, tokens: Sequence[int]) -> None:
        """By the sequence as it went on, whether or not a step verified the guesses."""
        for guess, kind, token in zip(chain.guesses, chain.kinds, tokens[chain.num_known :], strict=False):
            rate, count = self._rates[kind]
            count = min(_MEMORY, count + 1)
            self._rates[kind] = (rate + ((guess.token == token) - rate) / count, count)
            if guess.token != token:
                break
