"""The routes for operators: health, metrics and /admin."""

import asyncio
from functools import partial

from aiohttp import web
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_LATEST

from greenroom.gateway.access import Access
from greenroom.gateway.errors import Json
from greenroom.gateway.models import Model
from greenroom.gateway.peers import Peers
from greenroom.gateway.route import Call, Route, json_response
from greenroom.gateway.scrapes import Scrapes
from greenroom.spec.errors import RequestError, SetupError
from greenroom.spec.options import Deployment
from greenroom.spec.topology import HostSpec, Topology
from greenroom.transport.messages import HostStatus


class Operations:
    def __init__(
        self, deployment: Deployment, models: list[Model], scrapes: Scrapes, access: Access, peers: Peers
    ) -> None:
        self.hosts: dict[str, HostStatus] = {}
        self._deployment = deployment
        self._models = models
        self._scrapes = scrapes
        self._access = access
        self._peers = peers
        peers.offer(self._load_keys)

    def routes(self) -> list[Route]:
        polled = partial(Route, "GET", is_polled=True)
        return [
            polled("/health", self._health, "Whether every model is served", access="anyone"),
            polled("/metrics", self._render_metrics, "Prometheus metrics", media_type="text/plain"),
            Route("GET", "/admin/actors", self._list_actors, "Each actor's place and state"),
            Route("POST", "/admin/reload_keys", self._reload_keys, "Read the key file again", access="admin"),
        ]

    def refusal(self) -> str | None:
        """Why some model is not served."""
        try:
            for model in self._models:
                model.check_serving()
        except RequestError as error:
            return error.message
        return None

    def resting(self) -> dict[str, str]:
        """The models that an operator has paused or put to sleep."""
        return {m.names[0]: m.edition.activity for m in self._models if m.edition.activity != "serving"}

    async def _health(self, call: Call) -> web.Response:
        if refusal := self.refusal():
            raise RequestError(refusal, status=503)
        hosts = self._all_hosts().items()
        told = {"resting": resting} if (resting := self.resting()) else {}
        if down := [name for name, status in hosts if status.state not in ("running", "standby", "asleep")]:
            return json_response({"status": "degraded", "down": down} | told)
        return json_response({"status": "ok"} | told)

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
        return web.Response(body=await self._scrapes.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _list_actors(self, call: Call) -> web.Response:
        return json_response(self.actor_rows())

    def live_topology(self) -> Topology:
        """With the hosts and actors of the nodes that have joined."""
        topology = self._deployment.topology
        actors, hosts = dict(topology.actors), {}
        for name, status in self._all_hosts().items():
            actors |= status.actors
            hosts[name] = topology.hosts.get(name) or HostSpec(node=status.node)
        return replace(topology, hosts=hosts, actors=actors)

    def actor_rows(self) -> list[Json]:
        rows, hosts = [], self._all_hosts()
        for name, actor in self.live_topology().actors.items():
            status = hosts[actor.host]
            # As in a topology, these keys are there only where they say something.
            optional = {"model": actor.model, "engine": actor.engine, "node": status.node}
            place = {"name": name, "kind": actor.kind, "host": actor.host}
            place |= {key: value for key, value in optional.items() if value}
            rows.append(place | {"pid": status.pid, "state": status.state, "restarts": status.restarts})
        return rows

    async def _reload_keys(self, call: Call) -> web.Response:
        if not self._deployment.access.key_file:
            raise RequestError("There is no key file. Start the server with --api-key-file.", status=409)
        # One that is starting reads the file anyway, but one that cannot be reached may go on serving.
        hosts = [host for host in self.hosts.values() if host.state in ("running", "unreachable")]
        others = {name for host in hosts for name, actor in host.actors.items() if actor.kind == "gateway"}
        count, others = self._load_keys(), others - {self._peers.name}
        calls = (self._peers.call(name, self._load_keys) for name in others)
        for name, result in zip(others, await asyncio.gather(*calls, return_exceptions=True), strict=True):
            if isinstance(result, RequestError):
                raise RequestError(
                    f"The gateway {name!r} has not read its keys. {result.message}", status=result.status
                )
        return json_response({"keys": count})

    def _load_keys(self) -> int:
        try:
            return self._access.load_keys()
        except SetupError as error:
            raise RequestError(f"{error}\nThe earlier keys still hold.", status=409) from None
