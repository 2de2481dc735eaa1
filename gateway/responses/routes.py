"""The handlers of /v1/responses."""

import secrets
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from greenroom.gateway.errors import Json, renamed
from greenroom.gateway.openai.translate import chat_request
from greenroom.gateway.responses.names import ResponseNames
from greenroom.gateway.responses.replies import ResponseReply
from greenroom.gateway.responses.requests import ResponseBody
from greenroom.gateway.responses.tools import Toolbox
from greenroom.gateway.responses.translate import FIELD_NAMES, chat_body, chat_messages, outline
from greenroom.gateway.route import Call, Route, json_response
from greenroom.gateway.service import Service
from greenroom.gateway.sessions.history import Label
from greenroom.gateway.sessions.watch import Inquiry
from greenroom.spec.errors import RequestError


def responses_routes(service: Service) -> list[Route]:
    one = "/v1/responses/{response_id}"
    return [
        Route("POST", "/v1/responses", partial(_create, service), "Make a response", ResponseBody),
        Route("GET", one, partial(_show, service), "A stored response"),
        Route("DELETE", one, partial(_delete, service), "Forget a stored response"),
    ]


async def _create(service: Service, call: Call) -> web.StreamResponse:
    body: ResponseBody = call.body
    model, tenant = service.model(body.model, "generate"), call.tenant.name
    peers, store, previous_id = service.peers, service.responses, body.previous_response_id
    earlier = await peers.call(peers.first, store.conversation, tenant, previous_id) if previous_id else []
    asked, tools = chat_messages(body.input), Toolbox(body.tools)

    def keep(response: Json) -> None:
        if body.store:
            call.unstored += peers.keep(
                store.put, tenant, response, asked + chat_messages(response["output"])
            )

    reply = partial(ResponseReply, body, tools, keep)
    options, conversation, inquiry = body.prompt_cache_options, earlier + asked, None
    if options.comparison_response_id or options.diagnose:
        inquiry = Inquiry(ResponseNames(body, len(earlier), tools), options.comparison_response_id)
    try:
        request = replace(
            chat_request(chat_body(body, conversation, tools), model.defaults),
            request_id=f"resp_{secrets.token_hex(16)}",
            outline=outline(body.instructions, conversation),
        )
        return await service.answer(call, model, request, reply, body.stream, inquiry)
    except RequestError as error:
        raise renamed(error, FIELD_NAMES) from None


async def _show(service: Service, call: Call) -> web.Response:
    if call.http.query.get("stream", "false") != "false":
        raise RequestError("`stream` is not supported for a stored response.", "stream")
    peers, id = service.peers, call.http.match_info["response_id"]
    response = await peers.call(peers.first, service.responses.get, call.tenant.name, id)
    return web.Response(body=response, content_type="application/json")


async def _delete(service: Service, call: Call) -> web.Response:
    peers, id = service.peers, call.http.match_info["response_id"]
    label: Label = ("response", id)
    await peers.call(peers.first, service.responses.delete, call.tenant.name, id)
    await peers.call(peers.first, service.history.forget, call.tenant.name, label)
    return json_response({"id": id, "object": "response", "deleted": True})
