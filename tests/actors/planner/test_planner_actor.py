"""The real planner, router and schedulers over invented workers. The test is their supervisor."""

import pytest
from msgspec.structs import replace

from greenroom.actors.planner.actor import Planner, Tick
from greenroom.actors.router.actor import Router
from greenroom.spec import clock
from greenroom.spec.topology import HostSpec, PlannerSpec
from greenroom.transport.actor import PeerDown
from greenroom.transport.messages import AskEngines, HostStatus, Roster, SetHosts
from support.cluster import Cluster

PLANNER = "_.planner"


class Planned(Cluster):
    def __init__(self):
        super().__init__(dict.fromkeys("abc", "both"), absent="abc", max_num_seqs=2)
        topology, self.now, self.restarts = self.deployment.topology, 0.0, {}
        hosts = topology.hosts | dict.fromkeys("bc", HostSpec(standby=True))
        planned = replace(topology, hosts=hosts, planner=PlannerSpec(scale_down_after_s=0))
        self.deployment = replace(self.deployment, topology=planned.with_planner(""))
        self.broken = set()

    def restart(self, name, kind):
        for other in self.alive.keys() - {name} if name in self.alive else ():
            self.links[name, other].append((PeerDown(name), None))
        self.alive[name], self.views[name] = next(self.incarnations), {}
        self.actors[name] = kind(self.runtime(name), self.deployment)
        for other in self.alive.keys() - {name}:
            self.connect(name, other)

    def settle(self):
        """No step is answered meanwhile."""
        self.run(but=[f"{name}.worker" for name in self.engines])

    def tick(self, seconds=0.01):
        """Returns the engines whose hosts are then up."""
        self.now += seconds
        states = {name: "running" if name in self.alive else "standby" for name in self.engines}
        states |= dict.fromkeys(self.restarts, "restarting")
        roster = {name: HostStatus(1, state, 1, self.restarts.get(name, 0)) for name, state in states.items()}
        self.actors[PLANNER].handle(Roster(roster))
        self.actors[PLANNER].handle(Tick())
        self.settle()
        for order in self.told.pop("supervisor", []):
            assert isinstance(order, SetHosts)
            for host in order.hosts:
                self.obey(host, order.running)
        self.settle()
        return "".join(name for name in self.engines if name in self.alive)

    def obey(self, host, running):
        if not running:
            self.restarts.pop(host, None)
            if host in self.alive:
                self.kill(host)
        elif host in self.broken:
            self.restarts[host] = self.restarts.get(host, -1) + 1
        elif host not in self.alive:
            self.start(host)

    def burst(self):
        """More sequences than an engine has slots for, some way into their answers."""
        ids = [self.submit([1 + len(self.submits), 2, 3], 60) for _ in range(4)]
        self.run(until=lambda: max(len(self.tokens[id]) for id in ids) >= 10)
        return ids

    def states(self):
        return {name: row.state for name, row in self.rows().items()}


@pytest.fixture
def cluster():
    cluster = Planned()
    with clock.simulated(lambda: cluster.now):
        cluster.restart("router", Router)
        cluster.restart(PLANNER, Planner)
        cluster.start("a")
        cluster.run()
        yield cluster


def draining(cluster):
    """Leaves b draining, with a stream."""
    ids = cluster.burst()
    assert cluster.tick() == "ab"
    ids.append(cluster.submit([7, 8, 9], 60))
    cluster.run(until=lambda: cluster.tokens[ids[-1]])
    assert cluster.tick(100) == cluster.tick(100) == "ab"
    assert cluster.states() == {"a": "serving", "b": "draining"}
    return ids


@pytest.mark.parametrize("restarts_planner", [False, True])
def test_an_engine_is_stopped_only_when_its_streams_have_ended(cluster, restarts_planner):
    ids = draining(cluster)
    if restarts_planner:
        cluster.restart(PLANNER, Planner)
        cluster.settle()
        assert cluster.states()["b"] == "serving"
    assert cluster.tick(100) == cluster.tick(100) == "ab"
    cluster.run()
    assert cluster.tick(100) == cluster.tick(100) == "a"
    cluster.assert_answered(ids)
    assert cluster.states() == {"a": "serving", "b": "standby"} and not cluster.counts["replays"]


def test_a_new_router_is_told_again_which_engine_is_to_go(cluster):
    draining(cluster)
    cluster.restart("router", Router)
    cluster.run()
    assert cluster.tick(100) == "ab" and cluster.states()["b"] == "drained"
    assert cluster.tick(100) == "a"


def test_a_draining_engine_is_taken_back_before_another_is_started(cluster):
    draining(cluster)
    cluster.burst()
    assert cluster.tick() == "ab" and cluster.states()["b"] == "serving"


def test_an_engine_that_an_operator_drains_gets_a_stand_in(cluster):
    cluster.rows("a", drain=True)
    assert cluster.tick(100) == cluster.tick(100) == "ab"
    cluster.actors["router"].handle(AskEngines(0))
    assert "minimum" in cluster.told["gateway"].pop().pools[0].last_change


def test_an_engine_that_cannot_start_gives_way_to_the_next(cluster):
    cluster.broken.add("b")
    cluster.rows("a", drain=True)
    assert [cluster.tick(10) for _ in range(7)][-2:] == ["ac", "ac"] and not cluster.restarts
