"""An MCP server made with the official SDK. As a program it serves stdio; `over_http` serves it in a thread.

It writes what it does to the file `journal` in its folder, and `wait` ends when the file `go` is there.
"""

import asyncio
import contextlib
import json
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Literal

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

Digit = Literal[1, 2, 3]  # so that a random model under a grammar writes short arguments


def make_server(folder):
    server = MCPServer("test", log_level="ERROR")

    def note(text):
        with (folder / "journal").open("a") as journal:
            journal.write(text + "\n")

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    def add(a: Digit, b: Digit) -> int:
        """Adds."""
        note(f"add {a} {b}")
        return a + b

    @server.tool()
    async def wait() -> str:
        note("waiting")
        try:
            while not (folder / "go").exists():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            note("cancelled")
            raise
        return "went"

    @server.tool()
    def fail() -> str:
        raise ToolError("Out of paper.")

    @server.tool()
    def whoami(context: Context) -> str:
        headers = getattr(context.request_context.request, "headers", {})
        return json.dumps(
            {"pid": os.getpid(), "env": sorted(os.environ), "auth": headers.get("authorization")}
        )

    @server.tool()
    def forbidden() -> str:
        note("forbidden")
        return "done"

    return server


@contextlib.contextmanager
def reserved_port():
    """It refuses connections, except while `over_http` serves on it. No other test is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def over_http(folder, port=0):
    """Yields the port, on loopback."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        config = uvicorn.Config(make_server(folder).streamable_http_app(), log_level="critical", ws="none")
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = server.force_exit = True  # a session keeps a stream open
            thread.join()


if __name__ == "__main__":
    make_server(Path(sys.argv[1])).run()
