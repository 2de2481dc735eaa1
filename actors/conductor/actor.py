"""The conductor actor: runs a task for each request to a virtual model."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import asdict, replace

from greenroom.actors.conductor.contexts import fits
from greenroom.actors.conductor.conversation import Json, read_conversation
from greenroom.actors.conductor.embeddings import Examples
from greenroom.actors.conductor.job import Job
from greenroom.actors.conductor.modes import check_collaboration, collaborate
from greenroom.actors.conductor.policy import Evidence, route
from greenroom.actors.conductor.reply import Reply
from greenroom.actors.conductor.semantic_cache import SemanticCache
from greenroom.actors.conductor.sessions import Sessions
from greenroom.actors.conductor.signals import measure_all
from greenroom.actors.conductor.subcalls import Subcalls
from greenroom.actors.conductor.upstream import Upstream
from greenroom.spec import clock
from greenroom.spec.auto import AutoSpec
from greenroom.spec.conducting import AUTO
from greenroom.spec.errors import RequestError
from greenroom.spec.options import Deployment
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.control import obey
from greenroom.transport.messages import ChatPrompt, Conduct, ControlRequest, Failed, HandOver, Progress

log = logging.getLogger(__name__)

_LONG_PROMPT_BYTES = 64 << 10  # one that is read on a thread, so that streams go on


@dataclass(frozen=True)
class Running:
    gateway: str
    task: asyncio.Task[None]
    reply: Reply


class Conductor(Actor):
    needs_event_loop = True

    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._spec = spec = deployment.topology.conducting
        self._first_gateway = deployment.topology.gateway
        self._subcalls = Subcalls(self.send)
        self._upstreams = {name: Upstream(name, each) for name, each in spec.upstreams.items()}
        self._cache = spec.semantic_cache and SemanticCache(spec.semantic_cache)
        auto = spec.auto
        self._sessions = Sessions(auto.session_idle_s if auto else 0.0)
        self._examples = Examples(auto, auto.encoder, self._subcalls) if auto and auto.encoder else None
        self._warming: asyncio.Task[None] | None = None
        self._running: dict[str, Running] = {}

    def handle(self, message: object) -> None:
        match message:
            case Progress() | Failed():
                self._subcalls.deliver(message)
            case Conduct():
                self._start(message)
            case ControlRequest(id, action) if running := self._running.get(id):
                obey(action, running.task, running.reply.may_write)
            case PeerUp(self._first_gateway) if self._examples:
                self._warming = asyncio.create_task(self._examples.warm_up(self._first_gateway))
            case PeerDown(name):
                self._lose(name)

    def _lose(self, gateway: str) -> None:
        if self._warming and gateway == self._first_gateway:
            self._warming.cancel()
        for running in self._running.values():
            if running.gateway == gateway:
                running.task.cancel()
        self._subcalls.lose(gateway)  # for the one that embeds the examples, which is no request's

    def _start(self, order: Conduct) -> None:
        id, reply = order.request.request_id, Reply(order.request, partial(self.send, order.gateway))
        task = asyncio.create_task(self._conduct(order, reply))
        self._running[id] = Running(order.gateway, task, reply)
        task.add_done_callback(lambda _: self._running.pop(id))

    async def _conduct(self, order: Conduct, reply: Reply) -> None:
        request, prompt = order.request, order.request.prompts[0]
        try:
            if isinstance(prompt, ChatPrompt) and len(prompt.variables) > _LONG_PROMPT_BYTES:
                conversation = await asyncio.to_thread(read_conversation, request)
            else:
                conversation = read_conversation(request)
            await self._serve(Job(order, conversation, reply, self._subcalls, self._upstreams))
        except RequestError as error:
            self.send(order.gateway, Failed(request.request_id, error.status, error.message, error.param))
        except Exception:  # one request's fault must not end the others, or the gateway beside this
            log.exception("Could not conduct request %s", request.request_id)
            self.send(
                order.gateway, Failed(request.request_id, 500, "The server failed to answer this request.")
            )

    async def _serve(self, job: Job) -> None:
        target, remarks = job.order.model, job.reply.remarks
        remarks["routing"] = {"model": target}
        if self._spec.auto and target == AUTO:
            remarks["routing"] = await self._route(job, self._spec.auto)
            target = remarks["model"] = remarks["routing"]["model"]
        collaboration = self._spec.collaborations.get(target)
        members = collaboration.members if collaboration else (target,)
        served = [member for member in members if member not in self._upstreams]
        if job.request.n == 0:
            if not served:
                raise RequestError(f"The tokenizer of the `model` {target!r} is upstream, not here.", "model")
            self._hand_over(job, served[0])
            return
        self._check(job, target)
        if self._cache and self._cache.covers(job) and await self._cache.answer(job, target, members):
            return
        if collaboration:
            await collaborate(job, collaboration)
        elif served and not job.reply.on_write:
            self._hand_over(job, target)
        else:
            await job.relay(target)

    def _hand_over(self, job: Job, model: str) -> None:
        """No token of its answer passes through here."""
        remarks = msgspec.json.encode(job.reply.remarks)
        self.send(job.order.gateway, HandOver(job.request.request_id, model, remarks))

    def _check(self, job: Job, target: str) -> None:
        if collaboration := self._spec.collaborations.get(target):
            check_collaboration(job, collaboration)
        elif upstream := self._upstreams.get(target):
            upstream.check(job.request)

    def _is_fit(self, job: Job, target: str) -> bool:
        try:
            self._check(job, target)
        except RequestError:
            return False
        return True

    async def _route(self, job: Job, auto: AutoSpec) -> Json:
        """Returns the remark."""
        request, conversation = job.request, job.conversation
        evidence = Evidence(
            measure_all(auto, conversation, request.scope.tenant),
            self._sessions.standing(request, conversation, clock.now()),
            tuple(target for target in auto.targets if not self._is_fit(job, target)),
        )
        while True:  # the encoder and the tokenizers are asked only what the route hangs on
            if (chosen := route(auto, evidence)) is None:
                assert self._examples, "every other signal has been measured"
                similarities = await self._examples.similarities(job)
                evidence = replace(evidence, signals=evidence.signals | similarities)
                continue
            is_forced = chosen.verdict == "tool_loop" or chosen.model in evidence.unfit
            if is_forced or len(auto.targets) == 1 or await fits(job, chosen.model, len(evidence.unfit)):
                break
            evidence = replace(evidence, unfit=(*evidence.unfit, chosen.model))
        if request.n and chosen.model not in evidence.unfit:
            self._sessions.note(request, conversation, chosen.model, clock.now())
        return asdict(chosen) | asdict(evidence)
