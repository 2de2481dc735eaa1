"""The handlers of /v1/messages."""

from functools import partial

from aiohttp import web

from greenroom.gateway.anthropic.errors import anthropic_error
from greenroom.gateway.anthropic.replies import MessageReply
from greenroom.gateway.anthropic.requests import CountBody, MessagesBody
from greenroom.gateway.anthropic.translate import count_request, field_names, message_request
from greenroom.gateway.errors import renamed
from greenroom.gateway.route import Call, Route, json_response
from greenroom.gateway.service import Service
from greenroom.spec.errors import RequestError


def anthropic_routes(service: Service) -> list[Route]:
    post = partial(Route, "POST", error_shape=anthropic_error)
    return [
        post("/v1/messages", partial(_answer, service), "Answer a chat, in Anthropic's form", MessagesBody),
        post("/v1/messages/count_tokens", partial(_count, service), "Count a chat's tokens", CountBody),
    ]


async def _answer(service: Service, call: Call) -> web.StreamResponse:
    body: MessagesBody = call.body
    model = service.model(body.model, "generate")
    try:
        request = message_request(body, model.defaults)
        return await service.answer(call, model, request, partial(MessageReply, body), body.stream)
    except RequestError as error:
        raise renamed(error, field_names(body)) from None


async def _count(service: Service, call: Call) -> web.Response:
    body: CountBody = call.body
    model = service.model(body.model, "generate")
    try:
        exchange, _ = await service.collect(call, model, count_request(body, model.defaults))
    except RequestError as error:
        raise renamed(error, field_names(body)) from None
    return json_response({"input_tokens": exchange.prompt_tokens})
