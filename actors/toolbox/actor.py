"""The toolbox actor. Each question is a task, which ends with its answer or with whoever asked."""

import asyncio
import logging

from greenroom.actors.toolbox.server import AllowedServer
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, Runtime
from greenroom.transport.messages.tools import (
    INVALID_PARAMS,
    CallTool,
    CancelTool,
    ListTools,
    ToolList,
    ToolResult,
)

_UNKNOWN = "The toolbox's topology has no such MCP server."


class ToolboxActor(Actor):
    needs_event_loop = True

    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        logging.getLogger("mcp").setLevel(logging.CRITICAL)  # it quotes messages, which hold users' text
        self._servers = {name: AllowedServer(name, spec) for name, spec in deployment.topology.mcp.items()}
        self._tasks: dict[tuple[str, int], asyncio.Task[None]] = {}  # by gateway and number

    def handle(self, message: object) -> None:
        match message:
            case ListTools(gateway, number) | CallTool(gateway, number):
                task = self._tasks[gateway, number] = asyncio.create_task(self._answer(message))
                task.add_done_callback(lambda _: self._tasks.pop((gateway, number), None))
            case CancelTool(gateway, number) if (gateway, number) in self._tasks:
                self._tasks.pop((gateway, number)).cancel()
            case PeerDown(name):
                for key in [key for key in self._tasks if key[0] == name]:
                    self._tasks.pop(key).cancel()

    async def _answer(self, ask: ListTools | CallTool) -> None:
        server, number = self._servers.get(ask.server), ask.number
        if isinstance(ask, ListTools):
            self.send(ask.gateway, await server.list_tools(ask) if server else ToolList(number, [], _UNKNOWN))
        else:
            unknown = ToolResult(number, _UNKNOWN, True, INVALID_PARAMS)
            self.send(ask.gateway, await server.call(ask) if server else unknown)
