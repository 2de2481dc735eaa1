"""The bodies of /v1/completions and /v1/chat/completions. A null field is the same as an absent one."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from greenroom.spec.errors import RequestError

MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_MESSAGES = 16384
MAX_LOGPROBS = 20

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Int32 = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1024)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    best_of: int | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Int32, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=256)] = []
    stop_token_ids: Annotated[list[Int32], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    echo: bool = False
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    priority: Int32 = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""


class CompletionBody(Body, kw_only=True):
    prompt: str | list[Int32 | str | list[Int32]]
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class ContentPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_special_tokens: bool = False  # the template writes its own
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


# These say nothing about the answer.
_METADATA = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
    "request_id",
}
# These are refused like any unknown field, unless they have a value that asks for nothing.
_IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
    "use_beam_search": (False,),
}

AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(data: bytes, kind: type[AnyBody]) -> AnyBody:
    try:
        raw = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"The body is not a JSON object: {error}") from None
    given = {name: value for name, value in raw.items() if value is not None}
    for name in given.keys() - kind.__struct_fields__ - _METADATA:
        if given[name] not in _IDLE_VALUES.get(name, ()):
            raise RequestError(f"`{name[:100]}` is not supported.", name[:100])
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).rpartition(" - at ")
        if field := re.search(r"\$\.((\w+)[^`]*)", place):
            raise RequestError(f"`{field[1]}` is not valid: {problem[:200]}.", field[2]) from None
        missing = re.search(r"`(\w+)`", place)
        raise RequestError(f"{place}.", missing[1] if missing else None) from None
