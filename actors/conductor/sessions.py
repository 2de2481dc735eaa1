"""Which model each session and tool loop is on, and how much of its prompt each model has seen."""

from dataclasses import dataclass

import msgspec
from blake3 import blake3

from greenroom.actors.conductor.conversation import BYTES_PER_TOKEN, Conversation
from greenroom.actors.conductor.policy import Standing
from greenroom.spec.shelf import Shelf
from greenroom.transport.messages import Generate

MOST_REMEMBERED = 65536
_LATEST_WITH_TOOLS = b"tools"  # stands for whichever such prompt a session had last


@dataclass(frozen=True, slots=True)
class Visit:
    """A session's latest request to one model."""

    num_messages: int
    digest: bytes
    time: float

    def warm_tokens(self, conversation: Conversation) -> int:
        """That request and its answer, if the conversation still begins with them."""
        count, messages = self.num_messages, conversation.messages
        if count > len(messages) or conversation.digests[count] != self.digest:
            return 0
        has_answer = count < len(messages) and messages[count]["role"] == "assistant"
        return conversation.sizes[count + has_answer] // BYTES_PER_TOKEN


@dataclass(frozen=True, slots=True)
class Trail:
    model: str
    visits: dict[str, Visit]


def _session_key(request: Generate) -> str:
    return (request.wishes and request.wishes.session) or (request.session.key if request.session else "")


def _key(request: Generate, prompt_digest: bytes | None = None) -> bytes:
    """Of the session, or of one prompt in it."""
    return blake3(msgspec.msgpack.encode((request.scope.salt, _session_key(request), prompt_digest))).digest()


class Sessions:
    """A prompt with tools is remembered by its digest too. The request that brings the results begins with
    it, so a loop is known with no session key, and among other loops that share one."""

    def __init__(self, idle_s: float) -> None:
        self._idle_s = idle_s
        self._trails: Shelf[bytes, Trail] = Shelf(most_items=MOST_REMEMBERED)

    def standing(self, request: Generate, conversation: Conversation, now: float) -> Standing | None:
        tenant = request.scope.tenant
        if conversation.in_tool_loop:  # which never goes idle, however long a tool takes
            asked = conversation.digests[conversation.last("assistant") or 0]
            trail = self._trails.get(tenant, _key(request, asked))
            # The client may have edited the prompt. A side request with no tools cannot have begun the loop.
            trail = trail or self._trails.get(tenant, _key(request, _LATEST_WITH_TOOLS))
            return Standing(trail.model, True, {}) if trail else None
        if (trail := self._trails.get(tenant, _key(request))) is None:
            return None
        fresh = {model: visit for model, visit in trail.visits.items() if now - visit.time < self._idle_s}
        warm = {model: visit.warm_tokens(conversation) for model, visit in fresh.items()}
        return Standing(trail.model, False, warm) if fresh else None

    def note(self, request: Generate, conversation: Conversation, model: str, now: float) -> None:
        tenant, digest = request.scope.tenant, conversation.digests[-1]
        if conversation.tools:
            self._trails.put(tenant, _key(request, digest), Trail(model, {}))
        if conversation.tools and _session_key(request):
            self._trails.put(tenant, _key(request, _LATEST_WITH_TOOLS), Trail(model, {}))
        if _session_key(request):
            earlier = self._trails.get(tenant, _key(request))
            visit = Visit(len(conversation.messages), digest, now)
            visits = (earlier.visits if earlier else {}) | {model: visit}
            self._trails.put(tenant, _key(request), Trail(model, visits))
