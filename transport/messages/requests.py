"""A request on its way in: from the gateway to the tokenizer, and on through the router to a scheduler."""

from typing import Literal

from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages.base import Message, Record


class TextPrompt(Record, frozen=True, tag=True):
    text: str


class TokenPrompt(Record, frozen=True, tag=True):
    token_ids: list[int]


class PairPrompt(Record, frozen=True, tag=True):
    """A query and a document, for an encoder to score together."""

    first: str
    second: str


class ToolUse(Record, frozen=True):
    definitions: bytes  # as JSON: [{"type": "function", "function": {name, description, parameters, strict}}]
    choice: Literal["auto", "none", "required"] = "auto"
    only: tuple[str, ...] = ()  # the tools that may be called, if not all. The prompt still shows all
    parallel: bool = True


class ChatPrompt(Record, frozen=True, tag=True):
    variables: bytes  # the template's, as JSON, since a client's values need not fit in MessagePack
    continue_final_message: bool = False
    tools: ToolUse | None = None


Prompt = TextPrompt | TokenPrompt | PairPrompt | ChatPrompt


class Constraint(Record, frozen=True):
    """What the answer's text must be."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: str  # a JSON schema, a pattern, a JSON list of strings, or Lark or GBNF
    field: str  # what an error blames


class Scope(Record, frozen=True):
    """Whose request this is. Nothing remembered in one scope is used in another."""

    tenant: str = ""
    salt: str = ""
    adapter: str = ""  # the id of a LoRA adapter's content


class Session(Record, frozen=True):
    """Asks that a sequence's blocks be kept for the next request with this key, in this scope."""

    key: str
    ttl_s: float | None = None  # or the server's


class Outline(Record, frozen=True):
    """Asks for the prompt's `Fingerprint`, and says what the prompt alone does not show of the request."""

    is_response: bool = False  # so a later request may name it by its id
    # If the first message joins several texts, where each lies in it. The first is the instructions.
    system_spans: tuple[tuple[int, int], ...] = ()


class TextOptions(Record, frozen=True):
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_token_strs: bool = False
    skip_special_tokens: bool = True
    stop: tuple[str, ...] = ()
    include_stop_str_in_output: bool = False


class Wishes(Record, frozen=True):
    """What a virtual model must know of the HTTP request."""

    session: str = ""  # from `x-session-id`
    has_own_seed: bool = False
    reads_cache: bool = True  # the semantic one
    writes_cache: bool = True


class Generate(Message, frozen=True):
    """The one internal request, which every API dialect translates to."""

    request_id: str
    prompts: list[Prompt]
    n: int  # answers for each prompt. With none, the prompts are only encoded, and may exceed the context
    sampling: SamplingParams
    text: TextOptions
    max_tokens: int | None  # refused if the context has no room for it
    default_max_tokens: int | None  # used without `max_tokens`, as far as there is room
    ignore_eos: bool = False
    priority: int = 0
    scope: Scope = Scope()
    constraint: Constraint | None = None
    trace: str = ""  # a W3C traceparent, if the request is traced
    session: Session | None = None
    prewarm: bool = False  # the prompt is made as for an answer, and computed, but gets none
    outline: Outline | None = None
    wishes: Wishes | None = None


Action = Literal["abort", "hold", "resume"]


class ControlRequest(Message, frozen=True):
    request_id: str
    action: Action


class Source(Record, frozen=True):
    """Another engine, from which to borrow the blocks that a sequence lacks of its first `num_blocks`."""

    scheduler: str
    num_blocks: int
    computes: bool  # those that it lacks too


class Submit(Message, frozen=True):
    sequence_id: int
    token_ids: list[int]
    sampling: SamplingParams
    max_tokens: int
    priority: int = 0
    scope: Scope = Scope()
    grammar: str | None = None  # in llguidance's Lark
    second_segment: int | None = None  # where the second text of a pair begins
    trace: str = ""
    session: Session | None = None
    # The router's, for an engine:
    num_generated: int = 0  # of `token_ids`, by earlier attempts
    num_scored: int = 0  # prompt tokens whose scores they gave
    source: Source | None = None
    tokenizer: str = ""  # for the router: who sent it, unless that is the first gateway's


class Attach(Message, frozen=True):
    """A tokenizer tells its router that it is there, since it may be on a node that joined."""

    tokenizer: str


class ControlSequence(Message, frozen=True):
    sequence_id: int
    action: Action
