"""The bodies of /v1/completions and /v1/chat/completions. The other chat dialects translate to ChatBody."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from greenroom.gateway.bodies import Body, Count, Int32, Strict
from greenroom.gateway.sessions.fields import CacheKey, CacheRetention, LooseCacheOptions
from greenroom.spec.sampling import MAX_ALTERNATIVES

MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_MESSAGES = 16384
MAX_TOOLS = 1024

Alternatives = Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1024)]
ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$(?!\n)")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Schema = dict[str, Any]

# These say nothing about the answer.
OPENAI_METADATA = frozenset({"user", "metadata", "service_tier", "safety_identifier", "request_id"})


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # harmless


class JsonSchema(Strict):
    schema: Schema | None = None
    # Harmless: the schema is always enforced, and the model is not shown it.
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Strict):
    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None


class SamplingBody(Body, kw_only=True):
    harmless: ClassVar = OPENAI_METADATA | {"store"}
    idle: ClassVar = {
        "modalities": (["text"],),
        "suffix": ("",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "spaces_between_special_tokens": (True,),
        "verbosity": ("medium",),
    }
    retired: ClassVar = {
        "functions": "tools",
        "function_call": "tool_choice",
        "guided_json": "structured_outputs.json",
        "guided_regex": "structured_outputs.regex",
        "guided_choice": "structured_outputs.choice",
        "guided_grammar": "structured_outputs.grammar",
    }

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
    prompt_cache_key: CacheKey = None
    prompt_cache_retention: CacheRetention = None
    prompt_cache_options: LooseCacheOptions = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None


class CompletionBody(SamplingBody, kw_only=True):
    prompt: str | list[Int32 | str | list[Int32]]
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class ContentPart(Strict):
    type: Literal["text"]
    text: str
    cache_control: Any = None  # harmless: every prefix is cached


class CalledFunction(Strict):
    name: str
    arguments: str | dict[str, Any] | None = None
    parsed_arguments: Any = None  # harmless: the SDK's own reading of `arguments`


class ToolCall(Strict):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None
    index: int | None = None  # harmless: left by a client that merged a stream


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None  # stands for the content
    # Harmless: clients send back the message that they were given.
    annotations: Any = None
    parsed: Any = None
    cache_control: Any = None
    provider_specific_fields: Any = None
    audio: None = None
    function_call: None = None


class Function(Strict):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Strict):
    function: Function
    type: Literal["function"] = "function"
    cache_control: Any = None  # harmless


class FunctionName(Strict):
    name: str


class NamedTool(Strict, tag="function"):
    function: FunctionName


class ToolSubset(Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Meta(min_length=1, max_length=MAX_TOOLS)]


class AllowedTools(Strict, tag="allowed_tools"):
    allowed_tools: ToolSubset


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class ChatBody(SamplingBody, kw_only=True):
    messages: Messages
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_special_tokens: bool = False  # the template writes its own
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
