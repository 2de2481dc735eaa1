"""The MCP servers that an operator allows, as `[mcp.NAME]` tables. docs/mcp.md is the reference."""

import os
import re
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from greenroom.spec.errors import SetupError

_OWN_KEYS = ("GREENROOM_API_KEY", "GREENROOM_ADMIN_KEY", "VLLM_API_KEY")
_STDIO_KEYS, _HTTP_KEYS = ("cwd", "env", "env_from"), ("token_from", "headers_from")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_HEADER = re.compile(r"[A-Za-z0-9-]+")
_TOOL = re.compile(r"[A-Za-z0-9_.:/-]{1,95}")  # with a label and a dot, it is a function's name

_Seconds = Annotated[float, Meta(gt=0, le=86400)]
_Names = Annotated[tuple[str, ...], Meta(min_length=1)]


class McpServer(msgspec.Struct, frozen=True):
    """It goes into files and manifests, so it has only the names of the variables that hold secrets."""

    tools: _Names
    command: _Names | None = None
    cwd: str | None = None
    env: dict[str, str] = {}
    env_from: dict[str, str] = {}
    url: str | None = None
    token_from: str | None = None
    headers_from: dict[str, str] = {}
    tenants: _Names | None = None
    shared: bool = False  # or each tenant has a connection of its own
    timeout_s: _Seconds = 60.0
    connect_timeout_s: _Seconds = 20.0
    max_output_bytes: Annotated[int, Meta(ge=64, le=1 << 20)] = 16384
    max_concurrent_calls: Annotated[int, Meta(ge=1, le=4096)] = 8
    max_calls_per_response: Annotated[int, Meta(ge=1, le=1024)] = 32

    @property
    def secret_variables(self) -> list[str]:
        token = [] if self.token_from is None else [self.token_from]
        return [*self.env_from.values(), *token, *self.headers_from.values()]

    def admits(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants


def check_server(name: str, server: McpServer) -> None:
    where = f"[mcp.{name}]"
    if (server.command is None) == (server.url is None):
        raise SetupError(
            f"{where} needs either `command` or `url`.",
            'Write command = ["PROGRAM", "ARGUMENT"] for stdio, or url = "https://HOST/mcp" for HTTP.',
        )
    needed, keys = ("url", _HTTP_KEYS) if server.command else ("command", _STDIO_KEYS)
    if idle := next((key for key in keys if getattr(server, key) not in (None, {})), None):
        raise SetupError(f"`{idle}` in {where} does nothing without `{needed}`.", "Remove that key.")
    for index, tool in enumerate(server.tools):
        if not _TOOL.fullmatch(tool) or tool in server.tools[:index]:
            raise SetupError(
                f"`tools` in {where} has {tool!r:.100}, which is not a tool's name or is there twice.",
                "List each by its exact name, of up to 95 letters, digits and _.:/-. There are no wildcards.",
            )
    if server.url is not None:
        _check_url(server.url, where)
    if any("\0" in text for text in (*(server.command or ()), server.cwd or "", *server.env.values())):
        raise SetupError(f"{where} has a NUL character, which no program can be given.", "Remove it.")
    _check_variables(server, where)


def _check_url(url: str, where: str) -> None:
    """An error never shows it, since it may hold a password."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"[!-~]+", url):
        raise SetupError(f"`url` in {where} is not an HTTP URL.", "Write one such as https://HOST/mcp.")
    if "@" in parts.netloc:
        raise SetupError(f"`url` in {where} holds credentials.", "Use `token_from` or `headers_from`.")


def _check_variables(server: McpServer, where: str) -> None:
    """An error never shows a bad name, since it may be the secret itself."""
    if not all(map(_VARIABLE.fullmatch, (*server.env, *server.env_from, *server.secret_variables))):
        raise SetupError(
            f"{where} has a name that no environment variable can have.",
            "Keys that end in `_from` take the names of variables, not their values.",
        )
    if not all(map(_HEADER.fullmatch, server.headers_from)):
        raise SetupError(f"`headers_from` in {where} has a bad header name.", "Use letters, digits and '-'.")
    if own := next((name for name in server.secret_variables if name in _OWN_KEYS), None):
        raise SetupError(f"{where} would be given ${own}, a key to this server.", "Give it a key of its own.")
    if both := server.env.keys() & server.env_from.keys():
        raise SetupError(f"{where} sets {min(both)} in both `env` and `env_from`.", "Remove one.")
    if server.token_from and "authorization" in map(str.lower, server.headers_from):
        raise SetupError(f"{where} sets Authorization in `token_from` and `headers_from`.", "Remove one.")


def read_secrets(name: str, server: McpServer) -> dict[str, str]:
    """By variable."""
    secrets = {variable: os.environ.get(variable, "").strip() for variable in server.secret_variables}
    for variable, value in secrets.items():
        if not value:
            raise SetupError(f"[mcp.{name}] needs ${variable}, which is empty or not set.", "Export it.")
        if server.url and not re.fullmatch(r"[ -~]+", value):
            raise SetupError(f"[mcp.{name}] cannot send ${variable} in a header.", "Use printable ASCII.")
    return secrets
