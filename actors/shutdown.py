"""The orderly end of a node: first its work is finished, and then its KV tiers are flushed."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable

from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.messages import Drain, FlushTiers, Leave

log = logging.getLogger(__name__)

_GRACE_S = 2.0  # for the gateway to end its streams, after the drain's own deadline
_FLUSH_S = 5.0  # for the KV tiers' last writes


class Shutdown:
    """`send(host, actor, message)` reaches this node's hosts, and `is_running(host)` is true of no other."""

    def __init__(
        self,
        deployment: Deployment,
        send: Callable[[str, str, object], None],
        is_running: Callable[[str], bool],
    ) -> None:
        self._deployment = deployment
        self._topology = deployment.topology
        self._send = send
        self._is_running = is_running
        self._owed: Counter[str] = Counter()  # `Drained` answers, by host
        self._settled = asyncio.Event()
        self._is_gateway_draining = False

    @property
    def is_finishing_requests(self) -> bool:
        return self._is_gateway_draining and not self._settled.is_set()

    async def run(self) -> None:
        topology, timeout_s = self._topology, self._topology.supervision.drain_timeout_s
        if gateways := self._running("gateway"):
            log.info("Finishing the open requests. Signal again to stop at once.")
            self._is_gateway_draining = True
            await self._ask(gateways, Drain(), timeout_s + _GRACE_S)
            self._is_gateway_draining = False
        if self._is_here(topology.gateway):
            if not gateways:
                return
            is_flushed = False
        else:
            log.info(
                "Leaving the cluster once this node's sequences have ended. Signal again to stop at once."
            )
            is_flushed = await self._ask(self._running("scheduler", "rank", "experts"), Leave(), timeout_s)
        if not is_flushed:
            await self._ask(
                [name for name in self._running("scheduler") if self._can_flush(name)], Drain(), _FLUSH_S
            )
        if topology.nodes:  # other nodes' schedulers may have stored blocks here
            offloaders = [name for name in self._running("offloader") if self._has_lasting_tier(name)]
            await self._ask(offloaders, FlushTiers(SUPERVISOR), _FLUSH_S)

    def answered(self, host: str) -> None:
        self._owed[host] -= 1
        self.hosts_changed()

    def hosts_changed(self) -> None:
        """A host that has died is not waited for."""
        self._owed = Counter({host: n for host, n in self._owed.items() if n > 0 and self._is_running(host)})
        if not self._owed:
            self._settled.set()

    async def _ask(self, actors: list[str], message: object, timeout_s: float) -> bool:
        """False if the time ran out."""
        hosts = [self._topology.actors[actor].host for actor in actors]
        for host, actor in zip(hosts, actors, strict=True):
            self._send(host, actor, message)
        self._owed = Counter(hosts)
        self._settled.clear()
        self.hosts_changed()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), timeout_s)
        return self._settled.is_set()

    def _is_here(self, actor: str) -> bool:
        return self._topology.node_of(actor) == self._deployment.node

    def _running(self, *kinds: str) -> list[str]:
        actors = self._topology.actors
        return [
            name for name, actor in actors.items() if actor.kind in kinds and self._is_running(actor.host)
        ]

    def _has_lasting_tier(self, actor: str) -> bool:
        """Whether a later server can use its model's blocks."""
        tiers = self._deployment.model_of(actor).tiers
        return bool(tiers.disk_dir or tiers.remote)

    def _can_flush(self, scheduler: str) -> bool:
        offloader = self._topology.offloader_of(scheduler)
        if offloader is None or not self._has_lasting_tier(scheduler):
            return False
        return offloader in self._running("offloader") or not self._is_here(offloader)
