"""From the internal request to the body of an OpenAI-compatible one.

Only what the client set is sent, so an upstream that lacks an extension refuses just those who use it.
"""

import msgspec
from blake3 import blake3

from greenroom.actors.conductor.conversation import Json
from greenroom.spec.conducting import UpstreamSpec
from greenroom.spec.errors import RequestError
from greenroom.spec.records import is_replays_salt
from greenroom.spec.sampling import DEFAULTED_BY_MODEL, SamplingParams
from greenroom.transport.messages import LEFT_OUT, ChatPrompt, Constraint, Generate, TextPrompt, ToolUse

_OTHERS = ("presence_penalty", "frequency_penalty", "min_tokens", "stop_token_ids")
_USUAL = SamplingParams()


def check_request(name: str, spec: UpstreamSpec, request: Generate) -> None:
    if spec.tenants is not None and request.scope.tenant not in spec.tenants:
        raise RequestError(f"This key may not use the upstream {name!r}.", "model", 403)
    is_chat = isinstance(request.prompts[0], ChatPrompt)
    unsupported = {
        "prompt_cache_options": request.prewarm,
        "return_token_ids": request.text.return_token_ids,
        "echo": request.text.echo,
        "max_tokens": request.max_tokens == 0,
        "prompt_logprobs": request.sampling.prompt_logprobs is not None,
        "logprobs": request.sampling.logprobs is not None and not is_chat,
    }
    if field := next((field for field, is_used in unsupported.items() if is_used), None):
        raise RequestError(f"This use of `{field}` cannot be passed on to the upstream {name!r}.", field)


def upstream_body(spec: UpstreamSpec, request: Generate) -> tuple[str, Json]:
    """With its path."""
    [prompt], sampling, text = request.prompts, request.sampling, request.text
    most = request.max_tokens or min(
        request.default_max_tokens or LEFT_OUT, spec.max_output_tokens or LEFT_OUT
    )
    is_chat = isinstance(prompt, ChatPrompt)
    body: Json = {
        "model": spec.model,
        "stream": True,
        "stream_options": {"include_usage": True},
        "seed": (sampling.seed + 2**63) % 2**64 - 2**63,  # the same bits, as OpenAI's signed number
    }
    body |= {name: value for name in DEFAULTED_BY_MODEL if (value := getattr(sampling, name)) != LEFT_OUT}
    body |= {name: value for name in _OTHERS if (value := getattr(sampling, name)) != getattr(_USUAL, name)}
    salt = "" if is_replays_salt(request.scope.salt, request.request_id) else request.scope.salt
    optional = {
        spec.max_tokens_field if is_chat else "max_tokens": most != LEFT_OUT and most,
        "n": request.n > 1 and request.n,
        "stop": text.stop,
        "logit_bias": dict(sampling.logit_bias),
        "ignore_eos": request.ignore_eos,
        "include_stop_str_in_output": text.include_stop_str_in_output,
        "truncate_prompt_tokens": text.truncate_prompt_tokens,
        "cache_salt": salt and _private(request, salt),
        "prompt_cache_key": request.session and _private(request, request.session.key),
    }
    body |= {name: value for name, value in optional.items() if value}
    if not text.skip_special_tokens:
        body["skip_special_tokens"] = False
    if text.add_special_tokens == is_chat:
        body["add_special_tokens"] = text.add_special_tokens
    if request.constraint:
        body |= _constraint(request.constraint)
    if isinstance(prompt, TextPrompt):
        return "/completions", body | {"prompt": prompt.text}
    assert isinstance(prompt, ChatPrompt)
    if sampling.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": sampling.logprobs}
    return "/chat/completions", body | _chat(prompt)


def _private(request: Generate, key: str) -> str:
    """All tenants share the operator's account there, so two that choose the same key must not meet."""
    return blake3(msgspec.msgpack.encode((request.scope.tenant, key))).hexdigest(16)


def _constraint(constraint: Constraint) -> Json:
    if constraint.kind != "json":
        is_list = constraint.kind == "choice"
        source = msgspec.json.decode(constraint.source) if is_list else constraint.source
        return {"structured_outputs": {constraint.kind: source}}
    if (schema := msgspec.json.decode(constraint.source)) == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def _chat(prompt: ChatPrompt) -> Json:
    variables: Json = msgspec.json.decode(prompt.variables)
    body: Json = {"messages": list(map(_message, variables.pop("messages")))}
    if not variables.pop("add_generation_prompt"):
        body |= {"add_generation_prompt": False, "continue_final_message": prompt.continue_final_message}
    if effort := variables.pop("reasoning_effort", None):
        body["reasoning_effort"] = effort
        for implied in ("enable_thinking", "thinking"):
            if variables.get(implied) == (effort != "none"):
                del variables[implied]
    if variables:
        body["chat_template_kwargs"] = variables
    return body | (_tools(prompt.tools) if prompt.tools else {})


def _message(message: Json) -> Json:
    """Of the two names for its reasoning, `reasoning_content` stays."""
    sent = {name: value for name, value in message.items() if name != "reasoning"}
    for call in sent.get("tool_calls", ()):
        if not isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = msgspec.json.encode(arguments).decode()
    return sent


def _tools(use: ToolUse) -> Json:
    body: Json = {"tools": msgspec.Raw(use.definitions), "tool_choice": use.choice}
    named = [{"type": "function", "function": {"name": name}} for name in use.only]
    if len(named) == 1 and use.choice == "required" and not use.parallel:
        return body | {"tool_choice": named[0]}
    if named:
        body["tool_choice"] = {"type": "allowed_tools", "allowed_tools": {"mode": use.choice, "tools": named}}
    return body if use.parallel else body | {"parallel_tool_calls": False}
