"""The open requests: where messages from the actors meet the HTTP handlers that wait for them."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from greenroom.gateway.metrics import Metrics
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import (
    Accepted,
    ControlRequest,
    Delta,
    Deltas,
    EncodedPrompt,
    Failed,
    Generate,
)

MAX_OPEN_SEQUENCES = 8192
MAX_BACKLOG = 256  # deltas that a client has not read, beyond which its request is held back


class Exchange:
    """One request, from the handler's side."""

    def __init__(self, request: Generate, send: Callable[[object], None]) -> None:
        self.request = request
        self.prompts: list[EncodedPrompt] = []
        self.error: RequestError | None = None
        self.num_open = len(request.prompts) * request.n
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.began = time.monotonic()
        self.last_output_at: dict[int, float] = {}
        self._send = send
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
            self._send(ControlRequest(self.request.request_id, "resume"))
        deltas, self._backlog = self._backlog, []
        return deltas

    def add(self, delta: Delta) -> None:
        # One step adds a delta for each choice before the handler can read any.
        if len(self._backlog) > MAX_BACKLOG + self.num_open and not self._held:
            self._held = True
            self._send(ControlRequest(self.request.request_id, "hold"))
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


class Exchanges:
    def __init__(self, send: Callable[[object], None], metrics: Metrics) -> None:
        self.refusal: str | None = "The model is loading."  # why no request is taken, if none is
        self._send = send
        self._metrics = metrics
        self._open: dict[str, Exchange] = {}
        self._num_sequences = 0

    @contextlib.contextmanager
    def open(self, request: Generate) -> Iterator[Exchange]:
        """Leaving the block aborts whatever is unfinished, which is how a disconnect ends the work."""
        if self.refusal:
            raise RequestError(self.refusal, status=503)
        exchange = Exchange(request, self._send)
        size = exchange.num_open
        if self._num_sequences + size > MAX_OPEN_SEQUENCES:
            raise RequestError("Too many requests are waiting. Try again shortly.", status=429)
        self._open[request.request_id] = exchange
        self._num_sequences += size
        self._send(request)
        try:
            yield exchange
        finally:
            del self._open[request.request_id]
            self._num_sequences -= size
            if exchange.num_open:
                self._send(ControlRequest(request.request_id, "abort"))
                if not exchange.error:
                    self._metrics.finished["abort"].inc(exchange.num_open)

    def accept(self, message: Accepted) -> None:
        if exchange := self._open.get(message.request_id):
            exchange.prompts = message.prompts
            exchange.wake()

    def fail(self, message: Failed) -> None:
        if (exchange := self._open.get(message.request_id)) and not exchange.error:
            exchange.error = RequestError(message.message, message.param, message.status)
            exchange.wake()

    def fail_all(self, reason: str) -> None:
        for request_id in self._open:
            self.fail(Failed(request_id, 503, reason))

    def deliver(self, message: Deltas) -> None:
        now, generated = time.monotonic(), 0
        for delta in message.deltas:
            if (exchange := self._open.get(delta.request_id)) and not exchange.error:
                generated += len(delta.token_ids)
                self._account(exchange, delta, now)
                exchange.add(delta)
        self._metrics.generation_tokens.inc(generated)
        self._metrics.add_stats(message.stats)

    def _account(self, exchange: Exchange, delta: Delta, now: float) -> None:
        metrics = self._metrics
        exchange.completion_tokens += len(delta.token_ids)
        if delta.admitted:
            prompt, choice = divmod(delta.index, exchange.request.n)
            metrics.first_token.observe(now - exchange.began)
            metrics.queue_time.observe(delta.admitted.queued_s)
            if choice == 0:  # a prompt counts once, however many answers it gets
                exchange.cached_tokens += delta.admitted.cached_tokens
                metrics.prompt_tokens.inc(exchange.prompts[prompt].num_tokens)
        elif delta.token_ids:
            metrics.inter_token.observe(now - exchange.last_output_at[delta.index])
        exchange.last_output_at[delta.index] = now
        if delta.finish_reason:
            exchange.num_open -= 1
            metrics.finished[delta.finish_reason].inc()
            metrics.end_to_end.observe(now - exchange.began)
