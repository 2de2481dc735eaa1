"""The routes that read records, and that run one again."""

import time
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta
from msgspec.structs import replace

from greenroom.gateway.bodies import Body
from greenroom.gateway.records.comparison import first_difference, likely_causes
from greenroom.gateway.records.recording import Recording
from greenroom.gateway.records.requests import restored, with_evidence
from greenroom.gateway.records.transcript import Transcript
from greenroom.gateway.route import Call, Route, json_response
from greenroom.gateway.service import Service
from greenroom.spec.errors import RequestError
from greenroom.spec.records import MOST_RECORDS, Difference, Replay, RequestRecord, parse_record
from greenroom.transport.messages import Generate

Id = Annotated[str, Meta(min_length=1, max_length=256)]


class SearchBody(Body, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=MOST_RECORDS)] = 100
    related_to: Id | None = None


class ReplayBody(Body, kw_only=True):
    id: Id | None = None
    record: dict[str, Any] | None = None
    model: str | None = None  # in place of the record's


class Records:
    def __init__(self, recording: Recording, service: Service) -> None:
        self._recording = recording
        self._service = service

    def routes(self) -> list[Route]:
        # A search is a POST, with which a browser names the page's origin. With a GET, any page whose name
        # was pointed at this machine could list the records of a server that has no keys.
        return [
            Route("POST", "/records/search", self._search, "The newest records", SearchBody, is_polled=True),
            Route("POST", "/records/replay", self._replay, "Run a record again, and compare", ReplayBody),
            Route("GET", "/records/{id}", self._show, "One request's record"),
        ]

    async def _search(self, call: Call) -> web.Response:
        found = await self._recording.summaries(call.tenant, call.body.limit, call.body.related_to)
        return json_response({"records": list(map(msgspec.Raw, found))})

    async def _show(self, call: Call) -> web.Response:
        return json_response(
            msgspec.Raw(await self._recording.whole(call.tenant, call.http.match_info["id"]))
        )

    async def _replay(self, call: Call) -> web.Response:
        """It runs as the caller, whoever the record names."""
        old = await self._record_of(call)
        if old.request is None:
            raise RequestError("This record was too large to keep whole. Raise --record-size.", status=409)
        model = self._service.model(call.body.model or old.answered_by)
        request = restored(old.request, model)
        if not model.is_virtual:  # which may refuse log-probabilities, and whose calls have their own records
            request = _as_far_as(old, with_evidence(request))
        try:
            exchange, deltas = await self._service.collect(call, model, request)
        except RequestError as error:
            # After any other failure, or one that depends on load, nothing has been compared.
            if old.error != (error.status, error.message) or old.has_output or error.status in (429, 503):
                raise
            return json_response(Replay(old.id, request.request_id, error=old.error))
        if any(delta.finish_reason == "abort" for delta in deltas):
            raise RequestError("The server's operator ended the replay. Try again.", status=503)
        transcript = Transcript(exchange)
        transcript.accepted(exchange.prompts)
        for delta in deltas:
            transcript.heard(delta, time.monotonic())
        return json_response(_compared(old, transcript.record("", None)))

    async def _record_of(self, call: Call) -> RequestRecord:
        body: ReplayBody = call.body
        if (body.id is None) == (body.record is None):
            raise RequestError("Give either `id` or `record`.", "id")
        line = await self._recording.whole(call.tenant, body.id) if body.id else None
        try:
            return parse_record(line or msgspec.json.encode(body.record))
        except ValueError as error:
            raise RequestError(f"`record` is not a record: {error!s:.200}.", "record") from None


def _as_far_as(old: RequestRecord, request: Generate) -> Generate:
    """An answer that was cut off is computed no further. Where the limit shapes the prompt, it stays."""
    if old.outcome == "completed" or not old.answers:
        return request
    if request.text.truncate_prompt_tokens == -1 or request.max_tokens == 0:
        return request
    longest = max(len(answer.token_ids) for answer in old.answers)
    # As a default it yields to the room that each prompt leaves, which may be less than another's answer.
    return replace(request, max_tokens=None, default_max_tokens=max(1, longest))


def _compared(old: RequestRecord, new: RequestRecord) -> Replay:
    if old.outcome != "completed" and not old.has_output:
        cause = old.error[1] if old.error else "The request was aborted before its first token."
        difference = Difference(0, "outcome", None, old.outcome, new.outcome)
        return Replay(old.id, new.id, identical=False, difference=difference, causes=[cause])
    found = first_difference(old.answers, new.answers)
    return Replay(
        old.id,
        new.id,
        identical=found is None,
        tokens=sum(len(answer.token_ids) for answer in old.answers),
        logprobs=sum(len(answer.logprobs) + len(answer.prompt_logprobs) for answer in old.answers),
        vectors=sum(answer.vector is not None for answer in old.answers),
        difference=found,
        causes=likely_causes(old, new) if found else [],
        texts=(old.answers[found.answer].text, new.answers[found.answer].text)
        if found and old.answers
        else None,
    )
