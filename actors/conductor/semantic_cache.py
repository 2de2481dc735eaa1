"""Answers that are given again to a question that means the same. See docs/semantic-cache.md."""

import re
from dataclasses import dataclass, field

import msgspec
import numpy as np
from blake3 import blake3
from msgspec.structs import replace

from greenroom.actors.conductor.embeddings import Vectors, cosines, embed_question
from greenroom.actors.conductor.job import Job
from greenroom.spec import clock
from greenroom.spec.conducting import SemanticCacheSpec
from greenroom.spec.shelf import Shelf
from greenroom.transport.messages import ChatPrompt, Delta, Generate, Progress, Usage, Wishes

MOST_COMPARED = 2048  # of a context's newest entries, since streams wait meanwhile
_ENTRY_BYTES = 1024  # at least what an entry takes besides its answer and vector
_MOST_SHARE = 0.1  # of the cache, for one answer
# Encoders barely tell 12 + 3 from 12 - 8, or (a + b) * c from a + b * c. A word's hyphen is no sign.
_FIGURES = re.compile(
    r"\.?\d+(?:[.,]\d+)*!?|!=|[+*/^%=<>()#&|\u00b1\u00d7\u00f7\u2200-\u22ff]|(?<![^\W\d])-|-(?![^\W\d])"
)


class Answer(msgspec.Struct):
    source_id: str
    deltas: list[Delta] = []
    usage: Usage = Usage()
    remarks: bytes | None = None


@dataclass(eq=False)
class Entry:
    context: bytes
    vector: Vectors | None
    stored_at: float
    answer: bytes  # stays encoded, so that its size is known


@dataclass
class Context:
    """The entries whose requests differ only in their questions."""

    entries: dict[Entry, None] = field(default_factory=dict)  # oldest first
    stacked: tuple[list[Entry], Vectors] | None = None  # until the entries change

    def nearest(self, vector: Vectors) -> tuple[Entry, float]:
        if self.stacked is None:
            newest = list(self.entries)[-MOST_COMPARED:]
            self.stacked = newest, np.stack([each.vector for each in newest if each.vector is not None])
        entries, rows = self.stacked
        best = int((similarities := cosines(rows, vector)).argmax())
        return entries[best], float(similarities[best])


def _is_cacheable(job: Job) -> bool:
    """Not if it asks about its own prompt, which another wording would not give back."""
    request, conversation = job.request, job.conversation
    if not conversation.awaits_answer or conversation.in_tool_loop:
        return False
    return not (
        request.prewarm or request.text.return_token_ids or request.sampling.prompt_logprobs is not None
    )


def _context(job: Job, target: str, versions: list[str | None], figures: list[str]) -> bytes:
    """Covers every field of the request but those named here, so a new one keeps answers apart by itself."""
    request, conversation = job.request, job.conversation
    [prompt], (*history, last) = request.prompts, conversation.messages
    assert isinstance(prompt, ChatPrompt)
    seed = request.sampling.seed if request.wishes and request.wishes.has_own_seed else None
    rest = replace(
        request,
        request_id="",
        prompts=[replace(prompt, variables=b"")],
        sampling=replace(request.sampling, seed=0),
        priority=0,
        trace="",
        session=None,
        outline=None,
        wishes=None,
    )
    # As it would be had it come from another host, where a whole number in a float's field becomes a float.
    rest = msgspec.msgpack.decode(msgspec.msgpack.encode(rest), type=Generate)
    chat = conversation.variables, history, last | {"content": figures}
    return blake3(msgspec.json.encode((job.order.model, target, versions, seed, rest, chat))).digest()


class SemanticCache:
    def __init__(self, spec: SemanticCacheSpec) -> None:
        self._spec = spec
        self._capacity = int(spec.size_mb * 1e6)
        self._shelf: Shelf[bytes, Entry] = Shelf(most_bytes=self._capacity, on_drop=self._forget)
        self._contexts: dict[bytes, Context] = {}

    def covers(self, job: Job) -> bool:
        wishes = job.request.wishes or Wishes()
        is_named = self._spec.models is None or job.order.model in self._spec.models
        return is_named and (wishes.reads_cache or wishes.writes_cache) and _is_cacheable(job)

    async def answer(self, job: Job, target: str, models: tuple[str, ...]) -> bool:
        """Or else arranges to keep the answer that the `target` is about to give with these `models`."""
        spec, wishes, question = self._spec, job.request.wishes or Wishes(), job.conversation.question
        versions = [job.order.versions.get(name) for name in (spec.encoder, *models)]
        # A longer one is not truncated, since questions that differ only at their ends would look alike.
        is_short = len(question) <= spec.max_characters
        context = _context(job, target, versions, _FIGURES.findall(question) if is_short else [])
        key = blake3(context + question.encode()).digest()
        self.expire()
        if wishes.reads_cache and (entry := self._shelf.get(job.request.scope.tenant, key)):
            await self._give(job, entry, 1.0)
            return True
        vector = None
        if is_short:
            embedded = await embed_question(job, spec.encoder, "cache", None, spec.encoder_timeout_s)
            if embedded and embedded.version == versions[0] and not embedded.has_unknown:
                vector = embedded.rows[0]
            self.expire()
        if wishes.reads_cache and vector is not None and context in self._contexts:
            entry, similarity = self._contexts[context].nearest(vector)
            if similarity >= spec.threshold:
                await self._give(job, entry, similarity)
                return True
        job.reply.remarks["semantic_cache"] = {"hit": False}
        if wishes.writes_cache:
            self._record(job, key, Entry(context, vector, 0.0, b""))
        return False

    def expire(self) -> None:
        oldest = clock.now() - self._spec.ttl_s
        self._shelf.drop_oldest(lambda entry: entry.stored_at <= oldest)

    async def _give(self, job: Job, entry: Entry, similarity: float) -> None:
        answer = msgspec.msgpack.decode(entry.answer, type=Answer)
        job.reply.adopt_remarks(answer.remarks)
        job.reply.remarks["semantic_cache"] = {
            "hit": True,
            "similarity": round(min(1.0, similarity), 4),
            "age_s": round(clock.now() - entry.stored_at, 3),
            "source_id": answer.source_id,
        }
        job.reply.usage = replace(answer.usage, cached_tokens=answer.usage.prompt_tokens)
        await job.reply.write(answer.deltas)

    def _record(self, job: Job, key: bytes, entry: Entry) -> None:
        answer, size = Answer(job.request.request_id), _ENTRY_BYTES

        def add(progress: Progress) -> None:
            nonlocal size
            deltas = [replace(each, request_id="", admitted=None, placed=None) for each in progress.deltas]
            answer.deltas += deltas
            size += len(msgspec.msgpack.encode(deltas))
            # A tool call acts on the world, with arguments from the other question.
            calls = any(part.kind == "call" for delta in deltas for part in delta.parts or ())
            was_cut = any(delta.finish_reason == "abort" for delta in deltas)
            if calls or was_cut or job.is_irregular or size > _MOST_SHARE * self._capacity:
                job.reply.on_write = None
            elif progress.is_last:
                answer.usage, answer.remarks = progress.usage, progress.remarks
                entry.answer, entry.stored_at = msgspec.msgpack.encode(answer), clock.now()
                self._keep(job.request.scope.tenant, key, entry)

        job.reply.on_write = add

    def _keep(self, tenant: str, key: bytes, entry: Entry) -> None:
        size = _ENTRY_BYTES + len(entry.answer)
        if entry.vector is not None:
            size += 2 * entry.vector.nbytes  # with its copy in the stack
            context = self._contexts.setdefault(entry.context, Context())
            context.entries[entry], context.stacked = None, None
        self._shelf.put(tenant, key, entry, size)

    def _forget(self, entry: Entry) -> None:
        if entry.vector is not None:
            context = self._contexts[entry.context]
            del context.entries[entry]
            context.stacked = None
            if not context.entries:
                del self._contexts[entry.context]
