"""The gateway actor: the HTTP server, and what it knows of the other actors' health."""

import asyncio
import logging
from functools import partial

from aiohttp import web

from greenroom.gateway.access import Access
from greenroom.gateway.conducting import ConductorLink
from greenroom.gateway.console.routes import Console
from greenroom.gateway.dialects import DIALECTS
from greenroom.gateway.engines import Engines
from greenroom.gateway.exchange import Exchanges
from greenroom.gateway.experts import Experts
from greenroom.gateway.metrics import Metrics
from greenroom.gateway.models import DRAINING, LOADING, Model
from greenroom.gateway.openapi import openapi_route
from greenroom.gateway.operations import Operations
from greenroom.gateway.peers import Peers
from greenroom.gateway.questions import Questions
from greenroom.gateway.records.recording import Recording
from greenroom.gateway.records.routes import Records
from greenroom.gateway.responses.toolbox_link import ToolboxLink
from greenroom.gateway.rollouts.routes import rollout_routes
from greenroom.gateway.rollouts.stewards import Stewards
from greenroom.gateway.scrapes import Scrapes
from greenroom.gateway.server import Server
from greenroom.gateway.service import Service
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import (
    Accepted,
    AskGateway,
    ControlRequest,
    Deltas,
    Drain,
    Drained,
    EngineRows,
    ExpertRows,
    Failed,
    FoundRecords,
    GatewayAnswer,
    HandOver,
    ModelStatus,
    Progress,
    RecordKept,
    Roster,
    StewardAnswer,
    Subcall,
    TierReport,
    ToolList,
    ToolResult,
)

log = logging.getLogger(__name__)

_DRAIN_POLL_S = 0.02
_Answer = EngineRows | ExpertRows | GatewayAnswer | ToolList | ToolResult | FoundRecords | StewardAnswer


class DrainDeadline:
    pass


class Gateway(Actor):
    needs_event_loop = True

    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._topology = topology = deployment.topology
        on_port = topology.gateways_on(topology.node_of(runtime.name))
        self._is_first_on_port = runtime.name == on_port[0]
        self._questions = Questions(runtime.name, self.send)
        self._peers = peers = Peers(topology.gateway, self._questions, self.send)
        metrics, access = Metrics(hears_engines=runtime.name == peers.first), Access(deployment.access)
        self._models: dict[str, Model] = {}
        self._model_of_tokenizer: dict[str, str] = {}
        for name, model in deployment.models.items():
            [tokenizer] = topology.tokenizers_of(runtime.name, name)
            self._model_of_tokenizer[tokenizer] = name
            self._models[name] = Model(
                model.names,
                model.checkpoint.task,
                model.checkpoint.defaults,
                partial(self.send, tokenizer),
                metrics.of_model(model.names[0], model.batch.enable_prefix_caching),
            )
        self._recording = recording = Recording(topology.service("recorder"), self._questions, self.send)
        self._exchanges = Exchanges(deployment.limits, recording.around)
        self._toolbox = ToolboxLink(topology, self._questions, self.send, metrics.registry)
        served = list(self._models.values())
        self._conductor = ConductorLink(topology, runtime.name, served, self._exchanges, metrics, self.send)
        self._all_models = [*served, *self._conductor.models]
        service = Service(self._all_models, self._exchanges, peers, self._toolbox)
        routers = {topology.serving(name, "router")[0]: m.names[0] for name, m in self._models.items()}
        engines = Engines(routers, self._questions)
        balancers = {
            m: each for name, m in self._models.items() for each in topology.serving(name, "balancer")
        }
        experts = Experts(served, balancers, self._questions)
        scrapes = Scrapes(metrics, engines, peers, on_port)
        self._operations = Operations(deployment, served, scrapes, access, peers)
        routes = [route for dialect in DIALECTS for route in dialect(service)]
        routes += [*self._operations.routes(), *engines.routes(), *experts.routes()]
        routes += Records(recording, service).routes()
        routes += Console(self._operations, engines, scrapes, recording).routes()
        routes += rollout_routes(deployment, Stewards(self._models, self._questions, peers, self._operations))
        self._server = Server([*routes, openapi_route(routes)], access, deployment.telemetry)
        self._draining = False
        self._opening: asyncio.Task[None] | None = None

    async def start(self) -> None:
        runner = web.AppRunner(self._server.app, access_log=None, handler_cancellation=True)
        await runner.setup()
        self._site = web.SockSite(runner, self.runtime.listener(), backlog=4096)
        if self._is_first_on_port:
            await self._site.start()
        self.ready()

    def handle(self, message: object) -> None:
        match message:
            case Deltas():
                self._exchanges.deliver(self._models[message.model], message)
            case TierReport():
                self._models[message.model].metrics.add_tier_report(message)
            case Accepted():
                self._exchanges.accept(message)
            case Failed():
                self._exchanges.fail(message)
            case Progress() | HandOver() | Subcall() | ControlRequest():
                self._conductor.handle(message)
            case ModelStatus():
                self._set_status(message)
            case _ if isinstance(message, _Answer):
                self._questions.deliver(message)
            case RecordKept():
                self._recording.handle(message)
            case AskGateway():
                self._peers.answer(message)
            case PeerUp(name):
                self._questions.peer_up(name)
                self._conductor.set_up(name, is_up=True)
                self._recording.handle(message)
            case PeerDown(name):
                self._lose(name)
                self._recording.handle(message)
            case Roster():
                self._operations.hosts = message.hosts
                self._explain_loading(message)
                self._recording.handle(message)
            case Drain():
                self._drain()
            case DrainDeadline():
                self._toolbox.close(reason := "The server shut down before this request finished.")
                for model in self._all_models:
                    self._exchanges.fail_all(model, reason)

    def _explain_loading(self, roster: Roster) -> None:
        absent = sorted({host.node for host in roster.hosts.values() if host.state == "unreachable"})
        for model in self._models.values():
            if model.status is None and not self._draining:
                model.refusal = LOADING + "".join(f" Node {node} has not come." for node in absent)

    def _lose(self, peer: str) -> None:
        self._questions.peer_down(peer)
        self._conductor.set_up(peer, is_up=False)
        for model in self._models.values():
            model.metrics.forget_offloader(peer)
        if peer in self._model_of_tokenizer:
            self._set_status(ModelStatus(self._model_of_tokenizer[peer], None))

    def _set_status(self, status: ModelStatus) -> None:
        model, cache = self._models[status.model], status.cache
        model.metrics.set_cache(cache)
        if cache is None:
            self._exchanges.fail_all(
                model, "A part of the server failed while serving this request. Try again."
            )
            model.refusal = model.refusal or "The server is restarting a part that failed."
            return
        model.status = status
        if model.refusal and not self._draining:
            model.refusal = None
            if self._is_first_on_port:
                line = "Serving %s at %s, with a context of %d tokens"
                log.info(line, model.names[0], self._site.name, cache.max_model_len)
            elif not self._opening and not any(each.refusal for each in self._models.values()):
                # Any sooner, it would refuse connections that another gateway could have served.
                self._opening = asyncio.create_task(self._site.start())

    def _drain(self) -> None:
        if not self._draining:
            self._draining = True
            for model in self._all_models:
                model.refusal = DRAINING
            self.post(DrainDeadline(), self._topology.supervision.drain_timeout_s)
        if self._server.num_answering or self._recording.is_flushing:
            self.post(Drain(), _DRAIN_POLL_S)
        else:
            self.send(SUPERVISOR, Drained())
