"""From an OpenAI request body to the internal request."""

import secrets
from typing import Any, TypeVar

from greenroom.gateway.openai.chat_prompt import chat_prompt
from greenroom.gateway.openai.constraints import constraint_of
from greenroom.gateway.openai.requests import MAX_PROMPTS, ChatBody, CompletionBody, SamplingBody
from greenroom.gateway.sessions.fields import asks_to, session_of
from greenroom.spec.checkpoint import GenerationDefaults
from greenroom.spec.errors import RequestError
from greenroom.spec.sampling import DEFAULTED_BY_MODEL, GREEDY_BELOW, SamplingParams
from greenroom.transport.messages import (
    Generate,
    Outline,
    Prompt,
    Scope,
    TextOptions,
    TextPrompt,
    TokenPrompt,
)

COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions
MAX_BIASES = 1 << 18  # in all, since every sequence is sent its own copy
Number = TypeVar("Number", int, float)


def completion_request(body: CompletionBody, defaults: GenerationDefaults) -> Generate:
    prompt_logprobs = body.prompt_logprobs
    if body.echo and body.logprobs is not None:
        prompt_logprobs = max(body.logprobs, prompt_logprobs or 0)
    sampling = _sampling(body, defaults, body.logprobs, prompt_logprobs)
    text = _text_options(body, body.add_special_tokens, body.echo)
    return _request("cmpl", body, _prompts(body), sampling, text, COMPLETION_MAX_TOKENS)


def chat_request(body: ChatBody, defaults: GenerationDefaults) -> Generate:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    sampling = _sampling(body, defaults, body.top_logprobs if body.logprobs else None, body.prompt_logprobs)
    text = _text_options(body, body.add_special_tokens, echo=False)
    return _request("chatcmpl", body, [chat_prompt(body)], sampling, text, defaults.max_new_tokens)


def _prompts(body: CompletionBody) -> list[Prompt]:
    if isinstance(body.prompt, str):
        return [TextPrompt(body.prompt)]
    token_ids = [item for item in body.prompt if isinstance(item, int)]
    if len(token_ids) == len(body.prompt):
        return [TokenPrompt(token_ids)]
    if token_ids:
        raise RequestError("`prompt` mixes token ids with whole prompts.", "prompt")
    if len(body.prompt) * body.n > MAX_PROMPTS:
        raise RequestError(f"`prompt` and `n` together ask for more than {MAX_PROMPTS} answers.", "prompt")
    return [TokenPrompt(item) if isinstance(item, list) else TextPrompt(str(item)) for item in body.prompt]


def _given_or(value: Number | None, default: Number) -> Number:
    return default if value is None else value


def settled_sampling(defaults: GenerationDefaults, body: SamplingBody | None = None) -> dict[str, Any]:
    """The fields for which a model has defaults, in the form that the sampler takes."""
    fields = {
        name: _given_or(getattr(body, name, None), getattr(defaults, name)) for name in DEFAULTED_BY_MODEL
    }
    temperature = 0.0 if fields["temperature"] < GREEDY_BELOW else fields["temperature"]
    return fields | {"temperature": temperature, "top_k": max(0, fields["top_k"])}


def _sampling(
    body: SamplingBody, defaults: GenerationDefaults, logprobs: int | None, of_prompt: int | None
) -> SamplingParams:
    return SamplingParams(
        seed=_given_or(body.seed, secrets.randbits(64)) % 2**64,
        **settled_sampling(defaults, body),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=tuple(body.logit_bias.items()),
        min_tokens=body.min_tokens,
        stop_token_ids=tuple(body.stop_token_ids),
        logprobs=logprobs,
        prompt_logprobs=of_prompt,
    )


def _text_options(body: SamplingBody, add_special_tokens: bool, echo: bool) -> TextOptions:
    if body.truncate_prompt_tokens == 0:
        raise RequestError(
            "`truncate_prompt_tokens` must be positive, or -1 to fit.", "truncate_prompt_tokens"
        )
    return TextOptions(
        add_special_tokens=add_special_tokens,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        echo=echo,
        return_token_ids=body.return_token_ids,
        skip_special_tokens=body.skip_special_tokens,
        stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
        include_stop_str_in_output=body.include_stop_str_in_output,
    )


def _request(
    prefix: str,
    body: SamplingBody,
    prompts: list[Prompt],
    sampling: SamplingParams,
    text: TextOptions,
    default_max: int | None,
) -> Generate:
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    prewarm = asks_to("prewarm", body.prompt_cache_options)
    if max_tokens == 0 and not prewarm and not body.echo and body.prompt_logprobs is None:
        raise RequestError(
            "`max_tokens` must be at least 1, unless the prompt is echoed or scored.", "max_tokens"
        )
    if max_tokens is not None and body.min_tokens > max_tokens:
        raise RequestError("`min_tokens` is more than `max_tokens`.", "min_tokens")
    if body.best_of not in (None, body.n):
        raise RequestError("`best_of` is supported only when it equals `n`.", "best_of")
    if len(body.logit_bias) * len(prompts) * body.n > MAX_BIASES:
        raise RequestError(f"`logit_bias` has more than {MAX_BIASES} entries over all answers.", "logit_bias")
    session = session_of(body.prompt_cache_key, body.prompt_cache_retention, body.prompt_cache_options)
    return Generate(
        request_id=f"{prefix}-{secrets.token_hex(16)}",
        prompts=prompts,
        n=body.n,
        sampling=sampling,
        text=text,
        max_tokens=max_tokens,
        default_max_tokens=default_max,
        ignore_eos=body.ignore_eos,
        priority=body.priority,
        scope=Scope(salt=body.cache_salt),
        constraint=constraint_of(body),
        session=session,
        prewarm=prewarm,
        outline=Outline() if session else None,
    )
