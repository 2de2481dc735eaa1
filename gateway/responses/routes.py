"""The handlers of /v1/responses."""

import asyncio
import secrets
from functools import partial

import msgspec
from aiohttp import web
from msgspec.structs import replace

from greenroom.gateway.errors import Json, renamed
from greenroom.gateway.models import Model
from greenroom.gateway.openai.translate import chat_request
from greenroom.gateway.responses.mcp_history import approved_calls
from greenroom.gateway.responses.mcp_loop import McpLoop
from greenroom.gateway.responses.mcp_tools import select_sources
from greenroom.gateway.responses.names import ResponseNames
from greenroom.gateway.responses.replies import ResponseReply
from greenroom.gateway.responses.requests import InputItem, McpToolList, ResponseBody
from greenroom.gateway.responses.tools import ToolSet
from greenroom.gateway.responses.translate import (
    FIELD_NAMES,
    chat_body,
    chat_messages,
    input_items,
    outline,
    placed_messages,
)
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
    items = input_items(body.input)
    asked, tools = [message for message, _ in placed_messages(items)], await _tools(service, call, model)

    def keep(response: Json) -> None:
        if body.store:
            call.unstored += peers.keep(
                store.put, tenant, response, asked + chat_messages(response["output"])
            )

    options, conversation, inquiry = body.prompt_cache_options, earlier + asked, None
    if options.comparison_response_id or options.diagnose:
        inquiry = Inquiry(ResponseNames(body, len(earlier), tools), options.comparison_response_id)
    try:
        request = replace(
            chat_request(chat_body(body, conversation, tools), model.defaults),
            request_id=f"resp_{secrets.token_hex(16)}",
            outline=outline(body.instructions, conversation),
        )
        approved = approved_calls(items, conversation)
        if tools.mcp_sources:
            loop = McpLoop(service, call, model, tools, conversation, request)
            return await loop.answer(keep, await _listed_labels(service, call, items), approved, inquiry)
        if approved:
            raise RequestError("`input` approves a call, but `tools` has no allowed MCP server.", "input")
        reply = partial(ResponseReply, body, tools, keep)
        return await service.answer(call, model, request, reply, body.stream, inquiry)
    except RequestError as error:
        raise renamed(error, FIELD_NAMES) from None


async def _tools(service: Service, call: Call, model: Model) -> ToolSet:
    link, tenant = service.toolbox, call.tenant.name
    if sources := select_sources(call.body.tools, link.servers, tenant):
        with service.hold_place(call, model):
            listings = await asyncio.gather(
                *(link.list_tools(tenant, each.name) for each in sources.values())
            )
        for source, listing in zip(sources.values(), listings, strict=True):
            source.learn(listing)
    return ToolSet(call.body.tools, sources)


async def _listed_labels(service: Service, call: Call, items: list[InputItem]) -> set[str]:
    """Of the MCP servers whose tools the client has been told. Their item is not repeated."""
    listed = {item.server_label for item in items if isinstance(item, McpToolList) and not item.error}
    if previous_id := call.body.previous_response_id:
        peers, tenant = service.peers, call.tenant.name
        previous = msgspec.json.decode(
            await peers.call(peers.first, service.responses.get, tenant, previous_id)
        )
        lists = (item for item in previous["output"] if item["type"] == "mcp_list_tools")
        failed = {item["server_label"] for item in lists if item["error"]}
        listed |= {tool["server_label"] for tool in previous["tools"] if tool["type"] == "mcp"} - failed
    return listed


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
