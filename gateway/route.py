"""What a dialect declares of each route. The server, its guards and the OpenAPI document all read this."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from aiohttp import web

from greenroom.gateway.bodies import Body
from greenroom.gateway.errors import Json, openai_error
from greenroom.spec.errors import RequestError
from greenroom.spec.keys import Tenant


@dataclass(slots=True)
class Call:
    """One HTTP request that has passed the guards."""

    http: web.Request
    tenant: Tenant
    trace: str
    body: Any = None  # of the route's `body` type
    facts: dict[str, str | int] = field(default_factory=dict)  # for the log and the span; never a user's text
    held: ExitStack = field(default_factory=ExitStack)  # let go when the handler has ended
    # What another gateway must have stored before the answer ends, since the next request may ask for it.
    unstored: list[asyncio.Future[Any]] = field(default_factory=list)
    is_under_way: bool = False  # it has run tools, so neither a quota nor a drain refuses its next round


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST", "DELETE"]
    path: str  # as aiohttp writes it
    handler: Callable[[Call], Awaitable[web.StreamResponse]]
    summary: str
    body: type[Body] | None = None
    access: Literal["anyone", "tenant", "admin"] = "tenant"
    error_shape: Callable[[RequestError], Json] = openai_error
    media_type: str = "application/json"  # of a whole answer. A body with `stream` may get events instead
    is_polled: bool = False  # so it has no line in the log, and no span


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")
