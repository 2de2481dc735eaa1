"""The expert worker. It keeps nothing of any sequence, and serves all of its model's engines."""

from dataclasses import dataclass
from functools import partial

from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.actor import Actor, PeerDown, Runtime
from greenroom.transport.messages import (
    Drained,
    ExpertCall,
    ExpertLoads,
    ExpertResults,
    Held,
    Hold,
    Holding,
    Leave,
    Roster,
)
from greenroom.workers.experts.bank import Bank

_LISTENERS = ("worker", "rank", "balancer")
_REPORT_EVERY_S = 2.0


@dataclass(frozen=True)
class Changed:
    layer: int
    experts: list[int]


class ReportDue:
    pass


class ExpertWorker(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._deployment = deployment
        self._model = deployment.topology.actors[runtime.name].model
        self._balancer = deployment.topology.peer(runtime.name, "balancer")
        self._bank: Bank | None = None
        self._held: Held = {}  # as its listeners know it
        self._wanted: Held = {}
        self._listeners: set[str] = set()
        self._is_changing = False
        self._owes_report = False
        self._is_leaving = self._owes_drained = False

    async def start(self) -> None:
        name, deployment = self.runtime.name, self._deployment
        self.run_job(partial(Bank, deployment.model_of(name).checkpoint, deployment.worker_options(name)))

    def handle(self, message: object) -> None:
        if isinstance(message, Bank):
            self._bank, self._held = message, {layer: [] for layer in message.layers}
            self.ready()
        elif self._bank:
            self._serve(self._bank, message)

    def _serve(self, bank: Bank, message: object) -> None:
        match message:
            case ExpertCall(caller, number):
                self.run_job(lambda: ExpertResults(number, bank.compute(message)), reply_to=caller)
                if not self._owes_report:
                    self._owes_report = True
                    self.post(ReportDue(), _REPORT_EVERY_S)
            case ReportDue():
                self._owes_report = False
                self.run_job(lambda: ExpertLoads(bank.take_loads()), reply_to=self._balancer)
            case Hold(wanted):
                self._wanted = wanted
                self._change_next(bank)
            case Changed(layer, experts):
                self._held, self._is_changing = self._held | {layer: experts}, False
                self._announce(bank, self._listeners, {layer: experts})
                self._change_next(bank)
            case Roster(hosts):  # and not the topology, since engines may join
                running = (host.actors.items() for host in hosts.values() if host.state == "running")
                peers = {
                    n for own in running for n, a in own if a.kind in _LISTENERS and a.model == self._model
                }
                self._announce(bank, peers - self._listeners, self._held)
                self._listeners = peers
            case PeerDown(name):
                self._listeners.discard(name)
            case Leave():
                self._is_leaving = self._owes_drained = True
                self._announce(bank, self._listeners, {})
        if self._owes_drained and not (self._balancer in self._listeners and any(self._held.values())):
            self._owes_drained = False
            self.send(SUPERVISOR, Drained())

    def _change_next(self, bank: Bank) -> None:
        """A layer at a time, so that calls are answered in between."""
        layer = next((layer for layer, own in self._wanted.items() if own != self._held[layer]), None)
        if layer is not None and not self._is_changing:
            self._is_changing = True
            self.run_job(partial(_change, bank, layer, self._wanted[layer]))

    def _announce(self, bank: Bank, peers: set[str], held: Held) -> None:
        for peer in peers:
            self.send(
                peer, Holding(self.runtime.name, bank.numerics, bank.weights_key, held, self._is_leaving)
            )

    def progress(self) -> int | None:
        # Reading from a slow disk shows no progress, and has the callers' deadline in its place.
        return self._bank.backend.progress() if self._bank and not self._is_changing else None


def _change(bank: Bank, layer: int, experts: list[int]) -> Changed:
    bank.hold(layer, experts)
    return Changed(layer, experts)
