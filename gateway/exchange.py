"""The open requests: where messages from the actors meet the HTTP handlers that wait for them."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Protocol

from greenroom.gateway.errors import Json
from greenroom.gateway.models import DRAINING, Model
from greenroom.gateway.quota import Quota
from greenroom.gateway.versions import Versions
from greenroom.spec.errors import RequestError
from greenroom.spec.keys import Tenant
from greenroom.spec.options import QueueLimits
from greenroom.transport.messages import (
    Accepted,
    ChatPrompt,
    ControlRequest,
    Delta,
    Deltas,
    EncodedPrompt,
    Failed,
    Generate,
    PairPrompt,
    Prompt,
    TextPrompt,
)

MAX_BACKLOG = 256  # deltas that a client has not read, beyond which its request is held back
_CHARACTERS_PER_TOKEN = 4  # a guess, which holds until the tokenizer has counted


class Witness(Protocol):
    """Stands between the actors and a handler, to make a record. It returns what the handler is to see."""

    request: Generate  # what is sent in place of the handler's

    def accepted(self, prompts: list[EncodedPrompt]) -> list[EncodedPrompt]: ...
    def heard(self, delta: Delta, now: float) -> Delta: ...


class Exchange:
    """One request, from the handler's side."""

    def __init__(self, model: Model, tenant: Tenant, request: Generate) -> None:
        self.model = model
        self.tenant = tenant
        self.request = request
        self.prompts: list[EncodedPrompt] = []
        self.error: RequestError | None = None
        self.num_open = len(request.prompts) * request.n
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.queued_tokens = 0  # of its prompts that have had no output yet
        self.tokens_by_answer: Counter[int] = Counter()
        self.began = time.monotonic()
        self.last_output_at: dict[int, float] = {}
        self.on_prompt_computed: Callable[[Exchange], None] | None = None  # before that delta is read
        self.diagnostics: Json | None = None  # of the prompt cache, if asked for
        # How it was served. Each dialect adds these at the top of its answer, as that begins and as it ends.
        self.remarks: Json = {}
        self.versions = Versions()
        self.witness: Witness | None = None
        self._backlog: list[Delta] = []
        self._held = False
        self._waiter: asyncio.Future[None] | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(prompt.num_tokens for prompt in self.prompts)

    async def accepted(self) -> None:
        """Raises the caller's mistakes, before any response has started."""
        while not self.prompts:
            await self._wait()

    async def read(self) -> list[Delta]:
        """What has come since the last call, or nothing once every choice has ended."""
        while not self._backlog and self.num_open:
            await self._wait()
        if self._held:
            self._held = False
            self.model.send(ControlRequest(self.request.request_id, "resume"))
        deltas, self._backlog = self._backlog, []
        if (hook := self.on_prompt_computed) and any(delta.admitted and not delta.index for delta in deltas):
            self.on_prompt_computed = None
            hook(self)
        return deltas

    def add(self, delta: Delta) -> None:
        # One step adds a delta for each choice before the handler can read any.
        if len(self._backlog) > MAX_BACKLOG + self.num_open and not self._held:
            self._held = True
            self.model.send(ControlRequest(self.request.request_id, "hold"))
        self._backlog.append(delta)
        self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _wait(self) -> "asyncio.Future[None]":
        if self.error:
            raise self.error
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter


def _likely_tokens(prompt: Prompt) -> int:
    match prompt:
        case TextPrompt():
            return len(prompt.text) // _CHARACTERS_PER_TOKEN
        case PairPrompt():
            return (len(prompt.first) + len(prompt.second)) // _CHARACTERS_PER_TOKEN
        case ChatPrompt():
            tools = prompt.tools.definitions if prompt.tools else b""
            return (len(prompt.variables) + len(tools)) // _CHARACTERS_PER_TOKEN
    return len(prompt.token_ids)


class Exchanges:
    def __init__(
        self,
        limits: QueueLimits,
        around: Callable[[Exchange], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """`around` encloses each request's whole life, its refusal included."""
        self._around = around
        self._open: dict[str, Exchange] = {}
        self._answers = Quota(limits.max_num_queued_reqs, "answers open")
        self._tokens = Quota(limits.max_num_queued_tokens, "prompt tokens waiting")

    @contextlib.contextmanager
    def open(
        self, model: Model, tenant: Tenant, request: Generate, is_under_way: bool = False
    ) -> Iterator[Exchange]:
        """Leaving the block aborts whatever is unfinished, which is how a disconnect ends the work."""
        exchange = Exchange(model, tenant, request)
        with self._around(exchange), self._running(exchange, is_under_way):
            yield exchange

    @contextlib.contextmanager
    def _running(self, exchange: Exchange, is_under_way: bool) -> Iterator[None]:
        model, tenant, request = exchange.model, exchange.tenant, exchange.request
        if not (is_under_way and model.base.refusal == DRAINING):
            model.check_up()
        answers, tokens = max(1, exchange.num_open), sum(map(_likely_tokens, request.prompts))
        if not is_under_way:
            self._check_quotas(model, tenant, answers, tokens)
        self._open[request.request_id] = exchange
        self._answers.add(tenant, answers)
        self._set_queued_tokens(exchange, tokens)
        # A virtual model's calls have records of their own.
        model.send(exchange.witness.request if exchange.witness and not model.is_virtual else request)
        try:
            yield
        finally:
            del self._open[request.request_id]
            self._answers.add(tenant, -answers)
            self._set_queued_tokens(exchange, 0)
            if exchange.num_open or not exchange.prompts:
                exchange.model.send(ControlRequest(request.request_id, "abort"))
                if not exchange.error:
                    exchange.model.metrics.finished["abort"].inc(exchange.num_open)

    def find(self, request_id: str) -> Exchange | None:
        """If it is open, and has not failed."""
        exchange = self._open.get(request_id)
        return exchange if exchange and not exchange.error else None

    def redirect(self, exchange: Exchange, model: Model, adapt: Callable[[Generate], Generate]) -> None:
        """Sends a virtual model's request, which has had no reply yet, on to a served one."""
        if model.refusal != DRAINING:
            model.check_up()
        exchange.model, exchange.request = model, adapt(exchange.request)
        model.send(adapt(exchange.witness.request) if exchange.witness else exchange.request)

    @contextlib.contextmanager
    def hold_place(self, model: Model, tenant: Tenant, is_under_way: bool) -> Iterator[None]:
        """A request that waits for tools counts as an open answer."""
        if not is_under_way:
            model.check_up()
            self._check_quotas(model, tenant, 1, 0)
        self._answers.add(tenant, 1)
        try:
            yield
        finally:
            self._answers.add(tenant, -1)

    def _check_quotas(self, model: Model, tenant: Tenant, answers: int, tokens: int) -> None:
        try:
            self._answers.check(tenant, answers)
            self._tokens.check(tenant, tokens)
        except RequestError:
            model.metrics.counters["rejected"].inc()
            raise

    def accept(self, message: Accepted) -> None:
        if exchange := self._open.get(message.request_id):
            witness = exchange.witness
            exchange.prompts = witness.accepted(message.prompts) if witness else message.prompts
            base = exchange.model.base
            exchange.remarks["weight_version"] = base.edition.weight_version  # until a token says otherwise
            self._set_queued_tokens(exchange, exchange.prompt_tokens)
            exchange.wake()

    def fail(self, message: Failed) -> None:
        if (exchange := self._open.get(message.request_id)) and not exchange.error:
            exchange.error = RequestError(message.message, message.param, message.status)
            exchange.wake()

    def fail_all(self, model: Model, reason: str) -> None:
        for request_id, exchange in self._open.items():
            if model in (exchange.model, exchange.model.parent):
                self.fail(Failed(request_id, 503, reason))

    def deliver(self, model: Model, message: Deltas) -> None:
        now, generated = time.monotonic(), 0
        for delta in message.deltas:
            if (exchange := self._open.get(delta.request_id)) and not exchange.error:
                generated += len(delta.token_ids)
                self._account(exchange, delta, now)
                exchange.add(exchange.witness.heard(delta, now) if exchange.witness else delta)
        model.metrics.counters["generation_tokens"].inc(generated)
        model.metrics.add_stats(message.stats)

    def _set_queued_tokens(self, exchange: Exchange, tokens: int) -> None:
        self._tokens.add(exchange.tenant, tokens - exchange.queued_tokens)
        exchange.queued_tokens = tokens

    def _account(self, exchange: Exchange, delta: Delta, now: float) -> None:
        metrics = exchange.model.metrics
        histograms = metrics.histograms
        if delta.placed:
            first_token, version = exchange.tokens_by_answer[delta.index], delta.placed[-1].weight_version
            exchange.remarks |= exchange.versions.note(delta.index, first_token, version)
        exchange.completion_tokens += len(delta.token_ids)
        exchange.reasoning_tokens += delta.reasoning_tokens
        exchange.tokens_by_answer[delta.index] += len(delta.token_ids)
        if delta.admitted:
            prompt, choice = divmod(delta.index, exchange.request.n)
            histograms["first_token"].observe(now - exchange.began)
            histograms["queue_time"].observe(delta.admitted.queued_s)
            if choice == 0:  # a prompt counts once, however many answers it gets
                length = exchange.prompts[prompt].num_tokens
                exchange.cached_tokens += delta.admitted.cached_tokens
                self._set_queued_tokens(exchange, exchange.queued_tokens - length)
                metrics.counters["prompt_tokens"].inc(length)
                histograms["prompt_length"].observe(length)
        elif delta.token_ids:
            histograms["inter_token"].observe(now - exchange.last_output_at[delta.index])
        exchange.last_output_at[delta.index] = now
        if delta.finish_reason:
            exchange.num_open -= 1
            metrics.finished[delta.finish_reason].inc()
            histograms["end_to_end"].observe(now - exchange.began)
            histograms["answer_length"].observe(exchange.tokens_by_answer[delta.index])
