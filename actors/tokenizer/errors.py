"""The error for a prompt that does not fit."""

from greenroom.spec.errors import RequestError


def too_long(limit: int, problem: str, field: str) -> RequestError:
    # Clients recognise this error by its opening words.
    return RequestError(f"This model's maximum context length is {limit} tokens, but {problem}.", field)
