"""A gateway's link to the recorder."""

import contextlib
import itertools
import logging
import secrets
from collections.abc import Callable, Iterator
from functools import partial

import msgspec

from greenroom.gateway.access import ADMIN
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.questions import Questions
from greenroom.gateway.records.transcript import Transcript
from greenroom.spec.errors import RequestError
from greenroom.spec.keys import Tenant
from greenroom.spec.records import EXAMPLES_PREFIX
from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import AskRecords, FoundRecords, KeepRecord, RecordKept, Roster

log = logging.getLogger(__name__)

_MOST_UNKEPT_BYTES = 64 << 20


class Recording:
    """A record stays here until the recorder has it, so its restart loses none that was on the way."""

    def __init__(
        self, recorder: str | None, questions: Questions, send: Callable[[str, object], None]
    ) -> None:
        self._recorder = recorder
        self._questions = questions
        self._send = send
        self._is_up = False
        self._numbers = itertools.count(secrets.randbits(62))
        self._unkept: dict[int, KeepRecord] = {}
        self._unkept_bytes = 0
        self._is_dropping = False

    @property
    def is_on(self) -> bool:
        return self._recorder is not None

    @property
    def is_flushing(self) -> bool:
        return self._is_up and bool(self._unkept)

    def handle(self, message: RecordKept | PeerUp | PeerDown | Roster) -> None:
        match message:
            case RecordKept(number) if number in self._unkept:
                self._unkept_bytes -= len(self._unkept.pop(number).line)
            case PeerUp(self._recorder):
                self._resume()
            case PeerDown(self._recorder):
                self._is_up = False
            case Roster(hosts) if self._recorder is None:  # the flags of another node may have added one
                running = (host.actors.items() for host in hosts.values() if host.state == "running")
                actors = itertools.chain.from_iterable(running)
                self._recorder = next((name for name, actor in actors if actor.kind == "recorder"), None)
                self._resume()

    def _resume(self) -> None:
        if self._recorder:
            self._is_up = True
            for keep in self._unkept.values():
                self._send(self._recorder, keep)

    def around(self, exchange: Exchange) -> contextlib.AbstractContextManager[None]:
        """A request that only counts tokens has no answer to record."""
        request = exchange.request
        if self._recorder and request.n and not request.request_id.startswith(EXAMPLES_PREFIX):
            return self._following(exchange)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _following(self, exchange: Exchange) -> Iterator[None]:
        exchange.witness = transcript = Transcript(exchange)
        refusal = None
        try:
            yield
        except RequestError as error:
            refusal = error if exchange.num_open else None
            raise
        finally:
            exchange.witness = None  # they refer to each other, and would wait for the garbage collector
            try:
                record = transcript.record(self._questions.gateway, exchange.error or refusal)
                self._keep(msgspec.json.encode(record))
            except Exception:  # no answer is lost for the sake of its record
                log.exception("Could not record request %s", exchange.request.request_id)

    def _keep(self, line: bytes) -> None:
        was_dropping = self._is_dropping
        self._is_dropping = self._unkept_bytes + len(line) > _MOST_UNKEPT_BYTES
        if self._is_dropping:
            if not was_dropping:
                log.warning("Dropping records: %d bytes of them wait for the recorder.", self._unkept_bytes)
            return
        keep = KeepRecord(self._questions.gateway, next(self._numbers), line)
        self._unkept[keep.number] = keep
        self._unkept_bytes += len(line)
        if self._recorder and self._is_up:
            self._send(self._recorder, keep)

    async def whole(self, reader: Tenant, id: str) -> bytes:
        """Another tenant's record is as one that does not exist."""
        # No record has an id that cannot be encoded, and no message can.
        if not (found := await self._ask(reader, id=id if id.isascii() else "")):
            raise RequestError(
                f"There is no record {id!a:.200}. Its request has not ended, or newer ones have replaced it.",
                "id",
                404,
            )
        return found[0]

    async def summaries(self, reader: Tenant, limit: int, related_to: str | None) -> list[bytes]:
        return await self._ask(reader, limit=limit, related_to=related_to)

    async def _ask(
        self, reader: Tenant, id: str | None = None, limit: int = 1, related_to: str | None = None
    ) -> list[bytes]:
        if self._recorder is None:
            raise RequestError("This server records no requests. Start it with --record.", status=409)
        tenant = None if reader is ADMIN else reader.name
        ask = partial(
            AskRecords, self._questions.gateway, tenant=tenant, id=id, related_to=related_to, limit=limit
        )
        answer: FoundRecords | None = await self._questions.ask(self._recorder, ask)
        if answer is None:
            raise RequestError("The recorder is not running. Try again.", status=503)
        return answer.found
