from aiohttp import web

from greenroom.gateway.route import Call, Route, json_response


def openapi_route(routes: list[Route]) -> Route:
    async def show(call: Call) -> web.Response:
        return json_response({})

    return Route("GET", "/openapi.json", show, "This document")
