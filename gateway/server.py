"""What every HTTP request goes through: its id, the guards, its body, errors, the log and the span."""

import logging
import re
import secrets
import time
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger
from aiohttp.typedefs import Handler

from greenroom.gateway.access import SOLE_TENANT, Access
from greenroom.gateway.bodies import MAX_BODY_BYTES, parse_body
from greenroom.gateway.errors import openai_error
from greenroom.gateway.route import Call, Route, json_response
from greenroom.spec.errors import RequestError
from greenroom.spec.options import Telemetry
from greenroom.transport.tracing import Attribute, ServerSpan

log = logging.getLogger("greenroom.access")

_REQUEST_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
_CLIENT_LEFT = 499  # nginx's status for it, in the log only
_REPLY_HEADERS = web.RequestKey("reply_headers", dict)


class Server:
    def __init__(self, routes: list[Route], access: Access, telemetry: Telemetry) -> None:
        self.num_answering = 0  # responses not yet wholly written, which a drain waits for
        self.app = web.Application(middlewares=[self._unrouted], client_max_size=MAX_BODY_BYTES)
        self._routes = routes
        self._access = access
        self._telemetry = telemetry
        for route in routes:
            self.app.add_routes([web.route(route.method, route.path, partial(self._serve, route))])
        self.app.on_response_prepare.append(_add_reply_headers)
        server_logger.addFilter(_hide_malformed_request)

    @web.middleware
    async def _unrouted(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """An unknown route is guarded and logged like any other, and refused in its dialect's shape."""
        if (refusal := request.match_info.http_exception) is None:
            return await handler(request)
        if request.method == "OPTIONS" and self._access.allowed_origin(request):
            return await self._serve(Route("GET", "*", _preflight, "", access="anyone"), request)

        async def refuse(call: Call) -> web.StreamResponse:
            raise refusal

        shapes = (r.error_shape for r in self._routes if f"{request.path}/".startswith(f"{r.path}/"))
        route = Route("GET", "*", refuse, "", error_shape=next(shapes, openai_error))
        return await self._serve(route, request)

    async def _serve(self, route: Route, http: web.Request) -> web.StreamResponse:
        began = time.monotonic()
        request_id = http.headers.get("x-request-id", "")
        request_id = request_id if _REQUEST_ID.fullmatch(request_id) else secrets.token_hex(16)
        headers = http[_REPLY_HEADERS] = {"x-request-id": request_id, "request-id": request_id}
        if origin := self._access.allowed_origin(http):
            headers |= {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"}
            headers["Vary"] = "Origin"
        span = None if route.is_polled else ServerSpan(f"{http.method} {route.path}", http.headers)
        call = Call(http, SOLE_TENANT, span.trace if span else "")
        status = _CLIENT_LEFT
        self.num_answering += 1
        try:
            response = await self._answer(route, call, request_id)
            status = response.status
            return response
        finally:
            self.num_answering -= 1
            if span:
                self._report(route, call, request_id, status, time.monotonic() - began, span)

    async def _answer(self, route: Route, call: Call, request_id: str) -> web.StreamResponse:
        http = call.http
        allow = None
        try:
            call.tenant = self._access.admit(http, route.access)
            if route.body:
                call.body = parse_body(await self._read(http, request_id), route.body)
            with call.held:
                return await route.handler(call)
        except RequestError as refusal:
            error = refusal
        except web.HTTPError as refusal:
            error = RequestError(
                f"{http.method} {http.raw_path[:200]!a}: {refusal.text}", status=refusal.status
            )
            allow = refusal.headers.get("Allow")
        except (web.RequestPayloadError, ConnectionError):
            error = RequestError("The request's body could not be read.")
        except Exception:
            log.exception("Could not answer request %s", request_id)
            error = RequestError("The server failed to answer this request.", status=500)
        if error.param:
            call.facts["param"] = error.param if error.param.isidentifier() else "?"
        response = json_response(route.error_shape(error), error.status)
        if error.status in (429, 503):
            response.headers["Retry-After"] = "1"
        elif error.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        elif allow:
            response.headers["Allow"] = allow
        return response

    async def _read(self, http: web.Request, request_id: str) -> bytes:
        if (http.content_length or 0) > MAX_BODY_BYTES:  # before a byte of it is read
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, http.content_length or 0)
        data = await http.read()
        if self._telemetry.log_requests:
            fields = {"request_id": request_id}
            log.info("Request %s: %r", request_id, data.decode(errors="replace"), extra={"fields": fields})
        return data

    def _report(
        self, route: Route, call: Call, request_id: str, status: int, seconds: float, span: ServerSpan
    ) -> None:
        """The route stands for the path, which is the caller's text."""
        method, facts = call.http.method, {"request_id": request_id} | call.facts
        if call.tenant.name:
            facts["tenant"] = call.tenant.name
        standard: dict[str, Attribute] = {
            "http.request.method": method,
            "http.route": route.path,
            "http.response.status_code": status,
        }
        span.end(standard | {f"greenroom.{name}": value for name, value in facts.items()}, status >= 500)
        if self._telemetry.access_log:
            words = " ".join(f"{name}={value}" for name, value in facts.items())
            fields = {"method": method, "route": route.path, "status": status, "seconds": round(seconds, 4)}
            log.info(
                "%s %s %d %.3fs %s",
                method,
                route.path,
                status,
                seconds,
                words,
                extra={"fields": fields | facts},
            )


def _hide_malformed_request(record: logging.LogRecord) -> bool:
    """aiohttp's report quotes the bytes at fault, which may be a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    if not isinstance(error, HttpProcessingError | web.RequestPayloadError):
        return True
    log.warning("Refused a request that is not valid HTTP (%s)", type(error).__name__)
    return False


async def _add_reply_headers(http: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(http.get(_REPLY_HEADERS, {}))


async def _preflight(call: Call) -> web.StreamResponse:
    asked = call.http.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if re.fullmatch(r"[\w, -]*", asked, re.ASCII) else "",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)
