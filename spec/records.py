"""The record of one request, and the files that hold records. docs/replay.md is the reference."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from greenroom.spec.conducting import AUTO

RECORD_VERSION = 1
RECORD_FILES = "records-*.jsonl"  # their names sort by age
REPLAY_PREFIX = "replay-"  # of the id of a request that runs a record again
EXAMPLES_PREFIX = "examples-"  # of one that embeds the operator's examples, which is no tenant's to read
MOST_RECORDS = 100_000  # in memory, where a search sorts them all

_ROOT_ID = re.compile(r"[a-z]+[-_][0-9a-f]{32}")
_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_TokenId = Annotated[int, Meta(ge=-(2**31), lt=2**31)]  # a request may have failed for its ids
Outcome = Literal["completed", "failed", "aborted"]


class _Part(msgspec.Struct, kw_only=True, omit_defaults=True):
    pass


class RecordedPrompt(_Part, kw_only=True):
    """It has one of the first four."""

    text: str | None = None
    token_ids: list[_TokenId] | None = None
    pair: tuple[str, str] | None = None
    chat: dict[str, Any] | None = None  # the template's variables, `messages` among them
    continue_final_message: bool = False
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: tuple[str, ...] = ()
    parallel_tool_calls: bool = True


class RecordedRequest(_Part, kw_only=True):
    prompts: Annotated[list[RecordedPrompt], Meta(min_length=1)]
    settings: dict[str, Any]  # fields of /v1/completions, with the seed and the model's defaults filled in
    max_tokens: _Count | None = None
    default_max_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None  # the most is "the model's"
    prewarm: bool = False
    is_salted: bool = False
    constraint: dict[str, Any] | None = None  # as `structured_outputs`


class Attempt(_Part, kw_only=True):
    engine: str
    numerics: str
    weights: str  # a digest of their content
    weight_version: str = ""
    from_token: int  # of the answer
    prefilled_by: str | None = None
    copied_from: str | None = None


class Answer(msgspec.Struct, kw_only=True):
    text: str = ""
    parts: list[tuple[str, str]] = []  # each a kind and a text, unless it is all plain text
    token_ids: list[int] = []
    logprobs: list[float | None] = []  # JSON has no infinity
    prompt_logprobs: list[float | None] = []
    vector: bytes | None = None
    finish_reason: str | None = None
    cache_hits: dict[str, int] = {}  # tokens, by where their KV was found
    attempts: list[Attempt] = []


class Stage(_Part, kw_only=True):
    name: str
    start_s: float  # since the record began
    end_s: float
    answer: int | None = None
    engine: str | None = None


class Summary(msgspec.Struct, kw_only=True):
    """The part of a record that lists show."""

    version: int
    id: str
    tenant: str
    model: str
    began: float  # Unix time
    seconds: float
    outcome: Outcome
    preview: str = ""  # the start of the last message
    first_token_s: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    remarks: dict[str, Any] = {}


class RequestRecord(Summary, kw_only=True):
    gateway: str = ""
    adapter: str = ""  # the id of its content, if the model is a LoRA adapter
    error: tuple[int, str] | None = None  # an HTTP status and a message
    prompt_digest: str = ""  # of the tokens that the prompts became
    request: RecordedRequest | None = None  # with the answers, left out of a record that is too large
    answers: list[Answer] = []
    timeline: list[Stage] = []

    @property
    def has_output(self) -> bool:
        return any(each.token_ids or each.text or each.parts or each.vector for each in self.answers)

    @property
    def answered_by(self) -> str:
        """For "auto", the model that it picked. Its pick depends on the session, which has moved on."""
        routing = self.remarks.get("routing")
        picked = routing.get("model") if isinstance(routing, dict) else None
        return picked if self.model == AUTO and isinstance(picked, str) else self.model


class Difference(msgspec.Struct):
    answer: int
    field: str  # of an Answer, or "outcome", or "answers" for their number
    position: int | None  # in a list
    recorded: Any
    replayed: Any


class Replay(msgspec.Struct):
    """What came of running a record again."""

    id: str
    replay_id: str
    identical: bool = True
    # How many the record has to compare:
    tokens: int = 0
    logprobs: int = 0
    vectors: int = 0
    error: tuple[int, str] | None = None  # with which it failed again
    difference: Difference | None = None
    causes: list[str] = []
    texts: tuple[str, str] | None = None  # of the answer that differs: as recorded, and as replayed


class _Versioned(msgspec.Struct):
    version: int


def root_id(id: str) -> str:
    """The id of the client's request. Those of the calls made for it begin with this."""
    return found[0] if (found := _ROOT_ID.match(id)) else id


def is_replays_salt(salt: str, request_id: str) -> bool:
    """Such a salt is no client's, so an upstream, which may refuse one, need not get it."""
    return salt == root_id(request_id)


def parse_record(line: bytes) -> RequestRecord:
    """Raises a ValueError that says why it is not one."""
    try:
        if (version := msgspec.json.decode(line, type=_Versioned).version) != RECORD_VERSION:
            raise ValueError(f"it has version {version}, and this Greenroom reads version {RECORD_VERSION}")
        return msgspec.json.decode(line, type=RequestRecord)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def record_lines(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each line of a file, or of a folder's files from the oldest on, after where it is."""
    for file in sorted(path.glob(RECORD_FILES)) if path.is_dir() else [path]:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line := line.strip():
                    yield f"{file}:{number}", line
