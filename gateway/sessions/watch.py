"""One request's dealings with the history: it is compared if it asks to be, and then remembered."""

import contextlib
import time
from dataclasses import dataclass

from blake3 import blake3

from greenroom.gateway.errors import Json
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.peers import Peers
from greenroom.gateway.route import Call
from greenroom.gateway.sessions.changes import Names
from greenroom.gateway.sessions.diagnosis import diagnose, unavailable
from greenroom.gateway.sessions.history import Label, PromptHistory, Remembered
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Generate


@dataclass(frozen=True)
class Inquiry:
    """A request for diagnostics."""

    names: Names
    response_id: str | None = None  # to compare with, or else the session's previous request


class Watch:
    def __init__(
        self, history: PromptHistory, peers: Peers, call: Call, request: Generate, inquiry: Inquiry | None
    ) -> None:
        self._history = history
        self._peers = peers
        self._call = call
        self._inquiry = inquiry
        session = request.session
        self._key: Label | None = ("key", session.key) if session else None
        self._compared: Label | None = (
            ("response", inquiry.response_id) if inquiry and inquiry.response_id else self._key
        )
        self._earlier: Remembered | None = None

    async def find_earlier(self) -> None:
        """Before the request runs: a prompt computed later could not have been in the cache for it."""
        if self._inquiry and self._compared:
            with contextlib.suppress(RequestError):  # the history went down with its gateway
                peers, tenant = self._peers, self._call.tenant.name
                self._earlier = await peers.call(peers.first, self._history.find, tenant, self._compared)

    def _remember(self, label: Label, prompt: Remembered) -> None:
        self._call.unstored += self._peers.keep(self._history.put, self._call.tenant.name, label, prompt)

    def prompt_computed(self, exchange: Exchange) -> None:
        request, current = exchange.request, None
        if fingerprint := exchange.prompts[0].fingerprint:
            salt = blake3(request.scope.salt.encode()).digest()
            model = exchange.model.names[0]
            current = Remembered(request.request_id, model, salt, fingerprint, time.time())
            if self._key:
                self._remember(self._key, current)
            if request.outline and request.outline.is_response:
                self._remember(("response", request.request_id), current)
        if self._inquiry:
            exchange.diagnostics = self._diagnose(exchange, current, self._inquiry.names)

    def _diagnose(self, exchange: Exchange, current: Remembered | None, names: Names) -> Json:
        if self._compared is None:
            return unavailable("no_prompt_cache_key")
        if len(exchange.prompts) > 1:
            return unavailable("several_prompts")
        if current is None:
            return unavailable("prefix_caching_off")
        if exchange.request.sampling.prompt_logprobs is not None:
            return unavailable("prompt_logprobs")
        if self._earlier is None:
            return {"type": "comparison_response_not_found"}
        return diagnose(self._earlier, current, exchange.cached_tokens, names)
