"""A node's answers to an orchestrator's probes. They come from the supervisor's own loop."""

import socket

from aiohttp import web

from greenroom.actors.supervisor import Supervisor


class Probes:
    def __init__(self, supervisor: Supervisor, node: str) -> None:
        self._supervisor = supervisor
        self._node = node
        self._has_started = False
        application = web.Application()
        for path in ("live", "started", "ready"):
            application.router.add_get(f"/{path}", getattr(self, f"_{path}"))
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)

    async def start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _live(self, request: web.Request) -> web.Response:
        """A host that fails is this supervisor's to restart, so only its own silence is a fault."""
        return _answer(None)

    async def _started(self, request: web.Request) -> web.Response:
        problem = None if self._has_started else self._host_down()
        self._has_started = not problem
        return _answer(problem)

    async def _ready(self, request: web.Request) -> web.Response:
        if self._supervisor.is_draining:
            return _answer("the node is stopping")
        running = (host for host in self._supervisor.roster().values() if host.state == "running")
        has_router = any(actor.kind == "router" for host in running for actor in host.actors.values())
        return _answer(self._host_down() or (None if has_router else "no router is in reach"))

    def _host_down(self) -> str | None:
        for name, host in self._supervisor.roster().items():
            if host.node == self._node and host.state not in ("running", "standby"):
                return f"host {name} is {host.state}"
        return None


def _answer(problem: str | None) -> web.Response:
    return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")
