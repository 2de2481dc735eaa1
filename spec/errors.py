"""Errors that a person can fix, which are shown as a message and never as a traceback."""

import difflib
from collections.abc import Iterable


class SetupError(Exception):
    """The server cannot start as asked. The message names the cause, then the cure."""

    def __init__(self, cause: str, cure: str = "") -> None:
        super().__init__(f"{cause}\n{cure}".rstrip())


class RequestError(Exception):
    """A request cannot be served. `param` is the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status


def suggest(word: str, choices: Iterable[str]) -> str:
    """The cure for a misspelt name."""
    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(names)}."
