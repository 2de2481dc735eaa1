"""A failure as Anthropic's error object."""

from greenroom.gateway.errors import Json
from greenroom.spec.errors import RequestError

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error(error: RequestError) -> Json:
    kind = _KINDS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.message
    if message.startswith("This model's maximum context length"):
        message = f"prompt is too long: {message}"  # the words on which agents shorten their history
    return {"type": "error", "error": {"type": kind, "message": message}}
