"""An answer on its way out: from a scheduler through the router to the tokenizer, and on to the gateway."""

from typing import Literal

from greenroom.spec.sampling import TokenScores
from greenroom.transport.messages.base import Message, Record
from greenroom.transport.messages.engine import CacheInfo
from greenroom.transport.messages.rollouts import Edition

FinishReason = Literal["stop", "length", "abort"]  # the last by an operator's pause


class Admitted(Record, frozen=True):
    """Comes with a sequence's first generated output."""

    cached_tokens: int
    queued_s: float
    brought: dict[str, int] | None = None  # tokens whose KV came for it: by tier, or from an "engine"


class Placed(Record, frozen=True):
    """One attempt at a sequence. The router adds it to the next output, which a later attempt may give."""

    engine: str
    numerics: str
    weights_key: bytes
    lender: str | None  # the engine that was asked for its prompt's KV
    is_disaggregated: bool  # and to compute that
    ago_s: float
    weight_version: str = ""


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
    placed: list[Placed] | None = None


class Verdict(Record, frozen=True):
    """On one sequence's draft in one step."""

    guesser: str  # as in a Draft, or "grammar"
    verified: int
    accepted: int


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
    verdicts: list[Verdict] = []
    foresight_hits: int = 0
    foresight_queries: int = 0
    tier_timeouts: int = 0
    unsaved_blocks: int = 0
    computed_tokens: int = 0  # of prompts, and of answers that are computed again
    transferred_tokens: int = 0  # that came from another engine
    failed_transfers: int = 0
    expired_leases: int = 0
    hisparse_lookups: int = 0
    hisparse_misses: int = 0
    # The router's:
    replays: int = 0
    disaggregated: int = 0
    # The engine's state, again:
    num_leases: int = 0  # loans that it has made or taken, and staging slots that they hold
    token_s: float = 0.0  # for a prompt's token, once that has been measured


class Outputs(Message, frozen=True):
    outputs: list[Output]
    stats: EngineStats
    scheduler: str = ""


class Lost(Message, frozen=True):
    """The router has given a sequence up."""

    sequence_id: int
    status: int
    message: str


class Availability(Message, frozen=True):
    """From the router, once an engine has been up. With no cache, every sequence is lost."""

    cache: CacheInfo | None
    has_engine: bool = True  # without one, sequences wait
    edition: Edition = Edition()


# Tokenizer to gateway


class ModelStatus(Message, frozen=True):
    """With no cache, the model is down and each of its requests is lost."""

    model: str
    cache: CacheInfo | None
    named_tokens: dict[str, str] = {}
    chat_template: str | None = None
    has_engine: bool = True
    edition: Edition = Edition()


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
    placed: list[Placed] | None = None

    def meaning(self) -> list[Part]:
        if self.parts is not None:
            return self.parts
        return [Part("text", self.text)] if self.text else []


class Deltas(Message, frozen=True):
    model: str
    deltas: list[Delta]
    stats: EngineStats
