"""The routes that list, drain and resume engines. Only the routers know them, so each request asks those."""

import asyncio
from functools import partial

from aiohttp import web
from msgspec.structs import asdict

from greenroom.gateway.errors import Json
from greenroom.gateway.questions import Questions
from greenroom.gateway.route import Call, Route, json_response
from greenroom.spec.errors import RequestError, suggest
from greenroom.transport.messages import AskEngines, EngineRows

_SURVEY_S = 2.0


class Engines:
    def __init__(self, routers: dict[str, str], questions: Questions) -> None:
        self._routers = routers  # the name in the API of each one's model
        self._questions = questions

    def routes(self) -> list[Route]:
        path, drain, resume = "/admin/engines", partial(self._change, True), partial(self._change, False)
        return [
            Route("GET", path, self._list, "Each engine's role, state and load"),
            Route("POST", path + "/{name}/drain", drain, "Place nothing more on an engine", access="admin"),
            Route("POST", path + "/{name}/resume", resume, "Use a drained engine again", access="admin"),
        ]

    async def survey(self) -> tuple[list[Json], list[Json]]:
        """The engines and pools, for a scrape, which a frozen router must not hold up."""
        rows, pools, _ = await self._ask_all(timeout_s=_SURVEY_S)
        return rows, pools

    async def _list(self, call: Call) -> web.Response:
        rows, pools, silent = await self._ask_all()
        if silent:
            raise _unavailable(silent)
        return json_response({"engines": rows} | ({"pools": pools} if pools else {}))

    async def _change(self, drain: bool, call: Call) -> web.Response:
        name = call.http.match_info["name"]
        # No engine has a name that cannot be encoded, and no message can.
        rows, _, silent = await self._ask_all(name if name.isascii() else None, drain)
        if named := [row for row in rows if row["name"] == name]:
            return json_response({"engines": named})
        if silent:
            raise _unavailable(silent)
        cure = suggest(name, {row["name"] for row in rows}) if rows else "None has joined yet."
        raise RequestError(f"There is no engine named {name!a:.200}. {cure}", "name", 404)

    async def _ask_all(
        self, engine: str | None = None, drain: bool = False, timeout_s: float | None = None
    ) -> tuple[list[Json], list[Json], list[str]]:
        """Every engine's row, every pool's, and the models whose router gave none."""
        answers = await asyncio.gather(*(self._ask(name, engine, drain, timeout_s) for name in self._routers))
        heard = {model: each for model, each in zip(self._routers.values(), answers, strict=True) if each}
        rows = [{"model": model} | asdict(row) for model, answer in heard.items() for row in answer.rows]
        pools = [{"model": model} | asdict(row) for model, answer in heard.items() for row in answer.pools]
        return rows, pools, [model for model in self._routers.values() if model not in heard]

    async def _ask(
        self, router: str, engine: str | None, drain: bool, timeout_s: float | None
    ) -> EngineRows | None:
        question = partial(AskEngines, engine=engine, drain=drain, gateway=self._questions.gateway)
        answer: asyncio.Future[EngineRows | None] = self._questions.ask(router, question)
        try:
            return await asyncio.wait_for(answer, timeout_s)
        except TimeoutError:
            return None


def _unavailable(models: list[str]) -> RequestError:
    return RequestError(f"The router of {models[0]!r} is not running. Try again.", status=503)
