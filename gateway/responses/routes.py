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
from greenroom.gateway.responses.store import ResponseStore
from greenroom.gateway.responses.tools import Toolbox
from greenroom.gateway.responses.translate import FIELD_NAMES, chat_body, chat_messages, outline
from greenroom.gateway.route import Call, Route, json_response
from greenroom.gateway.service import Service
from greenroom.gateway.sessions.watch import Inquiry
from greenroom.spec.errors import RequestError


def responses_routes(service: Service) -> list[Route]:
    store, one = ResponseStore(), "/v1/responses/{response_id}"
    return [
        Route("POST", "/v1/responses", partial(_create, service, store), "Make a response", ResponseBody),
        Route("GET", one, partial(_show, store), "A stored response"),
        Route("DELETE", one, partial(_delete, service, store), "Forget a stored response"),
    ]


async def _create(service: Service, store: ResponseStore, call: Call) -> web.StreamResponse:
    body: ResponseBody = call.body
    model, tenant = service.model(body.model, "generate"), call.tenant.name
    earlier = store.conversation(tenant, body.previous_response_id) if body.previous_response_id else []
    asked, tools = chat_messages(body.input), Toolbox(body.tools)

    def keep(response: Json) -> None:
        if body.store:
            store.put(tenant, response, asked + chat_messages(response["output"]))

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


async def _show(store: ResponseStore, call: Call) -> web.Response:
    if call.http.query.get("stream", "false") != "false":
        raise RequestError("`stream` is not supported for a stored response.", "stream")
    response = store.get(call.tenant.name, call.http.match_info["response_id"])
    return web.Response(body=response, content_type="application/json")


async def _delete(service: Service, store: ResponseStore, call: Call) -> web.Response:
    id = call.http.match_info["response_id"]
    store.delete(call.tenant.name, id)
    service.history.forget(call.tenant.name, ("response", id))
    return json_response({"id": id, "object": "response", "deleted": True})
