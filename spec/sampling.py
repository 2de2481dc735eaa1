"""How tokens are chosen, and how likely they were."""

import msgspec

MAX_ALTERNATIVES = 20  # in one TokenScores
GREEDY_BELOW = 1e-5  # a temperature that counts as 0
DEFAULTED_BY_MODEL = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True):
    """Everything besides the model and the prompt that decides a sequence's tokens."""

    seed: int = 0
    choice: int = 0  # which of a request's `n` answers this is
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    logprobs: int | None = None  # how many alternatives to report for each new token
    prompt_logprobs: int | None = None  # the same for each prompt token


class TokenScores(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One token under the model's own distribution, before penalties and temperature."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
