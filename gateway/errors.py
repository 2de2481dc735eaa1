"""Every failure as OpenAI's error object."""

import logging
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from greenroom.spec.errors import RequestError

log = logging.getLogger(__name__)


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def error_body(error: RequestError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = HTTPStatus(error.status).name.lower()
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


@web.middleware
async def as_openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as refusal:
        error = refusal
    except web.HTTPError as refusal:
        error = RequestError(f"{request.method} {request.path}: {refusal.text}", status=refusal.status)
    except web.RequestPayloadError:
        error = RequestError("The request's body could not be read.")
    except Exception:
        log.exception("Could not answer %s %r", request.method, request.path)
        error = RequestError("The server failed to answer this request.", status=500)
    response = json_response(error_body(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response
