"""A gateway's way to the toolbox actor."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from greenroom.gateway.questions import Questions
from greenroom.spec.errors import RequestError
from greenroom.spec.topology import Topology
from greenroom.transport.messages.tools import (
    CONNECTION_CLOSED,
    CallTool,
    CancelTool,
    ListTools,
    ToolList,
    ToolResult,
)

_RETRY_S = 0.1
_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_OUTCOMES = ("completed", "failed", "cancelled")


class ToolboxLink:
    def __init__(
        self,
        topology: Topology,
        questions: Questions,
        send: Callable[[str, object], None],
        registry: CollectorRegistry,
    ) -> None:
        self.servers = topology.mcp
        self._toolbox = topology.service("toolbox") or ""
        self._questions = questions
        self._send = send
        self._waiting: set[asyncio.Future[Any]] = set()
        self._refusal: str | None = None
        if self.servers:
            self._add_metrics(registry)

    def _add_metrics(self, registry: CollectorRegistry) -> None:
        """Every series exists from the start, as a sum over gateways needs."""
        labels, meaning = ["server", "tool"], "Time of an MCP call, with its wait for a turn."
        self._calls = Counter("greenroom:mcp_calls", "MCP calls.", [*labels, "outcome"], registry=registry)
        self._seconds = Histogram(
            "greenroom:mcp_call_seconds", meaning, labels, registry=registry, buckets=_SECONDS
        )
        for name, server in self.servers.items():
            for tool in server.tools:
                self._seconds.labels(name, tool)
                for outcome in _OUTCOMES:
                    self._calls.labels(name, tool, outcome)

    async def list_tools(self, tenant: str, server: str) -> ToolList:
        """It waits for a toolbox that is starting, since asking twice does no harm."""
        deadline = time.monotonic() + self.servers[server].connect_timeout_s
        while (answer := await self._ask(ListTools, tenant, server)) is None:
            if time.monotonic() > deadline:
                return ToolList(0, [], "The toolbox is not running.")
            await asyncio.sleep(_RETRY_S)
        assert isinstance(answer, ToolList)
        return answer

    async def call(self, tenant: str, server: str, tool: str, arguments: str) -> ToolResult:
        began, outcome = time.monotonic(), "cancelled"
        try:
            result: ToolResult | None = await self._ask(CallTool, tenant, server, tool, arguments)
            result = result or ToolResult(
                0, "The toolbox stopped. The call may have run.", True, CONNECTION_CLOSED
            )
            outcome = "failed" if result.is_error else "completed"
            return result
        finally:
            self._calls.labels(server, tool, outcome).inc()
            self._seconds.labels(server, tool).observe(time.monotonic() - began)

    def close(self, reason: str) -> None:
        """Fails whoever waits, and whoever comes later."""
        self._refusal = reason
        for answer in self._waiting:
            if not answer.done():
                answer.set_exception(RequestError(reason, status=503))

    def check_open(self) -> None:
        if self._refusal:
            raise RequestError(self._refusal, status=503)

    async def _ask(self, kind: Callable[..., object], *fields: str) -> Any:
        """None if the toolbox is down. A caller that stops waiting stops the work."""
        self.check_open()
        gateway, numbers = self._questions.gateway, []

        def question(number: int) -> object:
            numbers.append(number)
            return kind(gateway, number, *fields)

        self._waiting.add(answer := self._questions.ask(self._toolbox, question))
        try:
            return await answer
        except BaseException:
            for number in numbers:
                self._send(self._toolbox, CancelTool(gateway, number))
            raise
        finally:
            self._waiting.remove(answer)
