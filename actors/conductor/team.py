"""What every mode works with: one request's calls, counted against its limits and summed into its usage."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from blake3 import blake3
from msgspec.structs import astuple, replace

from greenroom.actors.conductor.conversation import Json
from greenroom.actors.conductor.job import Job
from greenroom.spec.collaborations import Collaboration, Drafting
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import (
    LEFT_OUT,
    Constraint,
    Delta,
    EncodedPrompt,
    Generate,
    Progress,
    Prompt,
    Usage,
)

Result = TypeVar("Result")


@dataclass
class Call:
    facts: Json  # its row in the `routing` remark
    usage: Usage = field(default_factory=Usage)
    deltas: list[Delta] = field(default_factory=list)  # unless it is streamed to the client
    prompt: EncodedPrompt | None = None
    remarks: bytes | None = None
    error: RequestError | None = None

    @property
    def text(self) -> str:
        """Without any reasoning."""
        return "".join(part.text for each in self.deltas for part in each.meaning() if part.kind == "text")


@dataclass(frozen=True)
class Draft:
    """A call whose answer only other calls read."""

    model: str
    role: str
    prompt: Prompt
    temperature: float | None = None  # or the request's
    schema: str | None = None


def _total(calls: list[Call]) -> Usage:
    return Usage(*map(sum, zip(*(astuple(call.usage) for call in calls), strict=True)))


async def all_of(work: Iterable[Coroutine[Any, Any, Result]], at_once: int) -> list[Result]:
    """The first failure cancels the rest."""
    work, turns = list(work), asyncio.Semaphore(at_once)

    async def in_turn(each: Awaitable[Result]) -> Result:
        async with turns:
            return await each

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(in_turn(each)) for each in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    finally:
        for each in work:
            each.close()  # one that never had its turn
    return [task.result() for task in tasks]


class Team:
    """Seeds and shares of tokens are settled before calls start together, so no race changes an answer."""

    def __init__(self, job: Job, limits: Collaboration) -> None:
        self.request, self.conversation = job.request, job.conversation
        self.remark: Json = job.reply.remarks["routing"]
        self.remark |= {"mode": limits.__struct_config__.tag, "calls": []}
        self._job = job
        self._limits = limits
        self._calls: list[Call] = []
        self._num_seeds = 0
        self._spent = 0

    @property
    def calls_left(self) -> int:
        return self._limits.max_calls - len(self._calls)

    @property
    def tokens_left(self) -> int:
        return self._limits.max_tokens - self._spent

    @property
    def answer_tokens(self) -> int:
        """The most that the client allows."""
        return self.request.max_tokens or self.request.default_max_tokens or LEFT_OUT

    def next_seed(self) -> int:
        self._num_seeds += 1
        return int.from_bytes(blake3(f"{self.request.sampling.seed}/{self._num_seeds}".encode()).digest(8))

    def candidate(self, most_tokens: int) -> Generate:
        """The client's own request, for one answer that is as long as the context and this share allow."""
        most = min(self.answer_tokens, most_tokens)
        return replace(self.request, n=1, max_tokens=None, default_max_tokens=most, outline=None)

    async def ask(self, model: str, role: str, request: Generate, timeout_s: float | None = None) -> Call:
        """Waits for the whole answer. A failure is the call's `error`."""
        call = self._enter(model, role)

        async def keep(progress: Progress) -> None:
            call.deltas += progress.deltas

        try:
            await self._run(call, request, keep, timeout_s)
        except RequestError as error:
            call.error, self._job.is_irregular = error, True
            call.facts["status"] = error.status
        return call

    async def stream(self, model: str, role: str, request: Generate, index: int = 0) -> None:
        """Its answer is the client's choice of this index, as it comes."""
        call = self._enter(model, role)

        async def pass_on(progress: Progress) -> None:
            if progress.deltas:
                await self.give([replace(delta, index=index) for delta in progress.deltas], call)

        await self._run(call, request, pass_on, None)

    async def give(self, deltas: list[Delta], source: Call) -> None:
        self._job.reply.adopt_remarks(source.remarks)
        await self._job.reply.write(deltas)

    async def drafts(self, spec: Drafting, drafts: Sequence[Draft], later: int, quorum: int) -> list[Call]:
        """In their order, failed ones too. `later` calls are to follow, besides the answer."""
        kept_back = min(self.answer_tokens, self._limits.max_tokens // 2)
        share = min(spec.draft_tokens, (self.tokens_left - kept_back) // (len(drafts) + later))
        asks = [
            self.ask(each.model, each.role, self._drafting(each, share), spec.call_timeout_s)
            for each in drafts
        ]
        calls = await all_of(asks, spec.max_concurrent)
        errors = [call.error for call in calls if call.error]
        if len(calls) - len(errors) < quorum:
            raise errors[0]
        return calls

    async def conclude(self, model: str, role: str, addition: str) -> None:
        """The last call, which alone has the client's format, stop strings and limit."""
        prompt = self.conversation.extended(addition)
        await self.stream(model, role, replace(self.candidate(self.tokens_left), prompts=[prompt]))

    def _drafting(self, draft: Draft, most_tokens: int) -> Generate:
        request, usual = self.request, self.request.sampling
        temperature = usual.temperature if draft.temperature is None else draft.temperature
        sampling = replace(
            usual,
            seed=self.next_seed(),
            temperature=temperature,
            logprobs=None,
            logit_bias=(),
            stop_token_ids=(),
        )
        return replace(
            request,
            prompts=[draft.prompt],
            sampling=sampling,
            text=replace(request.text, stop=(), include_stop_str_in_output=False, skip_special_tokens=True),
            max_tokens=None,
            default_max_tokens=most_tokens,
            ignore_eos=False,
            constraint=Constraint("json", draft.schema, "model") if draft.schema else None,
            outline=None,
        )

    def _enter(self, model: str, role: str) -> Call:
        assert self.calls_left > 0, "the topology's check leaves room for every call"
        id = f"{self.request.request_id}.{len(self._calls) + 1}"
        self._calls.append(call := Call({"id": id, "model": model, "role": role, "status": None}))
        self.remark["calls"].append(call.facts)
        return call

    async def _run(
        self,
        call: Call,
        request: Generate,
        then: Callable[[Progress], Awaitable[None]],
        timeout_s: float | None,
    ) -> None:
        model, role = call.facts["model"], call.facts["role"]
        allowed = (request.default_max_tokens or 0) * request.n * len(request.prompts)

        async def listen(progress: Progress) -> None:
            call.usage, call.remarks = progress.usage, progress.remarks or call.remarks
            self._job.reply.usage = _total(self._calls)
            call.prompt = progress.prompts[0] if progress.prompts else call.prompt
            call.facts |= {name: getattr(call.usage, name) for name in Usage.__struct_fields__[:3]}
            if any(delta.finish_reason == "abort" for delta in progress.deltas):
                raise RequestError(f"The server's operator ended the call to {model!r}.", status=503)
            if progress.is_last:
                call.facts["status"] = 200
            await then(progress)

        try:
            async with asyncio.timeout(timeout_s):
                await self._job.call(model, replace(request, request_id=call.facts["id"]), role, listen)
        except TimeoutError:
            raise RequestError(f"The call to {model!r} took over {timeout_s:g} s.", status=504) from None
        finally:  # an upstream may not say what it generated, so it is taken to have used its share
            is_silent = model in self._job.upstreams and not call.usage.completion_tokens
            self._spent += allowed if is_silent else min(allowed, call.usage.completion_tokens)
