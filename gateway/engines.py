"""The routes that list, drain and resume engines. Only the routers know them, so each request asks those."""

import asyncio
import itertools
from collections.abc import Callable
from functools import partial

from aiohttp import web
from msgspec.structs import asdict

from greenroom.gateway.errors import Json
from greenroom.gateway.route import Call, Route, json_response
from greenroom.spec.errors import RequestError, suggest
from greenroom.transport.messages import AskEngines, EngineRow, EngineRows


class Engines:
    def __init__(self, routers: dict[str, str], send: Callable[[str, object], None]) -> None:
        self._routers = routers  # the name in the API of each one's model
        self._send = send
        self._up: set[str] = set()
        self._numbers = itertools.count()
        # The router asked, and its answer: None if it went down, as one that hangs will.
        self._questions: dict[int, tuple[str, asyncio.Future[list[EngineRow] | None]]] = {}

    def routes(self) -> list[Route]:
        path, drain, resume = "/admin/engines", partial(self._change, True), partial(self._change, False)
        return [
            Route("GET", path, self._list, "Each engine's role, state and load"),
            Route("POST", path + "/{name}/drain", drain, "Place nothing more on an engine", access="admin"),
            Route("POST", path + "/{name}/resume", resume, "Use a drained engine again", access="admin"),
        ]

    def peer_up(self, name: str) -> None:
        self._up.add(name)

    def peer_down(self, name: str) -> None:
        self._up.discard(name)
        for router, answer in self._questions.values():
            if router == name and not answer.done():
                answer.set_result(None)

    def deliver(self, message: EngineRows) -> None:
        if (question := self._questions.get(message.number)) and not question[1].done():
            question[1].set_result(message.rows)

    async def _list(self, call: Call) -> web.Response:
        rows, silent = await self._ask_all()
        if silent:
            raise _unavailable(silent)
        return json_response({"engines": rows})

    async def _change(self, drain: bool, call: Call) -> web.Response:
        name = call.http.match_info["name"]
        # No engine has a name that cannot be encoded, and no message can.
        rows, silent = await self._ask_all(name if name.isascii() else None, drain)
        if named := [row for row in rows if row["name"] == name]:
            return json_response({"engines": named})
        if silent:
            raise _unavailable(silent)
        cure = suggest(name, {row["name"] for row in rows}) if rows else "None has joined yet."
        raise RequestError(f"There is no engine named {name!a:.200}. {cure}", "name", 404)

    async def _ask_all(self, engine: str | None = None, drain: bool = False) -> tuple[list[Json], list[str]]:
        """Every engine's row, and the models whose router gave none."""
        answers = await asyncio.gather(*(self._ask(router, engine, drain) for router in self._routers))
        by_model = dict(zip(self._routers.values(), answers, strict=True))
        rows = [{"model": model} | asdict(row) for model, answer in by_model.items() for row in answer or ()]
        return rows, [model for model, answer in by_model.items() if answer is None]

    async def _ask(self, router: str, engine: str | None, drain: bool) -> list[EngineRow] | None:
        if router not in self._up:
            return None
        number = next(self._numbers)
        answer: asyncio.Future[list[EngineRow] | None] = asyncio.Future()
        self._questions[number] = router, answer
        self._send(router, AskEngines(number, engine, drain))
        try:
            return await answer
        finally:
            del self._questions[number]


def _unavailable(models: list[str]) -> RequestError:
    return RequestError(f"The router of {models[0]!r} is not running. Try again.", status=503)
