"""From an OpenAI-compatible stream to deltas. Whatever is malformed raises ValueError."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from greenroom.transport.messages import Delta, FinishReason, Part, ScoredToken, Usage

MAX_EVENT_BYTES = 4 << 20
_NO_ID = -1  # an upstream does not say
Count = Annotated[int, Meta(ge=0, lt=2**31)]


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    index: Count | None = None
    id: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Score(msgspec.Struct):
    token: str
    logprob: float
    piece: list[Annotated[int, Meta(ge=0, le=255)]] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: "list[_Score] | None" = None

    def scored(self) -> ScoredToken:
        piece = self.token.encode() if self.piece is None else bytes(self.piece)
        return ScoredToken(
            _NO_ID, piece, self.logprob, None, tuple(map(_Score.scored, self.top_logprobs or ()))
        )


class _Scores(msgspec.Struct):
    content: list[_Score] | None = None


class _Choice(msgspec.Struct):
    index: Count = 0
    delta: _Message | None = None
    text: str | None = None
    logprobs: _Scores | None = None
    finish_reason: str | None = None
    stop_reason: str | Count | None = None


class _Details(msgspec.Struct):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class StreamError(Exception):
    """The upstream itself reported a failure, in the middle of its answer."""


@dataclass
class _Answer:
    """Parts cannot interleave as an upstream's calls may. So the first call streams, and the rest waits."""

    calls: dict[object, tuple[list[str], list[str]]] = field(default_factory=dict)  # names and arguments
    streamed: object = None  # the key of that call
    waiting: list[Part] = field(default_factory=list)  # text that came after it began
    end: tuple[FinishReason, str | int | None] | None = None

    def parts(self, message: _Message) -> list[Part]:
        reasoning = Part("reasoning", message.reasoning or message.reasoning_content or "")
        parts = [p for p in (reasoning, Part("text", message.content or message.refusal or "")) if p.text]
        if self.streamed is not None:
            self.waiting += parts
            parts = []
        for call in message.tool_calls or ():
            key = call.index if call.index is not None else call.id or next(reversed(self.calls), 0)
            name, arguments = self.calls.setdefault(key, ([], []))
            function = call.function or _Function()
            name.append(function.name or "")
            if not function.arguments:
                continue
            if self.streamed is None and len(self.calls) == 1:
                self.streamed = key
                parts.append(_call(name))
            if key == self.streamed:
                parts.append(Part("arguments", function.arguments))
            else:
                arguments.append(function.arguments)
        return parts

    def rest(self) -> list[Part]:
        parts = []
        for key, (name, arguments) in self.calls.items():
            if key != self.streamed:
                parts += [_call(name), Part("arguments", "".join(arguments) or "{}")]
        return parts + self.waiting


def _call(name: list[str]) -> Part:
    if not any(name):
        raise ValueError("a tool call has no name")
    return Part("call", "".join(name))


class ChunkReader:
    def __init__(self, num_choices: int) -> None:
        self.usage = Usage()
        self.is_done = False
        self._answers = [_Answer() for _ in range(num_choices)]
        self._unread = bytearray()  # a line that has not ended
        self._data = bytearray()  # of the event so far

    def feed(self, data: bytes) -> list[Delta]:
        self._unread += data
        lines: list[bytearray] = []
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
        deltas = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:]
            elif self._data and not line.strip():
                deltas += self._event(bytes(self._data).strip())
                self._data.clear()
        if len(self._unread) + len(self._data) > MAX_EVENT_BYTES:
            raise ValueError(f"an event has more than {MAX_EVENT_BYTES} bytes")
        return deltas

    def finish(self) -> list[Delta]:
        """The choices' ends wait for this, since the usage comes after them."""
        deltas = self.feed(b"\n\n")
        for index, answer in enumerate(self._answers):
            if answer.end is None:
                raise ValueError("the stream ended before its answer did")
            deltas.append(_delta(index, answer.rest(), None, *answer.end))
        return deltas

    def _event(self, data: bytes) -> list[Delta]:
        self.is_done |= data == b"[DONE]"
        if self.is_done or not data:
            return []
        try:
            chunk = msgspec.json.decode(data, type=_Chunk)
        except (msgspec.DecodeError, RecursionError):
            raise ValueError("an event is not a completion's chunk") from None
        if chunk.error:
            raise StreamError
        if usage := chunk.usage:
            cached = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
            reasoning = (usage.completion_tokens_details or _Details()).reasoning_tokens or 0
            self.usage = Usage(
                usage.prompt_tokens, min(cached, usage.prompt_tokens), usage.completion_tokens, reasoning
            )
        return [delta for delta in map(self._advance, chunk.choices or ()) if delta.parts or delta.logprobs]

    def _advance(self, choice: _Choice) -> Delta:
        if choice.index >= len(self._answers):
            raise ValueError("it has a choice that was not asked for")
        answer = self._answers[choice.index]
        if choice.finish_reason in ("error", "abort"):
            raise StreamError
        if choice.finish_reason:
            is_cut = choice.finish_reason in ("length", "content_filter")
            answer.end = "length" if is_cut else "stop", choice.stop_reason
        scores = [each.scored() for each in choice.logprobs.content or ()] if choice.logprobs else None
        return _delta(choice.index, answer.parts(choice.delta or _Message(choice.text)), scores)


def _delta(
    index: int,
    parts: list[Part],
    scores: list[ScoredToken] | None,
    finish: FinishReason | None = None,
    stop: str | int | None = None,
) -> Delta:
    text = "".join(part.text for part in parts if part.kind == "text")
    return Delta("", index, text, [], finish, stop, scores, parts=parts)
