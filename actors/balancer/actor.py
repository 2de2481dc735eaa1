"""The balancer. It is on no step's path, and learns all that it knows again if it restarts.

An expert is loaded on its new worker before the old one drops it, so a move stalls nothing.
"""

import logging
from dataclasses import dataclass, field

from greenroom.actors.balancer.placement import place
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.actor import Actor, PeerDown, Runtime
from greenroom.transport.messages import (
    AskExperts,
    ExpertLoads,
    ExpertRow,
    ExpertRows,
    Held,
    Hold,
    Holding,
    HostState,
    HostStatus,
    Roster,
    SetHosts,
)

log = logging.getLogger(__name__)

_MEMORY = 2000  # the mean load of an expert at which older work begins to fade
_EVIDENCE = 100  # and that which must be seen between two rebalancings

Kind = tuple[str, bytes]  # numerics and weights, which all of a model's expert workers must share


@dataclass(eq=False)
class Member:
    host: str
    can_stop: bool  # nothing else runs on its host
    is_wanted: bool
    state: HostState = "starting"
    is_awaited: bool = True  # its share is kept for it while it is away
    is_leaving: bool = False
    is_refused: bool = False
    kind: Kind | None = None
    held: Held | None = None  # while it is up
    order: Held = field(default_factory=dict)
    absence: int = 0  # counts its goings

    @property
    def is_standby(self) -> bool:
        return self.state == "standby"

    @property
    def has_experts(self) -> bool:
        return any((self.held or {}).values())


@dataclass(frozen=True)
class Overdue:
    worker: str
    absence: int


class Balancer(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._model = deployment.topology.actors[runtime.name].model
        self._limits = deployment.topology.supervision
        self._count = deployment.model_of(runtime.name).checkpoint.config.num_local_experts
        self._members: dict[str, Member] = {}
        self._kind: Kind | None = None
        self._owners: dict[int, list[str]] = {}  # by layer
        self._placed_on: dict[int, list[str]] = {}  # the workers that there were then
        self._loads: dict[int, list[float]] = {}
        self._new_load: dict[int, float] = {}  # since the layer was last placed
        self._has_seen_service = False

    def handle(self, message: object) -> None:
        match message:
            case Roster(hosts):
                self._read(hosts)
            case Holding(worker) if worker in self._members:
                self._hear(self._members[worker], message)
            case PeerDown(worker) if member := self._members.get(worker):
                self._lose(worker, member)
            case Overdue(worker, absence) if (
                member := self._members.get(worker)
            ) and member.absence == absence:
                if (
                    member.held is None
                    and member.is_wanted
                    and member.is_awaited
                    and member.state != "asleep"
                ):
                    log.warning("%s is away, so the other expert workers take its share", worker)
                    member.is_awaited = False
            case ExpertLoads(loads):
                self._count_loads(loads)
            case AskExperts(gateway, number, size):
                problem = None if size is None else self._resize(size)
                self._direct()
                self.send(gateway, ExpertRows(number, list(map(self._row, self._members)), problem))
                return
            case _:
                return
        self._direct()

    def _read(self, hosts: dict[str, HostStatus]) -> None:
        """One that joined with its node is gone from the roster when that goes."""
        known, self._members = self._members, {}
        for host, status in hosts.items():
            for name, actor in status.actors.items():
                if actor.kind == "experts" and actor.model == self._model:
                    is_standby = status.state == "standby"
                    member = self._members[name] = known.get(name) or Member(
                        host, len(status.actors) == 1, not is_standby
                    )
                    is_back = member.state == "asleep" != status.state
                    member.state = status.state
                    if name not in known or is_back:
                        self._await(name, self._limits.start_timeout_s)

    def _await(self, worker: str, seconds: float) -> None:
        member = self._members[worker]
        member.absence += 1
        self.post(Overdue(worker, member.absence), seconds)

    def _hear(self, member: Member, news: Holding) -> None:
        if member.held is None:
            member.held, member.is_awaited, member.kind = {}, True, (news.numerics, news.weights_key)
            if any(news.held.values()) and not self._has_seen_service:  # so this is no first start
                for name in self._members:
                    self._await(name, self._limits.hang_timeout_s)
        self._has_seen_service |= any(news.held.values())
        member.held |= news.held
        member.is_leaving = news.is_leaving

    def _lose(self, worker: str, member: Member) -> None:
        """It is waited for, unless it meant to go, or died before it had its share and may do so again."""
        member.is_awaited = not member.is_leaving and member.held == member.order
        member.held, member.order, member.is_refused, member.is_leaving = None, {}, False, False
        self._await(worker, self._limits.hang_timeout_s)

    def _refuse_the_odd(self) -> None:
        """Those that have experts are in use, so they set the kind."""
        up = {name: member for name, member in self._members.items() if member.held is not None}
        kinds = [member.kind for member in up.values() if member.has_experts] + [self._kind]
        self._kind = next(filter(None, [*kinds, *(member.kind for member in up.values())]), None)
        for name, member in up.items():
            if member.kind != self._kind and not member.is_refused:
                log.error("%s gets no experts: its weights or numerics differ from the others'", name)
            member.is_refused = member.kind != self._kind

    def _count_loads(self, reported: dict[int, list[float]]) -> None:
        for layer, new in reported.items():
            known = self._loads.get(layer, [0.0] * self._count)
            kept = min(1.0, _MEMORY * self._count / (sum(known) + sum(new)))
            self._loads[layer] = [(old + more) * kept for old, more in zip(known, new, strict=True)]
            self._new_load[layer] = self._new_load.get(layer, 0.0) + sum(new)

    def _resize(self, size: int) -> str | None:
        if not 1 <= size <= len(self._members):
            return f"The size must be from 1 to {len(self._members)}, the declared expert workers."
        members = self._members
        ranked = sorted(
            members,
            key=lambda name: (
                members[name].is_refused,
                not members[name].is_wanted,
                members[name].held is None,
            ),
        )
        log.info("Moving the experts to %s", ", ".join(ranked[:size]))
        for name, member in members.items():
            was_wanted, member.is_wanted = member.is_wanted, name in ranked[:size]
            if member.is_wanted and not was_wanted:
                member.is_awaited = True
                self._await(name, self._limits.start_timeout_s)
        return None

    def _direct(self) -> None:
        """Brings the placement, each worker's order and the hosts into line with all that is known."""
        members = self._members
        if any(member.state == "running" and member.held is None for member in members.values()):
            return  # it is about to say what it holds
        self._refuse_the_odd()
        up = {name: member.held for name, member in members.items() if member.held is not None}
        usable = [
            name
            for name, member in members.items()
            if member.is_wanted and not (member.is_refused or member.is_leaving)
        ]
        # If all that are wanted stay away, those that were to leave go on.
        workers = [name for name in usable if members[name].is_awaited] or [
            n for n in up if not members[n].is_refused
        ]
        for layer in dict.fromkeys(layer for held in up.values() for layer in held) if workers else ():
            self._place(layer, workers, up)
        for name, held in up.items():
            order = {layer: self._duties(name, layer, up) for layer in held if layer in self._owners}
            if order != members[name].order:
                members[name].order = order
                self.send(name, Hold(order))
        for name, member in members.items():
            is_needed = member.is_wanted or name in workers or member.has_experts
            if member.can_stop and is_needed == member.is_standby:
                self.send(SUPERVISOR, SetHosts([member.host], is_needed))

    def _place(self, layer: int, workers: list[str], up: dict[str, Held]) -> None:
        owners = self._owners.get(layer)
        has_news = self._new_load.get(layer, 0.0) > _EVIDENCE * self._count
        if owners is None or has_news or self._placed_on.get(layer) != workers:
            holders = {id: name for name, held in up.items() for id in held[layer]}
            before = [owners[id] if owners else holders.get(id) for id in range(self._count)]
            # Until there is evidence, all experts are taken to be alike.
            loads = [load + _EVIDENCE / 4 for load in self._loads.get(layer, [0.0] * self._count)]
            self._owners[layer] = place(loads, before, workers)
            self._new_load[layer], self._placed_on[layer] = 0.0, workers

    def _duties(self, worker: str, layer: int, up: dict[str, Held]) -> list[int]:
        """Its own experts, and those that it has and their owners lack."""
        held = {name: set(own[layer]) for name, own in up.items()}
        return [
            id
            for id, owner in enumerate(self._owners[layer])
            if owner == worker or (id in held[worker] and id not in held.get(owner, ()))
        ]

    def _row(self, name: str) -> ExpertRow:
        member, total = self._members[name], sum(map(sum, self._loads.values()))
        held = member.held or {}
        load = sum(
            self._loads[layer][id] for layer, own in held.items() if layer in self._loads for id in own
        )
        figures = (sum(map(len, held.values())), round(load / total, 4) if total else 0.0)
        if member.is_leaving or not member.is_wanted:
            return ExpertRow(
                name,
                "leaving" if figures[0] or (member.can_stop and not member.is_standby) else "standby",
                *figures,
            )
        if member.held is None or member.is_refused:
            return ExpertRow(name, "refused" if member.is_refused else "down", *figures)
        own = {
            layer: [id for id, owner in enumerate(owners) if owner == name]
            for layer, owners in self._owners.items()
        }
        return ExpertRow(name, "serving" if own == held else "moving", *figures)
