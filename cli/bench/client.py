"""Sends requests to an OpenAI-compatible server, and notes when each part of each stream arrives."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from tqdm import tqdm

from greenroom.cli.bench.report import Outcome
from greenroom.cli.bench.workloads import Conversation, Request, Synthetic
from greenroom.spec.errors import SetupError

_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


@dataclass(frozen=True, kw_only=True)
class Target:
    """The server, and how to word a request for it."""

    base_url: str
    model: str
    headers: dict[str, str]
    timeout: float
    chat: bool
    seed: int
    token_ids: range
    extra_body: dict[str, Any]

    def word(self, request: Request) -> tuple[str, bytes]:
        """The request's URL and body."""
        body = {
            "model": self.model,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        prompt = request.prompt
        if isinstance(prompt, Synthetic):
            body["ignore_eos"] = True  # or the answer to nonsense would end at once
            prompt = prompt.text(self.seed) if self.chat else prompt.token_ids(self.seed, self.token_ids)
        if isinstance(prompt, str) and self.chat:
            prompt = Conversation([{"role": "user", "content": prompt}])
        if isinstance(prompt, Conversation):
            path, body["messages"] = "chat/completions", prompt.messages
        else:
            path, body["prompt"] = "completions", prompt
        fields = {name: value for name, value in (body | self.extra_body).items() if value is not None}
        return f"{self.base_url}/{path}", json.dumps(fields).encode()


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    def has_output(self) -> bool:
        """A chat stream may open with the role alone, long before the first token."""
        return bool(self.text) or any(map((self.delta or {}).get, _OUTPUT_FIELDS))


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None

    def has_output(self) -> bool:
        return any(choice.has_output() for choice in self.choices or ())

    def ends(self) -> bool:
        return any(choice.finish_reason for choice in self.choices or ())


class ReplyError(Exception):
    pass


FAILURES = (ReplyError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError)


def _message(body: bytes) -> str:
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:200]


def _cause(error: Exception, timeout: float) -> str:
    if isinstance(error, TimeoutError):
        return f"No complete reply within {timeout:g} s"
    return str(error) if isinstance(error, ReplyError) else f"{type(error).__name__}: {error}"


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ReplyError(f"HTTP {response.status}: {_message(await response.read())}")


def open_session(headers: dict[str, str], timeout: float | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # the default of 100 would cap the load unseen
        headers={"Content-Type": "application/json"} | headers,
        timeout=aiohttp.ClientTimeout(total=timeout),
        read_bufsize=1 << 22,  # bounds the length of an event
    )


async def first_model(base_url: str, headers: dict[str, str], timeout: float) -> str:
    """The first that can generate. A server that does not say is taken to list only such models."""
    url = f"{base_url}/models"
    try:
        async with (
            open_session(headers, timeout) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            await _check_status(response)
            cards = json.loads(await response.read())["data"]
            for card in cards:
                if card.get("task", "generate") == "generate":
                    return str(card["id"])
            raise ReplyError("It has none that generates text.")
    except (*FAILURES, LookupError, TypeError, AttributeError) as error:
        raise SetupError(
            f"Could not read a list of models at {url}. {_cause(error, timeout)}",
            "Check the URL, any --api-key, and that the server is up. If it lists no models, give --model.",
        ) from None


async def read_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[Chunk]:
    """Raises for a refusal, for an error in the stream, and for a stream that is cut short."""
    await _check_status(response)
    began = finished = False
    async for line in response.content:
        name, _, data = line.partition(b":")
        if name != b"data" or not (data := data.strip()):
            continue
        if data == b"[DONE]":
            finished = True
            continue  # reading to the end lets the connection be used again
        try:
            chunk = msgspec.json.decode(data.decode(errors="replace"), type=Chunk)
        except msgspec.DecodeError as error:
            raise ReplyError(f"The stream held an event that is not a completion: {error}") from None
        if chunk.error:
            raise ReplyError(f"Error in the stream: {_message(data)}")
        finished |= chunk.ends()
        began = began or chunk.has_output() or chunk.ends()
        yield chunk
    if not began:
        raise ReplyError(f"The reply ({response.content_type}) held no streamed completion")
    if not finished:
        raise ReplyError("The stream ended before its completion did")


async def _read_stream(response: aiohttp.ClientResponse, outcome: Outcome, origin: float) -> None:
    async for chunk in read_chunks(response):
        # An answer of special tokens alone shows no text, so its end is its first sign.
        if chunk.has_output() or (chunk.ends() and not outcome.arrivals):
            outcome.arrivals.append(time.perf_counter() - origin)
        if usage := chunk.usage:
            outcome.prompt_tokens, outcome.completion_tokens = usage.prompt_tokens, usage.completion_tokens
            outcome.cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens


async def send_all(target: Target, requests: list[Request], concurrency: int | None) -> list[Outcome]:
    """Keeps `concurrency` requests open or, without it, sends each at its time however many are open."""
    origin = time.perf_counter()
    slots = asyncio.Semaphore(concurrency or len(requests))

    async def send(request: Request) -> Outcome:
        url, body = target.word(request)
        outcome = Outcome(sent=time.perf_counter() - origin)
        try:
            async with session.post(url, data=body, allow_redirects=False) as response:
                await _read_stream(response, outcome, origin)
        except FAILURES as error:
            outcome.error = _cause(error, target.timeout)
        outcome.ended = time.perf_counter() - origin
        slots.release()
        progress.update()
        return outcome

    tasks = []
    with tqdm(total=len(requests), unit="request", leave=False, disable=None) as progress:
        async with open_session(target.headers, target.timeout) as session, asyncio.TaskGroup() as group:
            for request in requests:
                await slots.acquire()
                if concurrency is None:
                    await asyncio.sleep(origin + request.arrival - time.perf_counter())
                tasks.append(group.create_task(send(request)))
    return [task.result() for task in tasks]
