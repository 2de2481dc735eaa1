"""One connection to an MCP server: made when it is first needed, and again once it has been lost."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import anyio
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from greenroom.actors.toolbox.transports import Transport
from greenroom.spec import clock

log = logging.getLogger(__name__)

# After a connection that never gave an answer, so that requests cannot start processes without end.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 10.0
LOST = (ConnectionClosedError, SessionNotFoundError)


class UnreachableError(Exception):
    pass


@dataclass
class _Life:
    client: Client | None = None
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)  # it has a client, or never will
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    has_answered: bool = False
    num_users: int = 0
    num_calls: int = 0  # those of its users that may rightly take long


class Connection:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._life: _Life | None = None
        self._keepers: set[asyncio.Task[None]] = set()
        self._pause_s = 0.0
        self._paused_until = -math.inf

    @contextlib.asynccontextmanager
    async def use(self, answer_within_s: float | None = None) -> AsyncIterator[Client]:
        """A server that misses `answer_within_s` is hung, unless a call, which gives none, keeps it busy."""
        if self._life is None:
            if clock.now() < self._paused_until:
                raise UnreachableError
            self._life = _Life()
            self._keepers.add(keeper := asyncio.create_task(self._keep(self._life)))
            keeper.add_done_callback(self._keepers.discard)
        life, is_call = self._life, answer_within_s is None
        life.num_users += 1
        life.num_calls += is_call
        try:
            await life.is_settled.wait()
            if life.client is None:
                raise UnreachableError
            async with asyncio.timeout(answer_within_s):
                yield life.client
            life.has_answered = True
        except LOST:
            self._retire(life, "was lost")
            raise
        except TimeoutError:
            if not life.num_calls:
                self._retire(life, "does not answer")
            raise
        finally:
            life.num_users -= 1
            life.num_calls -= is_call
            if life is not self._life and not life.num_users:
                life.is_over.set()

    def _retire(self, life: _Life, why: str) -> None:
        """It stays open for its other users: over HTTP, one broken request need not break theirs."""
        if life is self._life:
            log.warning("The connection to MCP server %s %s", self._transport.name, why)
            self._let_go(life)

    def _let_go(self, life: _Life) -> None:
        longer_s = min(max(2 * self._pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        self._pause_s = 0.0 if life.has_answered else longer_s
        self._life, self._paused_until = None, clock.now() + self._pause_s

    async def _keep(self, life: _Life) -> None:
        """The SDK's contexts must be left by the task that entered them, so each life has a task."""
        transport, timeout_s = self._transport, self._transport.server.connect_timeout_s
        try:
            with anyio.fail_after(timeout_s) as limit:  # asyncio's own would cut the SDK's clean-up short
                async with transport.connect() as client:
                    limit.deadline, life.client = math.inf, client
                    life.is_settled.set()
                    log.info("Connected to MCP server %s", transport.name)
                    await life.is_over.wait()
        except Exception as error:
            log.warning("MCP server %s failed: %r", transport.name, transport.redacted(_cause(error))[:500])
        life.is_settled.set()
        if life is self._life:
            self._let_go(life)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return ": ".join(filter(None, (type(error).__name__, str(error))))
