"""A failure as OpenAI's error object."""

from http import HTTPStatus
from typing import Any

from greenroom.spec.errors import RequestError

Json = dict[str, Any]


def openai_error(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = HTTPStatus(error.status).name.lower()
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


def renamed(error: RequestError, names: dict[str, str]) -> RequestError:
    """The same error in a dialect's own words, given its name for each internal field."""
    message = error.message
    for internal, own in names.items():
        message = message.replace(f"`{internal}`", f"`{own}`")
    return RequestError(message, names.get(error.param or "", error.param), error.status)
