"""What happens to one request, gathered as it happens, and the record that this makes."""

import hashlib
import itertools
import math
import time
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from greenroom.gateway.exchange import Exchange
from greenroom.gateway.records.requests import preview, recorded, with_evidence
from greenroom.spec.errors import RequestError
from greenroom.spec.records import RECORD_VERSION, Answer, Attempt, RequestRecord, Stage
from greenroom.transport.messages import Admitted, Delta, EncodedPrompt, Part, Placed, ScoredToken

_DIGEST_BYTES = 8


def prompt_digest(prompts: list[EncodedPrompt]) -> str:
    tokens = [prompt.token_ids for prompt in prompts]
    if not any(tokens):
        return ""
    return hashlib.blake2b(msgspec.json.encode(tokens), digest_size=_DIGEST_BYTES).hexdigest()


def _logprobs(tokens: list[ScoredToken] | None) -> Iterable[float | None]:
    values = (token.logprob for token in tokens or ())
    return (value if value is not None and math.isfinite(value) else None for value in values)


def _cache_hits(admitted: Admitted) -> dict[str, int]:
    """A tier's blocks count as cached once they are in the pool. Another engine's do not."""
    brought = admitted.brought or {}
    device = admitted.cached_tokens - sum(tokens for place, tokens in brought.items() if place != "engine")
    return ({"device": device} if device > 0 else {}) | brought


def _joined(pieces: list[Part]) -> list[tuple[str, str]]:
    """The same however the stream was cut into chunks. An upstream's reasoning and calls are only here."""
    if all(piece.kind == "text" for piece in pieces):
        return []
    parts: list[tuple[str, str]] = []
    for kind, run in itertools.groupby(pieces, key=lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        parts += [(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return parts


class Strand:
    """One answer, and its stages, each of which begins where the one before ended."""

    def __init__(self, index: int, start_s: float) -> None:
        self.stages: list[Stage] = []
        self.heard_s = start_s
        self._index = index
        self._answer = Answer()
        self._texts: list[str] = []
        self._parts: list[Part] = []
        self._reached_s = self._placed_s = start_s
        self._is_decoding = False

    def add(self, delta: Delta, now_s: float) -> None:
        answer = self._answer
        for placed in delta.placed or ():
            self._place(placed, now_s - placed.ago_s)
        if delta.admitted:
            answer.cache_hits = _cache_hits(delta.admitted)
            self._stage("queue", min(now_s, self._placed_s + delta.admitted.queued_s))
        if not self._is_decoding and (delta.admitted or delta.token_ids):
            self._stage("recompute" if answer.token_ids else "prefill", now_s)
            self._is_decoding = True
        self.heard_s = now_s
        self._texts.append(delta.text)
        self._parts += delta.meaning()
        answer.token_ids += delta.token_ids
        answer.logprobs += _logprobs(delta.logprobs)
        answer.prompt_logprobs += _logprobs(delta.prompt_logprobs)
        answer.vector = delta.vector or answer.vector
        if delta.finish_reason != "abort":  # what an operator cut off has not finished
            answer.finish_reason = delta.finish_reason

    def end(self, now_s: float) -> Answer:
        if not self._answer.finish_reason and not self._is_decoding:
            self._stage("wait", now_s)
        self._end_decoding()
        return replace(self._answer, text="".join(self._texts), parts=_joined(self._parts))

    def _place(self, placed: Placed, at_s: float) -> None:
        if attempts := self._answer.attempts:
            self._end_decoding()
            self._stage(
                "failover" if attempts[-1].weight_version == placed.weight_version else "update", at_s
            )
        self._placed_s = at_s
        self._answer.attempts.append(
            Attempt(
                engine=placed.engine,
                numerics=placed.numerics,
                weights=placed.weights_key[:_DIGEST_BYTES].hex(),
                weight_version=placed.weight_version,
                from_token=len(self._answer.token_ids),
                prefilled_by=placed.lender if placed.is_disaggregated else None,
                copied_from=None if placed.is_disaggregated else placed.lender,
            )
        )

    def _end_decoding(self) -> None:
        if self._is_decoding and self.heard_s > self._reached_s:
            self._stage("decode", self.heard_s)
        self._is_decoding = False

    def _stage(self, name: str, end_s: float) -> None:
        start_s, self._reached_s = self._reached_s, max(end_s, self._reached_s)
        last = self._answer.attempts[-1] if self._answer.attempts else None
        engine = ((name == "prefill" and last.prefilled_by) or last.engine) if last else None
        start_s, end_s = round(start_s, 6), round(self._reached_s, 6)
        self.stages.append(Stage(name=name, start_s=start_s, end_s=end_s, answer=self._index, engine=engine))


class Transcript:
    """An exchange's `Witness`. It asks for more than the client did, and keeps that from the handler."""

    def __init__(self, exchange: Exchange) -> None:
        self.request = with_evidence(exchange.request)
        self._exchange = exchange
        self._began = time.time()
        self._digest = ""
        self._encoded_s: float | None = None
        self._first_token_s: float | None = None
        self._strands: dict[int, Strand] = {}

    def accepted(self, prompts: list[EncodedPrompt]) -> list[EncodedPrompt]:
        self._digest, self._encoded_s = prompt_digest(prompts), time.monotonic() - self._exchange.began
        if self._exchange.request.text.return_token_ids:
            return prompts
        return [replace(prompt, token_ids=None) for prompt in prompts]

    def heard(self, delta: Delta, now: float) -> Delta:
        now_s = now - self._exchange.began
        if not self._strands:
            # With a grammar, the tokenizer says that it has encoded the prompt only once there is a token.
            placed_s = now_s - (delta.placed[0].ago_s if delta.placed else 0.0)
            self._encoded_s = max(0.0, min(self._encoded_s or 0.0, placed_s))
        if delta.index not in self._strands:
            self._strands[delta.index] = Strand(delta.index, self._encoded_s or 0.0)
        if self._first_token_s is None and delta.token_ids:
            self._first_token_s = round(now_s, 6)
        self._strands[delta.index].add(delta, now_s)
        return replace(delta, logprobs=None) if self._exchange.request.sampling.logprobs is None else delta

    def record(self, gateway: str, error: RequestError | None) -> RequestRecord:
        exchange, request = self._exchange, recorded(self._exchange.request)
        end_s = time.monotonic() - exchange.began
        if not exchange.num_open:  # the rest was the client's reading
            end_s = max((strand.heard_s for strand in self._strands.values()), default=end_s)
        encoded_s = end_s if self._encoded_s is None else self._encoded_s
        count = len(request.prompts) * exchange.request.n if exchange.prompts else 0
        strands = [self._strands.get(index) or Strand(index, encoded_s) for index in range(count)]
        answers = [strand.end(end_s) for strand in strands]
        is_whole = not exchange.num_open and all(answer.finish_reason for answer in answers)
        first = "conduct" if exchange.model.is_virtual else "encode"
        timeline = [Stage(name=first, start_s=0.0, end_s=round(encoded_s, 6))]
        return RequestRecord(
            version=RECORD_VERSION,
            id=exchange.request.request_id,
            tenant=exchange.tenant.name,
            model=exchange.model.names[0],
            began=self._began,
            seconds=round(end_s, 6),
            outcome="failed" if error else "completed" if is_whole else "aborted",
            preview=preview(request.prompts[0]),
            first_token_s=self._first_token_s,
            prompt_tokens=exchange.prompt_tokens,
            cached_tokens=exchange.cached_tokens,
            completion_tokens=exchange.completion_tokens,
            remarks=exchange.remarks,
            gateway=gateway,
            adapter=exchange.model.adapter,
            error=(error.status, error.message) if error else None,
            prompt_digest=self._digest,
            request=request,
            answers=answers,
            timeline=timeline + [stage for strand in strands for stage in strand.stages],
        )
