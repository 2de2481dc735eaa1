"""An OpenAI-compatible endpoint that the operator configured. No client's key or header reaches it."""

import asyncio
import contextlib
import io
import logging
from functools import cached_property

import aiohttp
import msgspec

from greenroom.actors.conductor.subcalls import Listener
from greenroom.actors.conductor.upstream_chunks import ChunkReader, StreamError
from greenroom.actors.conductor.upstream_requests import check_request, upstream_body
from greenroom.spec.conducting import UpstreamSpec, upstream_key
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Generate, Progress
from greenroom.transport.rate_limit import Warnings

log = logging.getLogger(__name__)

MAX_ANSWER_BYTES = 128 << 20
_MAX_ERROR_BYTES = 16 << 10
_MAX_ERROR_CHARACTERS = 500
_CLIENTS_FAULTS = (400, 413, 422)


class Upstream:
    def __init__(self, name: str, spec: UpstreamSpec) -> None:
        self._name = name
        self._spec = spec
        self._key = upstream_key(name, spec)
        self._warnings = Warnings(log)

    @cached_property
    def session(self) -> aiohttp.ClientSession:
        """With no cookies, which would pass between tenants. The gateways' quotas bound the connections."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        )

    def check(self, request: Generate) -> None:
        check_request(self._name, self._spec, request)

    async def run(self, request: Generate, listener: Listener) -> None:
        """Cancelling this closes the connection, which is how an upstream hears of an abort."""
        self.check(request)
        try:
            async with asyncio.timeout(self._spec.timeout_s), await self._post(request) as response:
                if response.status != 200:
                    raise await self._refusal(response)
                await self._stream(request, response, listener)
        except TimeoutError:
            raise self._failure("did not answer in time", 504) from None
        except aiohttp.ClientError as error:  # its text has the address, which is not for clients
            raise self._failure(f"could not be reached, or hung up ({type(error).__name__})") from None
        except StreamError:
            raise self._failure("failed in the middle of its answer") from None
        except ValueError as error:
            raise self._failure(f"gave a malformed answer: {error}") from None

    async def _post(self, request: Generate) -> aiohttp.ClientResponse:
        path, body = upstream_body(self._spec, request)
        url, data = self._spec.url.rstrip("/") + path, io.BytesIO(msgspec.json.encode(body))
        async with asyncio.timeout(self._spec.read_timeout_s):
            return await self.session.post(url, data=data, allow_redirects=False)

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        async with asyncio.timeout(self._spec.read_timeout_s):
            return await response.content.readany()

    async def _stream(self, request: Generate, response: aiohttp.ClientResponse, listener: Listener) -> None:
        if response.content_type != "text/event-stream":
            raise ValueError("it is not an event stream")
        reader, size = ChunkReader(request.n), 0
        while not reader.is_done and (data := await self._read(response)):
            if (size := size + len(data)) > MAX_ANSWER_BYTES:
                raise ValueError(f"it has more than {MAX_ANSWER_BYTES} bytes")
            if deltas := reader.feed(data):
                await listener(Progress(request.request_id, deltas, reader.usage))
        deltas = reader.finish()
        await listener(Progress(request.request_id, deltas, reader.usage, is_last=True))

    async def _refusal(self, response: aiohttp.ClientResponse) -> RequestError:
        """Only the client's own mistakes are quoted. Other errors may describe the operator's account."""
        if response.status not in _CLIENTS_FAULTS:
            return self._failure(
                f"answered with status {response.status}", 429 if response.status == 429 else 502
            )
        body, message = b"", ""
        while len(body) < _MAX_ERROR_BYTES and (data := await self._read(response)):
            body += data
        with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError, LookupError, TypeError):
            message = str(msgspec.json.decode(body)["error"]["message"])
        if self._key:
            message = message.replace(self._key, "[key]")
        return RequestError(
            f"The upstream {self._name!r} refused the request. {message[:_MAX_ERROR_CHARACTERS]}".strip()
        )

    def _failure(self, problem: str, status: int = 502) -> RequestError:
        self._warnings.warn(message := f"The upstream {self._name!r} {problem}.")
        return RequestError(message, status=status)
