"""The planner as an actor. Each interval it asks the router for the load, and resizes the pools.

An engine is stopped only once the router has said that it is drained, so no request notices.
"""

from greenroom.actors.planner.policy import Goal
from greenroom.actors.planner.pool import Member, Pool
from greenroom.spec import clock
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR, Role
from greenroom.transport.actor import Actor, PeerUp, Runtime
from greenroom.transport.messages import AskLoad, HostStatus, LoadReport, Roster, SetHosts, Steer


class Tick:
    pass


class Planner(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        topology, routing = deployment.topology, deployment.model_of(runtime.name).routing
        assert topology.planner
        spec, elastic = topology.planner, topology.elastic_engines()
        self._router = topology.peer(runtime.name, "router")
        self._interval_s = spec.interval_s
        self._hosts: dict[str, HostStatus] = {}
        self._is_ticking = False
        members: dict[Role, list[Member]] = {}
        for scheduler in topology.peers(runtime.name, "scheduler"):
            name, engine = topology.engine_of(scheduler)
            member = Member(name, topology.actors[scheduler].host, elastic.get(name, []))
            members.setdefault(engine.role, []).append(member)
        targets_s = routing.ttft_target_s, routing.itl_target_s
        self._pools = []
        for role, pool in members.items():
            if (least := sum(not member.hosts for member in pool)) < len(pool):
                goal = Goal(
                    role, *targets_s, least, spec.interval_s, spec.scale_down_after_s, spec.max_utilization
                )
                self._pools.append(Pool(goal, pool, topology.supervision.start_timeout_s))

    def handle(self, message: object) -> None:
        match message:
            case Roster():
                self._hosts = message.hosts
            case PeerUp(self._router) if not self._is_ticking:
                self._is_ticking = True
                self.post(Tick(), self._interval_s)
            case Tick():
                self.send(self._router, AskLoad())
                self.post(Tick(), self._interval_s)
            case LoadReport():
                self._review(message)

    def _review(self, report: LoadReport) -> None:
        rows = [pool.review(report, self._hosts, clock.now()) for pool in self._pools]
        self.send(self._router, Steer([name for pool in self._pools for name in pool.retired], rows))
        members = [member for pool in self._pools for member in pool.members]
        # Repeated until they have been carried out, since a link between nodes may break.
        for order in ("stop", "start"):
            if hosts := [host for member in members if member.order == order for host in member.hosts]:
                self.send(SUPERVISOR, SetHosts(hosts, running=order == "start"))
