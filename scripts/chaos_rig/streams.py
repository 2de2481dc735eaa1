"""Reads a stream into a form that does not depend on how it was chunked, and compares two such."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp
from launch import Json, ServerError, stream

from chaos_rig.requests import Request
from greenroom.cli.bench.client import FAILURES, open_session

_REFERENCE_CLIENTS = 16


@dataclass
class Stream:
    request: Request
    answer: Json = field(default_factory=dict)
    num_tokens: int = 0
    state: str = "unsent"  # then open, and then whole, hung up or failed
    error: str = ""

    async def read(self, session: aiohttp.ClientSession, url: str, on_chunk: Callable[[], None]) -> None:
        self.state, limit = "open", self.request.hangs_up_after
        try:
            async with contextlib.aclosing(
                stream(session, url + self.request.path, self.request.body)
            ) as chunks:
                async for chunk in chunks:
                    self.add(chunk)
                    on_chunk()
                    if limit and self.num_tokens >= limit:
                        self.state = "hung up"
                        return
            self.state = "whole"
        except FAILURES as error:
            self.state, self.error = "failed", f"{type(error).__name__}: {error}"

    def add(self, chunk: Json) -> None:
        if usage := chunk.get("usage"):
            del usage["prompt_tokens_details"]["cached_tokens"]  # the one thing that may differ
            _join(self.answer, {"usage": usage})
        for choice in chunk["choices"]:
            self.num_tokens += len(choice["token_ids"])
            _join(self.answer, {f"choice {choice.pop('index')}": choice})


def _join(whole: Json, part: Json) -> None:
    """Whatever comes twice adds up, so that a repeated end or count shows as a difference too."""
    for key, value in part.items():
        if isinstance(value, dict):
            _join(whole.setdefault(key, {}), value)
        elif value is not None:
            whole[key] = whole[key] + value if key in whole else value


def difference(got: Any, expected: Any, is_partial: bool, where: str = "") -> str | None:
    """The first place where they differ. A partial answer need only be the start of the expected one."""
    if isinstance(got, dict) and isinstance(expected, dict):
        keys = got if is_partial else expected | got
        found = (difference(got.get(key), expected.get(key), is_partial, f"{where}/{key}") for key in keys)
        return next(filter(None, found), None)
    if isinstance(got, list | str) and isinstance(expected, list | str):
        if got == (expected[: len(got)] if is_partial else expected):
            return None
        pairs = enumerate(zip(got, expected, strict=False))
        at = next((index for index, (one, other) in pairs if one != other), min(len(got), len(expected)))
        got, expected, where = got[at : at + 4], expected[at : at + 4], f"{where} from {at}"
    return None if got == expected else f"{where}: {got!r:.200} instead of {expected!r:.200}"


def judge(got: Stream, reference: Stream) -> tuple[str, str | None]:
    """A word for what became of a stream, and the problem if it is one."""
    settings = {key: value for key, value in got.request.body.items() if key not in ("prompt", "messages")}
    name = f"Stream {got.request.number} ({settings!r:.300})"
    if got.state == "unsent":
        return "unsent", f"{name} was never sent."
    if got.state in ("open", "failed"):
        return "lost", f"{name} was lost after {got.num_tokens} tokens. {got.error or 'It never ended.'}"
    if found := difference(got.answer, reference.answer, is_partial=got.state == "hung up"):
        return "altered", f"{name} was altered at {found}"
    return "identical" if got.state == "whole" else "identical until they hung up", None


async def reference_streams(url: str, requests: list[Request], patience_s: float) -> list[Stream]:
    """Each read to its end, from a server that nothing disturbs."""
    streams = [Stream(replace(request, hangs_up_after=None)) for request in requests]
    waiting = iter(streams)

    async def client(session: aiohttp.ClientSession) -> None:
        for each in waiting:
            await each.read(session, url, lambda: None)

    async with open_session({}, patience_s * _REFERENCE_CLIENTS) as session:
        await asyncio.gather(*(client(session) for _ in range(_REFERENCE_CLIENTS)))
    if failed := next((each for each in streams if each.error), None):
        raise ServerError(f"The `default` topology failed stream {failed.request.number}. {failed.error}")
    return streams
