"""The routes for operators: health, metrics and /admin."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from greenroom.gateway.access import Access
from greenroom.gateway.metrics import Metrics
from greenroom.gateway.models import Model
from greenroom.gateway.route import Call, Route, json_response
from greenroom.spec.errors import RequestError, SetupError
from greenroom.spec.options import Deployment
from greenroom.transport.messages import HostStatus


class Operations:
    def __init__(self, deployment: Deployment, models: list[Model], metrics: Metrics, access: Access) -> None:
        self.hosts: dict[str, HostStatus] = {}
        self._deployment = deployment
        self._models = models
        self._metrics = metrics
        self._access = access

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/health", self._health, "Whether every model is served", access="anyone"),
            Route("GET", "/metrics", self._render_metrics, "Prometheus metrics", media_type="text/plain"),
            Route("GET", "/admin/actors", self._list_actors, "Each actor's place and state"),
            Route("POST", "/admin/reload_keys", self._reload_keys, "Read the key file again", access="admin"),
        ]

    async def _health(self, call: Call) -> web.Response:
        for model in self._models:
            model.check_serving()
        hosts = self._all_hosts().items()
        if down := [name for name, status in hosts if status.state not in ("running", "standby")]:
            return json_response({"status": "degraded", "down": down})
        return json_response({"status": "ok"})

    def _all_hosts(self) -> dict[str, HostStatus]:
        """Those of the roster, and those that only the topology names, since their node has never come."""
        declared = {
            name: HostStatus(
                0, "starting" if host.node == self._deployment.node else "unreachable", None, 0, host.node
            )
            for name, host in self._deployment.topology.hosts.items()
        }
        return declared | self.hosts

    async def _render_metrics(self, call: Call) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _list_actors(self, call: Call) -> web.Response:
        rows, hosts, actors = [], self._all_hosts(), dict(self._deployment.topology.actors)
        for status in hosts.values():
            actors |= status.actors
        for name, actor in actors.items():
            status = hosts[actor.host]
            # As in a topology, these keys are there only where they say something.
            optional = {"model": actor.model, "engine": actor.engine, "node": status.node}
            place = {"name": name, "kind": actor.kind, "host": actor.host}
            place |= {key: value for key, value in optional.items() if value}
            rows.append(place | {"pid": status.pid, "state": status.state, "restarts": status.restarts})
        return json_response(rows)

    async def _reload_keys(self, call: Call) -> web.Response:
        if not self._deployment.access.key_file:
            raise RequestError("There is no key file. Start the server with --api-key-file.", status=409)
        try:
            return json_response({"keys": self._access.load_keys()})
        except SetupError as error:
            raise RequestError(f"{error}\nThe earlier keys still hold.", status=409) from None
