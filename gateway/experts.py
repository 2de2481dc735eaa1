"""The routes that list expert workers and change their number. Only the balancers know them."""

import asyncio
from functools import partial
from typing import Annotated

from aiohttp import web
from msgspec import Meta
from msgspec.structs import asdict

from greenroom.gateway.bodies import Body
from greenroom.gateway.errors import Json
from greenroom.gateway.models import Model, find_model
from greenroom.gateway.questions import Questions
from greenroom.gateway.route import Call, Route, json_response
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import AskExperts, ExpertRows

_FIELD = "expert_parallel_size"
Size = Annotated[int, Meta(ge=1, lt=2**31)]


class ScaleBody(Body):
    expert_parallel_size: Size | None = None
    new_data_parallel_size: Size | None = None  # vLLM's name for it
    model: str | None = None


class Experts:
    def __init__(self, models: list[Model], balancers: dict[Model, str], questions: Questions) -> None:
        self._models = models
        self._balancers = balancers
        self._questions = questions

    def routes(self) -> list[Route]:
        summary = "Change the number of expert workers"
        return [
            Route("GET", "/admin/experts", self._list, "Each expert worker's state and load"),
            Route("POST", "/scale_elastic_ep", self._scale, summary, ScaleBody, access="admin"),
        ]

    async def _list(self, call: Call) -> web.Response:
        answers = await asyncio.gather(*map(self._ask, self._balancers))
        return json_response({"workers": [row for rows in answers for row in rows]})

    async def _scale(self, call: Call) -> web.Response:
        body: ScaleBody = call.body
        sizes = {body.expert_parallel_size, body.new_data_parallel_size} - {None}
        if len(sizes) != 1:
            raise RequestError(f"Give the number of expert workers once, as `{_FIELD}`.", _FIELD)
        named = [find_model(self._models, body.model, ())] if body.model else self._models
        if not (models := [model for model in named if model in self._balancers]):
            whose = f"The model {body.model!r}" if body.model else "This server"
            raise RequestError(f"{whose} has no expert workers.", status=409)
        if len(models) > 1:
            raise RequestError("Several models have expert workers. Name one as `model`.", "model")
        return json_response({"workers": await self._ask(models[0], sizes.pop())})

    async def _ask(self, model: Model, size: int | None = None) -> list[Json]:
        question = partial(AskExperts, self._questions.gateway, size=size)
        answer: ExpertRows | None = await self._questions.ask(self._balancers[model], question)
        if answer is None:
            raise RequestError(f"The balancer of {model.names[0]!r} is not running. Try again.", status=503)
        if answer.problem:
            raise RequestError(answer.problem, _FIELD)
        return [{"model": model.names[0]} | asdict(row) for row in answer.rows]
