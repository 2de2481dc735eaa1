"""A gateway's side of the conductor: the virtual models, and the calls that are made for their requests."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from greenroom.gateway.access import SOLE_TENANT
from greenroom.gateway.exchange import Exchange, Exchanges
from greenroom.gateway.metrics import NO_ENGINE, Metrics
from greenroom.gateway.models import DRAINING, Model, find_model
from greenroom.gateway.wishes import NO_DEFAULTS, with_defaults
from greenroom.spec.errors import RequestError
from greenroom.spec.keys import Tenant
from greenroom.spec.topology import Topology
from greenroom.transport.control import obey
from greenroom.transport.messages import (
    Accepted,
    Conduct,
    ControlRequest,
    Deltas,
    Failed,
    Generate,
    HandOver,
    Progress,
    Subcall,
    Usage,
)

_DOWN = "The conductor, which serves this model, is not running. Try again."


def _version(model: Model) -> str:
    base = model.base
    cache = base.status and base.status.cache
    return f"{cache.model_key.hex() if cache else ''}:{base.edition.generation}:{model.adapter}"


def _usage(exchange: Exchange) -> Usage:
    return Usage(
        exchange.prompt_tokens, exchange.cached_tokens, exchange.completion_tokens, exchange.reasoning_tokens
    )


def _bound(model: Model, request: Generate) -> Generate:
    """What the dialect would have made, had the client named this model."""
    scope = replace(request.scope, adapter=model.adapter)
    return replace(with_defaults(request, model.defaults), scope=scope, wishes=None)


class ConductorLink:
    def __init__(
        self,
        topology: Topology,
        gateway: str,
        served: list[Model],
        exchanges: Exchanges,
        metrics: Metrics,
        send: Callable[[str, object], None],
    ) -> None:
        self._conductor = topology.service("conductor") or ""
        self._gateway = gateway
        self._served = served
        self._exchanges = exchanges
        self._send = partial(send, self._conductor)
        # Each with an event that is clear while the conductor holds it back.
        self._subcalls: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self.models = [
            Model(
                (name,),
                "generate",
                NO_DEFAULTS,
                partial(self._forward, name),
                metrics.of_model(name, is_virtual=True),
                refusal=_DOWN,
                is_virtual=True,
            )
            for name in topology.conducting.names
        ]

    def handle(self, message: HandOver | Subcall | Progress | ControlRequest) -> None:
        match message:
            case Progress() if exchange := self._exchanges.find(message.request_id):
                self._advance(exchange, message)
            case HandOver() if exchange := self._exchanges.find(message.request_id):
                self._hand_over(exchange, message)
            case Subcall():
                self._start(message)
            case ControlRequest(id, action) if id in self._subcalls:
                obey(action, *self._subcalls[id])

    def set_up(self, peer: str, is_up: bool) -> None:
        """What was handed over is the conductor's no more, and outlives it."""
        if peer != self._conductor:
            return
        for model in self.models:
            if model.refusal != DRAINING:
                model.refusal = None if is_up else _DOWN
            if not is_up:
                self._exchanges.fail_all(model, "The conductor failed while serving this request. Try again.")
        for task, _ in () if is_up else self._subcalls.values():
            task.cancel()

    def _forward(self, name: str, message: object) -> None:
        match message:
            case Generate():
                models = (each for base in self._served for each in (base, *base.adapted()))
                named = {each: model for model in models for each in model.names}
                versions = {each: _version(model) for each, model in named.items()}
                contexts = {each: size for each, model in named.items() if (size := model.max_model_len)}
                self._send(Conduct(self._gateway, name, message, versions, contexts))
            case ControlRequest():
                self._send(message)
            case _:  # it is about a session, which any of them may have had
                for model in self._served:
                    if model.task == "generate":
                        model.send(message)

    def _hand_over(self, exchange: Exchange, message: HandOver) -> None:
        exchange.remarks |= msgspec.json.decode(message.remarks)
        try:
            model = find_model(self._served, message.model, ())
            self._exchanges.redirect(exchange, model, partial(_bound, model))
        except RequestError as error:
            self._exchanges.fail(Failed(message.request_id, error.status, error.message, error.param))

    def _advance(self, exchange: Exchange, progress: Progress) -> None:
        model = exchange.model
        if progress.prompts:
            self._exchanges.accept(Accepted(progress.request_id, progress.prompts))
            exchange.remarks.clear()  # a virtual model has no weights for them to describe
        self._exchanges.deliver(model, Deltas(model.names[0], progress.deltas, NO_ENGINE))
        if progress.remarks:
            exchange.remarks |= msgspec.json.decode(progress.remarks)
        if progress.is_last:  # the deltas show only a part of what was spent
            total, counters = progress.usage, model.metrics.counters
            counters["prompt_tokens"].inc(max(0, total.prompt_tokens - exchange.prompt_tokens))
            counters["generation_tokens"].inc(max(0, total.completion_tokens - exchange.completion_tokens))
            exchange.prompts = [replace(exchange.prompts[0], num_tokens=total.prompt_tokens)]
            exchange.cached_tokens = total.cached_tokens
            exchange.completion_tokens = total.completion_tokens
            exchange.reasoning_tokens = total.reasoning_tokens

    def _start(self, call: Subcall) -> None:
        id, tenant = call.request.request_id, SOLE_TENANT
        if call.parent_id is not None:
            if (parent := self._exchanges.find(call.parent_id)) is None:
                self._send(Failed(id, 503, "The request that this call was for has ended."))
                return
            tenant = parent.tenant
        may_read = asyncio.Event()
        may_read.set()
        task = asyncio.create_task(self._run(call, tenant, may_read))
        self._subcalls[id] = task, may_read
        task.add_done_callback(lambda _: self._subcalls.pop(id))

    async def _run(self, call: Subcall, tenant: Tenant, may_read: asyncio.Event) -> None:
        """It counts in the quotas, which do not refuse it: that would waste the calls before it."""
        id = call.request.request_id
        try:
            model = find_model(self._served, call.model, ())
            request = _bound(model, call.request)
            with self._exchanges.open(model, tenant, request, is_under_way=True) as exchange:
                exchange.remarks["routing"] = {"model": call.model, "role": call.role}
                await exchange.accepted()
                remarks, only_counts = msgspec.json.encode(exchange.remarks), request.n == 0
                accepted = Progress(id, [], _usage(exchange), exchange.prompts, remarks)
                self._send(replace(accepted, is_last=only_counts, version=_version(model)))
                while await may_read.wait() and (deltas := await exchange.read()):
                    progress = Progress(id, deltas, _usage(exchange))
                    if not exchange.num_open:
                        remarks = msgspec.json.encode(exchange.remarks)
                        progress = replace(progress, remarks=remarks, is_last=True, version=_version(model))
                    self._send(progress)
        except RequestError as error:
            self._send(Failed(id, error.status, error.message, error.param))
