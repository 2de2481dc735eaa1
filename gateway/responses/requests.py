"""The body of /v1/responses, and the items and tools inside it."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from greenroom.gateway.bodies import Body, Count, Int32, Strict
from greenroom.gateway.errors import Json
from greenroom.gateway.openai.requests import (
    MAX_MESSAGES,
    MAX_TOOLS,
    OPENAI_METADATA,
    Alternatives,
    Effort,
    Penalty,
    SamplingBody,
    Schema,
    Stop,
    StructuredOutputs,
    ToolName,
)
from greenroom.gateway.sessions.fields import CacheKey, CacheRetention

# Input items


class InputText(Strict, tag="input_text"):
    text: str
    prompt_cache_breakpoint: Any = None  # harmless: every prefix is cached


class OutputText(Strict, tag="output_text"):
    text: str
    # Harmless: clients send back what they were given.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


class Refusal(Strict, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class ReasoningText(Strict):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


Content = str | list[InputText | OutputText | Refusal]


class Item(Strict, kw_only=True):
    # Harmless.
    id: str | None = None
    status: str | None = None


class MessageItem(Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    phase: str | None = None  # harmless


class ReasoningItem(Item, tag="reasoning"):
    content: list[ReasoningText] = []
    summary: list[ReasoningText] = []
    encrypted_content: str | None = None  # another server's, which only that one can read


class CallItem(Item, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None
    caller: Any = None  # harmless


class FunctionCall(CallItem, tag="function_call"):
    arguments: str
    parsed_arguments: Any = None  # harmless: the SDK's own reading of `arguments`


class CustomCall(CallItem, tag="custom_tool_call"):
    input: str


class FunctionOutput(Item, tag="function_call_output"):
    call_id: str
    output: Content
    name: str | None = None
    namespace: str | None = None
    caller: Any = None  # harmless


class CustomOutput(FunctionOutput, tag="custom_tool_call_output"):
    pass


class McpToolList(Item, tag="mcp_list_tools"):
    server_label: str
    tools: Any = None  # never read: the tools are always the server's own
    error: str | None = None


class McpUse(Item, kw_only=True):
    id: str
    server_label: str
    name: str
    arguments: str


class McpCall(McpUse, tag="mcp_call"):
    approval_request_id: str | None = None
    output: str | None = None
    error: str | Json | None = None


class McpApprovalRequest(McpUse, tag="mcp_approval_request"):
    pass


class McpApprovalResponse(Item, tag="mcp_approval_response"):
    approval_request_id: str
    approve: bool
    reason: str | None = None


McpItem = McpToolList | McpCall | McpApprovalRequest | McpApprovalResponse
InputItem = MessageItem | ReasoningItem | FunctionCall | CustomCall | FunctionOutput | CustomOutput | McpItem


# Tools


class ClientTool(Strict, kw_only=True):
    name: ToolName
    description: str | None = None
    allowed_callers: list[Literal["direct"]] | None = None
    defer_loading: bool | None = None  # there is no tool search, so every tool is shown from the start


class FunctionTool(ClientTool, tag="function"):
    parameters: Schema | None = None
    strict: bool | None = None
    output_schema: Schema | None = None  # harmless: it describes what the client will send


class FreeText(Strict, tag="text"):
    pass


class Grammar(Strict, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(ClientTool, tag="custom"):
    format: FreeText | Grammar | None = None


class Namespace(Strict, tag="namespace"):
    name: ToolName
    tools: Annotated[list[FunctionTool | CustomTool], Meta(max_length=MAX_TOOLS)]
    description: str | None = None


class ToolFilter(Strict):
    tool_names: list[str] | None = None
    read_only: bool | None = None


class ApprovalFilter(Strict):
    always: ToolFilter | None = None
    never: ToolFilter | None = None


class McpTool(Strict, tag="mcp"):
    server_label: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$(?!\n)")]
    server_url: str | None = None
    server_description: Annotated[str, Meta(max_length=4096)] | None = None
    allowed_tools: list[str] | ToolFilter | None = None
    require_approval: Literal["always", "never"] | ApprovalFilter = "always"
    allowed_callers: list[Literal["direct"]] | None = None
    defer_loading: bool | None = None
    headers: dict[str, str] | None = None  # only if empty


class ChosenMcpTool(Strict, tag="mcp"):
    server_label: str
    name: str | None = None


class ChosenTool(Strict):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ToolSubset(Strict, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Json], Meta(min_length=1, max_length=MAX_TOOLS)]


# The body


class TextFormat(Strict, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: Schema | None = None
    # Harmless: the schema is always enforced, and the model is not shown it.
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextConfig(Strict):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Strict):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    # Harmless: the reasoning is given in full.
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


class CacheOptions(Strict):
    prewarm: bool | None = None
    comparison_response_id: str | None = None
    diagnose: bool | None = None
    ttl: str | None = None
    mode: str | None = None  # harmless: every prefix is cached


LOGPROBS = "message.output_text.logprobs"
Includable = Literal[
    "message.output_text.logprobs",
    # No answer has these to include.
    "reasoning.encrypted_content",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "message.input_image.image_url",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
]


class SharedWithChat(Body, kw_only=True):
    """The fields that go to ChatBody as they are. Nothing checks them again, so they have its bounds."""

    parallel_tool_calls: bool = True
    top_logprobs: Alternatives = 0
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Int32, Annotated[float, Meta(ge=-100, le=100)]] = {}
    min_tokens: Count = 0
    stop: Stop | Annotated[list[Stop], Meta(max_length=256)] = []
    stop_token_ids: Annotated[list[Int32], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    priority: Int32 = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    prompt_cache_key: CacheKey = None
    prompt_cache_retention: CacheRetention = None
    structured_outputs: StructuredOutputs | None = None
    chat_template_kwargs: dict[str, Any] = {}


class ResponseBody(SharedWithChat, kw_only=True):
    harmless: ClassVar = OPENAI_METADATA | {"client_metadata", "stream_options"}
    idle: ClassVar = {"background": (False,), "truncation": ("disabled",), "context_management": ([],)}
    retired: ClassVar = {
        **{name: new for name, new in SamplingBody.retired.items() if name.startswith("guided_")},
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "max_completion_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
        "conversation": "previous_response_id",
    }

    model: str | None = None
    input: str | Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] = []  # each an InputItem
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    max_tool_calls: Count | None = None  # to MCP tools
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"  # or a ChosenTool or ToolSubset
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    include: list[Includable] = []
    prompt_cache_options: CacheOptions = msgspec.field(default_factory=CacheOptions)
    metadata: dict[str, str] = {}
