"""From the internal request to a record's, and back."""

import secrets
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from greenroom.gateway.bodies import parse_body
from greenroom.gateway.models import Model
from greenroom.gateway.openai.requests import MAX_PROMPTS, CompletionBody, Messages, Tools
from greenroom.gateway.openai.translate import completion_request
from greenroom.gateway.pooling.vectors import MAX_INPUTS
from greenroom.gateway.wishes import with_defaults
from greenroom.spec.errors import RequestError
from greenroom.spec.records import REPLAY_PREFIX, RecordedPrompt, RecordedRequest
from greenroom.spec.sampling import DEFAULTED_BY_MODEL
from greenroom.transport.messages import (
    LEFT_OUT,
    ChatPrompt,
    Constraint,
    Generate,
    PairPrompt,
    Prompt,
    Scope,
    TextPrompt,
    TokenPrompt,
    ToolUse,
)

_TEXT_SETTINGS = (
    "add_special_tokens",
    "truncate_prompt_tokens",
    "skip_special_tokens",
    "stop",
    "include_stop_str_in_output",
)
_PREVIEW_CHARACTERS = 120


def with_evidence(request: Generate) -> Generate:
    """Also asks for the prompt's tokens and the answer's log-probabilities, which change no token."""
    sampling = replace(request.sampling, logprobs=request.sampling.logprobs or 0)
    return replace(request, sampling=sampling, text=replace(request.text, return_token_ids=True))


def recorded(request: Generate) -> RecordedRequest:
    """The salt and the session's key are left out: they may be secrets, and decide no token."""
    settings = asdict(request.sampling) | {name: getattr(request.text, name) for name in _TEXT_SETTINGS}
    settings |= {"n": request.n, "ignore_eos": request.ignore_eos, "priority": request.priority}
    settings["logit_bias"] = dict(request.sampling.logit_bias)
    del settings["choice"]
    for name in DEFAULTED_BY_MODEL:
        if settings[name] == LEFT_OUT:  # of a request to a virtual model
            del settings[name]
    return RecordedRequest(
        prompts=list(map(_recorded_prompt, request.prompts)),
        settings=settings,
        max_tokens=request.max_tokens,
        default_max_tokens=request.default_max_tokens,
        prewarm=request.prewarm,
        is_salted=bool(request.scope.salt),
        constraint=_recorded_constraint(request.constraint) if request.constraint else None,
    )


def _recorded_constraint(constraint: Constraint) -> dict[str, Any]:
    is_list = constraint.kind == "choice"
    return {constraint.kind: msgspec.json.decode(constraint.source) if is_list else constraint.source}


def _recorded_prompt(prompt: Prompt) -> RecordedPrompt:
    match prompt:
        case TextPrompt():
            return RecordedPrompt(text=prompt.text)
        case TokenPrompt():
            return RecordedPrompt(token_ids=prompt.token_ids)
        case PairPrompt():
            return RecordedPrompt(pair=(prompt.first, prompt.second))
    use = prompt.tools or ToolUse(b"[]")
    return RecordedPrompt(
        chat=msgspec.json.decode(prompt.variables),
        continue_final_message=prompt.continue_final_message,
        tools=msgspec.json.decode(use.definitions),
        tool_choice=use.choice,
        allowed_tools=use.only,
        parallel_tool_calls=use.parallel,
    )


def preview(prompt: RecordedPrompt) -> str:
    messages: Any = (prompt.chat or {}).get("messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    text = last.get("content") if isinstance(last, dict) else prompt.pair[0] if prompt.pair else prompt.text
    return text[:_PREVIEW_CHARACTERS] if isinstance(text, str) else ""


def restored(request: RecordedRequest, model: Model) -> Generate:
    """A record may come from any client, so it passes the checks that a request does.

    Its salt is new, so no cache has anything for it, and all of it is computed. If the client gave
    none, the new id serves as one: see `is_replays_salt`.
    """
    prompts = list(map(restored_prompt, request.prompts))
    generates = model.task == "generate"
    if len(prompts) > (MAX_PROMPTS if generates else MAX_INPUTS):
        raise RequestError("The record has more prompts than a request may.", "record")
    if len(prompts) > 1 and any(isinstance(prompt, ChatPrompt) for prompt in prompts):
        raise RequestError("A chat must be its record's only prompt.", "record")
    stand_ins = {"prompt": [""] * len(prompts)} if generates else {"prompt": "", "n": 1}
    fields = request.settings | stand_ins | {"max_tokens": request.max_tokens or None}
    if request.constraint and generates:
        fields["structured_outputs"] = request.constraint
    checked = completion_request(parse_body(msgspec.json.encode(fields), CompletionBody), model.defaults)
    id = f"{REPLAY_PREFIX}{secrets.token_hex(16)}"
    again = replace(
        checked,
        request_id=id,
        prompts=prompts,
        max_tokens=request.max_tokens,
        default_max_tokens=request.default_max_tokens,
        prewarm=request.prewarm,
        scope=Scope(salt=secrets.token_hex(16) if request.is_salted else id),
        session=None,
        outline=None,
    )
    return with_defaults(again, model.defaults)


def restored_prompt(prompt: RecordedPrompt) -> Prompt:
    if prompt.text is not None:
        return TextPrompt(prompt.text)
    if prompt.token_ids is not None:
        return TokenPrompt(prompt.token_ids)
    if prompt.pair is not None:
        return PairPrompt(*prompt.pair)
    if prompt.chat is None:
        raise RequestError("A prompt of the record has no `text`, `token_ids`, `pair` or `chat`.", "record")
    return _restored_chat(prompt)


def _restored_chat(prompt: RecordedPrompt) -> ChatPrompt:
    try:
        names = {tool.function.name for tool in msgspec.convert(prompt.tools, Tools)}
        messages = msgspec.convert((prompt.chat or {}).get("messages"), Messages)
    except msgspec.ValidationError as error:
        raise RequestError(
            f"The record's messages or tools are not valid: {error!s:.200}", "record"
        ) from None
    if not all(isinstance(message.content, str) for message in messages):
        raise RequestError("A message of the record has no `content` as text.", "record")
    if not names.issuperset(prompt.allowed_tools):
        raise RequestError("The record's `allowed_tools` are not all among its `tools`.", "record")
    definitions = msgspec.json.encode(prompt.tools)
    use = ToolUse(definitions, prompt.tool_choice, prompt.allowed_tools, prompt.parallel_tool_calls)
    return ChatPrompt(msgspec.json.encode(prompt.chat), prompt.continue_final_message, use if names else None)
