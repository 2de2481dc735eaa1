"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from greenroom.gateway.bodies import Body, Count, Int32, Strict
from greenroom.gateway.errors import Json
from greenroom.gateway.openai.requests import MAX_MESSAGES, MAX_TOOLS, Schema, Stop, ToolName
from greenroom.gateway.sessions.fields import CacheKey, CacheRetention, LooseCacheOptions


class Cacheable(Strict, kw_only=True):
    cache_control: Any = None  # harmless: every prefix is cached


class Text(Cacheable, tag="text"):
    text: str
    # Harmless: clients send back what they were given.
    citations: Any = None
    parsed_output: Any = None


class Thinking(Cacheable, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinking(Cacheable, tag="redacted_thinking"):
    data: str  # which only Anthropic can read


class ToolUse(Cacheable, tag="tool_use"):
    id: str
    name: str
    input: Json
    caller: Any = None  # harmless
    toolset_name: None = None


class ToolReference(Cacheable, tag="tool_reference"):
    """A tool that the client's own search found. The model has its definition already."""

    text: str = msgspec.field(name="tool_name")


class ToolResult(Cacheable, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | ToolReference] | None = None
    is_error: bool | None = None


ContentBlock = Text | Thinking | RedactedThinking | ToolUse | ToolResult


class Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class Tool(Cacheable):
    name: ToolName
    input_schema: Schema
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None
    input_examples: list[Json] | None = None
    allowed_callers: list[Literal["direct"]] | None = None
    defer_loading: bool | None = None  # there is no tool search, so every tool is shown from the start
    eager_input_streaming: bool | None = None  # harmless: input is always streamed as it comes


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountBody(Body, kw_only=True):
    """Everything that decides the prompt."""

    harmless: ClassVar = frozenset(
        {
            "metadata",
            "cache_control",
            "service_tier",
            "speed",
            "inference_geo",
            "diagnostics",
            "user_profile_id",
            "workspace_id",
        }
    )
    idle: ClassVar[Mapping[str, tuple[object, ...]]] = {"mcp_servers": ([],)}
    retired: ClassVar = {"max_tokens_to_sample": "max_tokens", "prompt": "messages", "stop": "stop_sequences"}

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str | None = None
    system: str | list[Text] = ""
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)] = []  # each a Tool, or one of Anthropic's own
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    context_management: Json | None = None  # the answer reports that no edit was applied
    chat_template_kwargs: dict[str, Any] = {}


class MessagesBody(CountBody, kw_only=True):
    """Nothing checks the sampling fields again, so they have ChatBody's bounds."""

    max_tokens: Count
    stream: bool = False
    stop_sequences: Annotated[list[Stop], Meta(max_length=256)] = []
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    seed: int | None = None
    priority: Int32 = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    prompt_cache_key: CacheKey = None
    prompt_cache_retention: CacheRetention = None
    prompt_cache_options: LooseCacheOptions = None
