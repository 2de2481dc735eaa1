"""The gateway actor: the HTTP server, and what it knows of the other actors' health."""

import logging
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from greenroom.gateway.errors import as_openai_errors, json_response
from greenroom.gateway.exchange import Exchanges
from greenroom.gateway.metrics import Metrics
from greenroom.gateway.openai.routes import OpenAiRoutes
from greenroom.spec.errors import RequestError
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.actor import Actor, PeerDown, Runtime
from greenroom.transport.messages import (
    Accepted,
    Availability,
    CacheInfo,
    Deltas,
    Drain,
    Drained,
    Failed,
    HostStatus,
    Roster,
)

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20
_DRAIN_POLL_S = 0.02


class DrainDeadline:
    pass


class Gateway(Actor):
    needs_event_loop = True

    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._topology = deployment.topology
        self._tokenizer = self._topology.actor_of_kind("tokenizer")
        self._model_name = deployment.model_names[0]
        self._metrics = Metrics(self._model_name, deployment.batch.enable_prefix_caching)
        self._exchanges = Exchanges(partial(self.send, self._tokenizer), self._metrics)
        self._openai = OpenAiRoutes(self._exchanges, deployment.model_names, deployment.checkpoint.defaults)
        self._hosts: dict[str, HostStatus] = {}
        self._draining = False

    async def start(self) -> None:
        app = web.Application(middlewares=[as_openai_errors], client_max_size=MAX_BODY_BYTES)
        app.add_routes(self._openai.routes())
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._render_metrics)
        app.router.add_get("/admin/actors", self._list_actors)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        self._site = web.SockSite(runner, self.runtime.listener(), backlog=4096)
        await self._site.start()
        self.ready()

    def handle(self, message: object) -> None:
        match message:
            case Deltas():
                self._exchanges.deliver(message)
            case Accepted():
                self._exchanges.accept(message)
            case Failed():
                self._exchanges.fail(message)
            case Availability():
                self._set_cache(message.cache)
            case PeerDown(self._tokenizer):
                self._set_cache(None)
            case Roster():
                self._hosts = message.hosts
            case Drain():
                self._drain()
            case DrainDeadline():
                self._exchanges.fail_all("The server shut down before this request finished.")

    def _set_cache(self, cache: CacheInfo | None) -> None:
        self._metrics.set_cache(cache)
        if cache is None:
            self._exchanges.fail_all("A part of the server failed while serving this request. Try again.")
        if self._draining:
            return
        if cache is None:
            self._exchanges.refusal = (
                self._exchanges.refusal or "The server is restarting a part that failed."
            )
        elif self._exchanges.refusal:
            self._exchanges.refusal = None
            self._openai.max_model_len = cache.max_model_len
            log.info(
                "Serving %s at %s, with a context of %d tokens",
                self._model_name,
                self._site.name,
                cache.max_model_len,
            )

    def _drain(self) -> None:
        if not self._draining:
            self._draining = True
            self._exchanges.refusal = "The server is shutting down."
            self.post(DrainDeadline(), self._topology.supervision.drain_timeout_s)
        if self._openai.num_answering:
            self.post(Drain(), _DRAIN_POLL_S)
        else:
            self.send(SUPERVISOR, Drained())

    async def _health(self, request: web.Request) -> web.Response:
        if self._exchanges.refusal:
            raise RequestError(self._exchanges.refusal, status=503)
        if down := [name for name, status in self._hosts.items() if status.state != "running"]:
            raise RequestError(f"Not running: {', '.join(down)}.", status=503)
        return json_response({"status": "ok"})

    async def _render_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _list_actors(self, request: web.Request) -> web.Response:
        rows = []
        for name, actor in self._topology.actors.items():
            status = self._hosts.get(actor.host, HostStatus(0, "starting", None, 0))
            place = {"name": name, "kind": actor.kind, "host": actor.host}
            rows.append(place | {"pid": status.pid, "state": status.state, "restarts": status.restarts})
        return json_response(rows)
