"""An engine as one of a model's: what its scheduler tells the router of it, and how it leaves."""

import logging

from msgspec.structs import replace

from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.actor import PeerDown, PeerUp, Runtime
from greenroom.transport.messages import (
    CacheInfo,
    Drain,
    Drained,
    EngineRefused,
    EngineStats,
    EngineStatus,
    Isolate,
    Isolated,
    Leave,
    Output,
    Outputs,
    Pardon,
)

log = logging.getLogger(__name__)


class Membership:
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        self._runtime = runtime
        self._router = deployment.topology.peer(runtime.name, "router")
        self._name, self._spec = deployment.topology.engine_of(runtime.name)
        self._max_sequences = deployment.model_of(runtime.name).batch.max_num_seqs
        self._generation = deployment.model_of(runtime.name).generation
        self._status: EngineStatus | None = None
        self._router_is_up = False
        self._is_leaving = self._has_left = False
        self._waiting: set[str] = set()  # for it to have left
        self._isolating: int | None = None  # for this sequence, until the steps in flight are done

    @property
    def has_joined(self) -> bool:
        return self._status is not None

    def join(self, cache: CacheInfo, lends: bool = False, offloader: str | None = None) -> None:
        role, link_cost_s = self._spec.role, self._spec.link_cost_ms / 1000
        self._status = EngineStatus(
            self._runtime.name, self._name, role, link_cost_s, cache, self._max_sequences, lends, offloader
        )
        self._status = replace(self._status, generation=self._generation)
        self._announce()

    def handle(self, message: object) -> None:
        """Sees each of the scheduler's messages first."""
        match message:
            case PeerUp(self._router) | PeerDown(self._router):
                self._router_is_up, self._isolating = isinstance(message, PeerUp), None
                self._announce()
            case Leave(rank) if self._has_left:
                self._runtime.send(rank or SUPERVISOR, Drained())
            case Leave(rank):
                self._is_leaving = True
                self._waiting.add(rank or SUPERVISOR)
                self._announce()
            case Isolate(sequence_id):
                self._isolating = sequence_id
            case EngineRefused(reason):
                log.error("The router gives no work to the engine %r, which %s.", self._name, reason)
            case Pardon():  # the router may be on another node than this engine's supervisor
                self._runtime.send(SUPERVISOR, message)

    def report(self, outputs: list[Output], stats: EngineStats, has_steps_in_flight: bool) -> None:
        self._runtime.send(self._router, Outputs(outputs, stats, self._runtime.name))
        if self._isolating is not None and not has_steps_in_flight:
            self._runtime.send(self._router, Isolated(self._runtime.name, self._isolating))
            self._isolating = None

    def drained(self) -> None:
        for asker in self._waiting or [SUPERVISOR]:
            self._runtime.send(asker, Drained())
        self._has_left, self._waiting = self._is_leaving, set()

    def _announce(self) -> None:
        if self._status and self._router_is_up:
            self._runtime.send(self._router, replace(self._status, is_leaving=self._is_leaving))
        elif self._is_leaving:
            self._runtime.post(Drain())  # as the router would say, once it had nothing left here
