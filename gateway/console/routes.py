"""The console's files, which anyone may fetch, and its state, which needs a key as /metrics does."""

import functools
import time
from pathlib import Path

from aiohttp import web

from greenroom.gateway.engines import Engines
from greenroom.gateway.errors import Json
from greenroom.gateway.operations import Operations
from greenroom.gateway.records.recording import Recording
from greenroom.gateway.route import Call, Route, json_response
from greenroom.gateway.scrapes import Scrapes
from greenroom.spec.errors import RequestError
from greenroom.spec.topology import ENGINE_KINDS, Topology
from greenroom.spec.topology_drawing import message_pairs

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_MOST_LINKED_ACTORS = 100  # links grow with the square of the engines, and more could not be told apart
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # so the browser refuses to make markup of any string
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Read on first use. A request's path only ever picks from this table."""
    found = (path for path in _STATIC.iterdir() if path.suffix in _TYPES)
    return {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in found}


async def _send_file(call: Call) -> web.Response:
    if (name := call.http.match_info.get("name", "index.html")) not in _files():
        raise RequestError(f"The console has no file {name!a:.200}.", status=404)
    body, media_type = _files()[name]
    return web.Response(body=body, content_type=media_type, charset="utf-8", headers=_HEADERS)


class Console:
    def __init__(
        self, operations: Operations, engines: Engines, scrapes: Scrapes, recording: Recording
    ) -> None:
        self._operations = operations
        self._engines = engines
        self._scrapes = scrapes
        self._recording = recording

    def routes(self) -> list[Route]:
        get = functools.partial(Route, "GET", is_polled=True)
        return [
            get("/", _send_file, "The console", access="anyone", media_type="text/html"),
            get("/console/state", self._state, "What the console shows of the server"),
            get(
                "/console/static/{name}",
                _send_file,
                "A file of the console",
                access="anyone",
                media_type="*/*",
            ),
        ]

    async def _state(self, call: Call) -> web.Response:
        """It holds nothing that the same key cannot read at /metrics, /health, /v1/models or /admin."""
        try:
            metrics = await self._scrapes.figures()
        except RequestError:  # the gateway that keeps the sums is down
            metrics = None
        now = time.time()
        engines, _ = await self._engines.survey()
        topology, actors = self._operations.live_topology(), self._operations.actor_rows()
        for row in actors:
            if row["kind"] in ENGINE_KINDS and "engine" not in row:
                row["engine"] = topology.engine_of(row["name"])[0]
        state: Json = {"time": now, "metrics": metrics, "engines": engines, "actors": actors}
        state |= {"refusal": self._operations.refusal(), "resting": self._operations.resting()}
        state["virtual_models"] = topology.conducting.names
        return json_response(state | {"links": _links(topology), "is_recording": self._recording.is_on})


def _links(topology: Topology) -> list[tuple[str, str]]:
    if len(topology.actors) > _MOST_LINKED_ACTORS:
        return []
    return list(dict.fromkeys(pair for pair in message_pairs(topology) if pair[0] != pair[1]))
