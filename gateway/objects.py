"""Reading an object inside a body, once its `type` has shown what it is."""

import re
from typing import Any

import msgspec

from greenroom.gateway.errors import Json
from greenroom.spec.errors import RequestError


def read_object(given: Json, kind: Any, place: str) -> Any:
    """For an object that the body cannot type, because its `type` may be absent or one of an open set."""
    try:
        return msgspec.convert({name: value for name, value in given.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        message = f"`{place}{inner.rstrip('`')[:200]}` is not valid: {problem[:200]}."
        raise RequestError(message, re.split(r"\W", place)[0]) from None
