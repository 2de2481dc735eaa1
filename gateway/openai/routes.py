"""The handlers of OpenAI's completion and model routes."""

import time
from collections.abc import Callable
from functools import partial

from aiohttp import web

from greenroom.gateway.errors import Json, renamed
from greenroom.gateway.models import Model
from greenroom.gateway.openai.replies import ChatReply, CompletionReply
from greenroom.gateway.openai.requests import ChatBody, CompletionBody, SamplingBody
from greenroom.gateway.openai.translate import chat_request, completion_request
from greenroom.gateway.route import Call, Route, json_response
from greenroom.gateway.service import Reply, Service
from greenroom.gateway.sessions.changes import Names
from greenroom.gateway.sessions.fields import asks_to
from greenroom.gateway.sessions.watch import Inquiry
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Generate

_STARTED = int(time.time())


def openai_routes(service: Service) -> list[Route]:
    complete = partial(_answer, service, completion_request, CompletionReply)
    chat = partial(_answer, service, chat_request, ChatReply)
    return [
        Route("POST", "/v1/chat/completions", chat, "Answer a chat", ChatBody),
        Route("POST", "/v1/completions", complete, "Continue a text", CompletionBody),
        Route("GET", "/v1/models", partial(_list_models, service), "The served models"),
        Route("GET", "/v1/models/{name:.+}", partial(_show_model, service), "One served model"),
    ]


async def _answer(
    service: Service, translate: Callable[..., Generate], shape: Callable[..., Reply], call: Call
) -> web.StreamResponse:
    body: SamplingBody = call.body
    model = service.model(body.model, "generate")
    reply = partial(shape, body, body.model or model.names[0])
    inquiry = None
    if asks_to("diagnose", body.prompt_cache_options):
        inquiry = Inquiry(Names(body.chat_template_kwargs if isinstance(body, ChatBody) else ()))
    try:
        return await service.answer(call, model, translate(body, model.defaults), reply, body.stream, inquiry)
    except RequestError as error:
        if body.max_completion_tokens is None:
            raise
        raise renamed(error, {"max_tokens": "max_completion_tokens"}) from None


async def _list_models(service: Service, call: Call) -> web.Response:
    models = (each for model in service.models for each in (model, *model.adapted()))
    cards = [_card(name, model) for model in models for name in model.names]
    return json_response({"object": "list", "data": cards})


async def _show_model(service: Service, call: Call) -> web.Response:
    name = call.http.match_info["name"]
    return json_response(_card(name, service.model(name)))


def _card(name: str, model: Model) -> Json:
    card = {"id": name, "object": "model", "created": _STARTED, "owned_by": "greenroom"}
    if model.parent:
        card["parent"] = model.parent.names[0]
    return card | {"task": model.task, "max_model_len": model.max_model_len}
