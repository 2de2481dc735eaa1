"""The two ways to an MCP server, with the secrets that each is given."""

import asyncio
import contextlib
import json
import logging
import os
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TextIO

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from greenroom.spec.mcp_servers import McpServer, read_secrets

log = logging.getLogger(__name__)

_LEASH = str(Path(__file__).with_name("leash.py"))
_SHORTEST_SECRET = 8  # a shorter value would be found in innocent text
_MAX_EVENT_BYTES = 16 << 20
_LONGEST_LOG_LINE = 2000


def _likely_forms(secret: str) -> list[str]:
    """Of "Bearer TOKEN", the token may come back alone. The log takes a key of many lines one by one."""
    parts = [secret, secret.split()[-1], *map(str.strip, secret.splitlines())]
    in_json = [json.dumps(part, ensure_ascii=ascii)[1:-1] for part in parts for ascii in (False, True)]
    return parts + in_json


class Transport:
    def __init__(self, name: str, server: McpServer) -> None:
        self.name = name
        self.server = server
        self._secrets = read_secrets(name, server)
        parts = {part for value in self._secrets.values() for part in _likely_forms(value)}
        self._hidden = sorted((part for part in parts if len(part) >= _SHORTEST_SECRET), key=len)[::-1]

    def redacted(self, text: str) -> str:
        """A server may quote its credentials, above all in an error."""
        for secret in self._hidden:
            text = text.replace(secret, "[secret]")
        return text

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Client]:
        """The client has no callbacks, so the server can ask for no sampling, roots or input."""
        async with contextlib.AsyncExitStack() as stack:
            if url := self.server.url:
                http = await stack.enter_async_context(self._http_client())
                streams = streamable_http_client(
                    url,
                    http_client=http,
                    max_sse_event_size=_MAX_EVENT_BYTES,
                    keep_open_on_network_error=True,
                )
            else:
                streams = stdio_client(self._command(), stack.enter_context(self._error_log()))
            yield await stack.enter_async_context(Client(streams, validate_tool_results=False))

    def _http_client(self) -> httpx2.AsyncClient:
        server = self.server
        headers = {header: self._secrets[variable] for header, variable in server.headers_from.items()}
        if server.token_from:
            headers["Authorization"] = f"Bearer {self._secrets[server.token_from]}"
        return httpx2.AsyncClient(
            headers=headers,
            timeout=httpx2.Timeout(None, connect=server.connect_timeout_s),  # each use has its own deadline
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [self._log_refusal]},
        )

    async def _log_refusal(self, response: httpx2.Response) -> None:
        """The SDK's errors leave out the status."""
        if response.status_code in (401, 403):
            log.warning("MCP server %s refused our credentials with HTTP %d", self.name, response.status_code)

    def _command(self) -> StdioServerParameters:
        """Of our own environment, the SDK passes on only HOME, LOGNAME, PATH, SHELL, TERM and USER."""
        server = self.server
        env = server.env | {name: self._secrets[variable] for name, variable in server.env_from.items()}
        arguments = ["-I", "-S", _LEASH, *(server.command or ())]
        return StdioServerParameters(command=sys.executable, args=arguments, env=env, cwd=server.cwd)

    @contextlib.contextmanager
    def _error_log(self) -> Iterator[TextIO]:
        """A file for the child's stderr, whose lines reach our log quoted and without secrets."""
        loop, (ours, theirs), unended = asyncio.get_running_loop(), os.pipe(), b""

        def read() -> None:
            nonlocal unended
            data = os.read(ours, 1 << 16)
            *lines, unended = (unended + (data or b"\n")).split(b"\n")
            unended = unended[: 2 * _LONGEST_LOG_LINE]
            for line in filter(None, lines):
                text = self.redacted(line.decode(errors="replace"))
                log.info("MCP server %s: %r", self.name, text[:_LONGEST_LOG_LINE])
            if not data:
                loop.remove_reader(ours)
                os.close(ours)

        loop.add_reader(ours, read)
        with os.fdopen(theirs, "w") as file:
            yield file
