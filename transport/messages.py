"""Every message that can cross between hosts, in the order in which a request meets them.

    gateway --Generate--> tokenizer --Submit--> router --Submit--> scheduler --Step--> worker
    gateway <--Deltas---- tokenizer <-Outputs-- router <-Outputs-- scheduler <-StepResult--

A request is what a client asks for. It becomes one sequence for each prompt and choice.
"""

from typing import Literal, NamedTuple

import msgspec

from greenroom.spec.block_layout import BlockLayout
from greenroom.spec.options import CPU_STEP_TOKENS
from greenroom.spec.sampling import SamplingParams, TokenScores

PROTOCOL_VERSION = 1

FinishReason = Literal["stop", "length"]


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A part of a message."""


class Message(msgspec.Struct, frozen=True, array_like=True, gc=False, tag=True):
    pass


# Gateway to tokenizer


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


Action = Literal["abort", "hold", "resume"]


class ControlRequest(Message, frozen=True):
    request_id: str
    action: Action


# Tokenizer to router, and router to scheduler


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


class ControlSequence(Message, frozen=True):
    sequence_id: int
    action: Action


# Between scheduler and worker


class CacheInfo(Record, frozen=True):
    num_blocks: int
    block_size: int
    dtype: str
    max_model_len: int
    model_key: bytes  # covers the weights' content and the numerics id
    default_step_tokens: int = CPU_STEP_TOKENS
    steps_in_flight: int = 1  # that the worker can take


class StagingInfo(Record, frozen=True):
    path: str
    name: str
    num_slots: int
    layout: BlockLayout

    @property
    def blocks_at_once(self) -> int:
        """In one read or write: about 16 MB, so that a deadline means the same for any model."""
        return max(1, (16 << 20) // self.layout.size)


class WorkerReady(Message, frozen=True):
    cache: CacheInfo
    staging: StagingInfo | None = None  # if there are tiers


class CompileGrammar(Message, frozen=True):
    number: int
    source: str


class GrammarCompiled(Message, frozen=True):
    number: int
    error: str | None


class ForgetGrammar(Message, frozen=True):
    number: int


class Admission(Record, frozen=True):
    """A sequence takes over a slot, with every token known so far."""

    slot: int
    token_ids: list[int]
    prompt_length: int
    sampling: SamplingParams
    grammar: int | None = None  # its number


class TableUpdate(Record, frozen=True):
    """Replaces a slot's block table in one cache group, from entry `first` on."""

    slot: int
    group: int
    first: int
    block_ids: list[int]


class Step(Message, frozen=True):
    """Carries only what the worker does not yet know. Steps run, and are answered, in order.

    A span may begin at the token that the step before is still to give.
    """

    number: int
    admissions: list[Admission]
    table_updates: list[TableUpdate]
    spans: list[tuple[int, int, int, int]]  # slot, first position, positions, output rows
    drafts: dict[int, list[int]] = {}  # by slot: guesses at the next tokens, which end its span


class StepResult(Message, frozen=True):
    number: int
    token_ids: list[int]  # one for each output row
    scores: dict[int, TokenScores]  # by output row
    model_s: float = 0.0
    since_last_s: float = 0.0  # from the end of the model's last step to the start of this one
    forced: dict[int, list[int]] = {}  # by slot: the next tokens, where its grammar leaves no choice
    errors: dict[int, str] = {}  # by slot: why its grammar could not go on


class MoveBlocks(Message, frozen=True):
    """Copies between cache blocks and staging slots, in its turn among the steps."""

    number: int
    blocks: list[int]
    slots: list[int]
    to_cache: bool


class BlocksMoved(Message, frozen=True):
    number: int


class EncodeStep(Message, frozen=True):
    """An encoder's step: whole sequences, of which nothing is kept."""

    sequences: list[tuple[list[int], int | None]]  # tokens, and Submit.second_segment


class EncodeResult(Message, frozen=True):
    vectors: list[bytes]  # little-endian float32: an embedding, or a classifier's outputs
    model_s: float


def verified(draft: list[int], sampled: list[int]) -> list[int]:
    """The sampled tokens that stand: each one that followed only right guesses."""
    right = 0
    while right < len(draft) and draft[right] == sampled[right]:
        right += 1
    return sampled[: right + 1]


# Between scheduler and offloader. A chain is the keys of a sequence's blocks, from its first on


class OpenTiers(Message, frozen=True):
    staging: StagingInfo
    model_key: bytes


class Fetch(Message, frozen=True):
    """Asks for these consecutive blocks in these slots, as far as the first that no tier gives."""

    number: int
    keys: list[bytes]
    slots: list[int]
    recompute_s: float | None  # for a block, once it has been measured


class Fetched(Message, frozen=True):
    number: int
    count: int


class Offer(Message, frozen=True):
    number: int
    chain: list[bytes]
    first: int  # the sequence has offered those before it already
    scope: Scope
    session: Session | None


class Wanted(Message, frozen=True):
    number: int
    first: int  # some tier lacks the chain from here on


class ChainLink(NamedTuple):
    key: bytes
    parent: bytes | None
    depth: int


class Store(Message, frozen=True):
    number: int
    links: list[ChainLink]
    slots: list[int]


class Stored(Message, frozen=True):
    """The slots are free again."""

    number: int


class TierChange(Message, frozen=True):
    tier: str
    stored: list[bytes]
    removed: list[bytes]


class TierReport(Message, frozen=True):
    """To the gateway, for its metrics."""

    model: str
    tier: str
    used_bytes: int | None
    counts: dict[str, float]  # since the last report


# Between scheduler and drafter


class DraftContext(Record, frozen=True):
    sequence_id: int
    scope: Scope
    num_generated: int
    greedy: bool
    token_ids: list[int]  # those that the drafter has not yet been sent


class Propose(Message, frozen=True):
    round: int
    streams: list[DraftContext]
    ended: list[DraftContext]
    min_confidence: float  # a token less likely than this would not repay its row


class Draft(Record, frozen=True):
    sequence_id: int
    token_ids: list[int]
    confidences: list[float]  # that each token, and all before it, are right


class Drafts(Message, frozen=True):
    round: int
    drafts: list[Draft]


# Scheduler to router, and router to tokenizer


class Admitted(Record, frozen=True):
    """Comes with a sequence's first generated output."""

    cached_tokens: int
    queued_s: float


class Output(Record, frozen=True):
    sequence_id: int
    first_index: int  # how many tokens were generated before these
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    scores: list[TokenScores] | None = None
    prompt_scores: list[TokenScores] | None = None  # of the next prompt tokens, from the second on
    admitted: Admitted | None = None
    vector: bytes | None = None  # an encoder's one output
    error: str | None = None  # its grammar is at fault, and it has ended


class EngineStats(Record, frozen=True):
    num_running: int
    num_waiting: int
    kv_usage: float
    # Since the last report:
    prefix_queries: int = 0
    prefix_hits: int = 0
    preemptions: int = 0
    steps: int = 0
    model_s: float = 0.0
    between_steps_s: float = 0.0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    tier_timeouts: int = 0
    unsaved_blocks: int = 0


class Outputs(Message, frozen=True):
    outputs: list[Output]
    stats: EngineStats


class Availability(Message, frozen=True):
    """Passed from the scheduler to the tokenizer. With no cache, every sequence is lost."""

    cache: CacheInfo | None


# Tokenizer to gateway


class ModelStatus(Message, frozen=True):
    """With no cache, the model is down and each of its requests is lost."""

    model: str
    cache: CacheInfo | None
    named_tokens: dict[str, str] = {}
    chat_template: str | None = None


DIGEST_BYTES = 8


class Fingerprint(Record, frozen=True):
    """Enough of a prompt to find where another differs. Its only text is the names of tools and variables."""

    num_tokens: int
    open_tokens: int  # the last ones, which may change when the prompt goes on
    block_size: int
    blocks: bytes  # a digest for each whole block
    switches: dict[str, bool | int | None]  # the request's fields that shape a prompt, by name
    instructions: bytes | None = None  # every chat has this digest, if only of no text
    messages: list[bytes] = []  # for each, digests of its reasoning, of its text, and of each call
    tools: list[tuple[str, bytes]] = []
    variables: dict[str, bytes] = {}  # those that the template reads
    has_effort: bool = False


class EncodedPrompt(Record, frozen=True):
    num_tokens: int
    token_ids: list[int] | None  # if asked for
    text: str | None  # if echoed
    token_strs: list[str] | None = None  # if asked for
    fingerprint: bytes | None = None  # as MessagePack: if asked for, of a sole prompt that can be cached


class Accepted(Message, frozen=True):
    request_id: str
    prompts: list[EncodedPrompt]


class Failed(Message, frozen=True):
    """Ends a request. Otherwise it ends with the last of its choices, or when it is aborted."""

    request_id: str
    status: int
    message: str
    param: str | None = None


class ScoredToken(Record, frozen=True):
    id: int
    piece: bytes
    logprob: float | None = None  # None for a prompt's first token
    rank: int | None = None
    alternatives: "tuple[ScoredToken, ...]" = ()


class Part(Record, frozen=True):
    """A piece of a chat answer. A `call` holds a tool's whole name, and its `arguments` follow in pieces."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


class Delta(Record, frozen=True):
    request_id: str
    index: int  # prompt * n + choice
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    logprobs: list[ScoredToken] | None = None
    prompt_logprobs: list[ScoredToken] | None = None
    admitted: Admitted | None = None
    parts: list[Part] | None = None  # what `text` means, unless it is all plain text. No part is empty
    reasoning_tokens: int = 0  # how many of `token_ids`
    vector: bytes | None = None

    def meaning(self) -> list[Part]:
        if self.parts is not None:
            return self.parts
        return [Part("text", self.text)] if self.text else []


class Deltas(Message, frozen=True):
    model: str
    deltas: list[Delta]
    stats: EngineStats


# Between the supervisor and the hosts

HostState = Literal["starting", "running", "restarting"]


class HostStatus(Record, frozen=True):
    incarnation: int
    state: HostState
    pid: int | None
    restarts: int


class Roster(Message, frozen=True):
    hosts: dict[str, HostStatus]


class Heartbeat(Message, frozen=True):
    host: str
    ready: bool
    progressing: bool


class Terminated(Message, frozen=True):
    """A host got SIGTERM. Only the supervisor knows whether the whole server is stopping."""

    host: str


class Drain(Message, frozen=True):
    pass


class Drained(Message, frozen=True):
    pass


WIRE_MESSAGES = tuple(Message.__subclasses__())
