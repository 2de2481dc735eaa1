"""Hosts that start and stop on order. The supervisors and all links are real, and the processes are not."""

import asyncio
import contextlib
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest

from greenroom.actors import supervisor as supervision
from greenroom.actors.orphans import Orphans
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR, ActorSpec, HostSpec, NodeSpec, Supervision, Topology
from greenroom.transport.curve import write_link_key
from greenroom.transport.links import Links
from greenroom.transport.messages import Heartbeat, Roster, SetHosts
from support.server import PATIENCE_S, free_addresses


class World:
    def __init__(self):
        self.processes, self.starts, self.broken, self.roster = {}, [], set(), {}

    def order(self, running, *hosts):
        self.processes["front"].links.send(SUPERVISOR, SUPERVISOR, SetHosts(list(hosts), running))

    async def until(self, predicate):
        async with asyncio.timeout(PATIENCE_S):
            while not predicate():
                await asyncio.sleep(0.005)

    async def shows(self, **states):
        await self.until(lambda: states.items() <= {n: host.state for n, host in self.roster.items()}.items())


class Process:
    pid, is_frozen = 1, False

    def __init__(self, world, folder, name, incarnation, listener):
        self.world, self.name, self.ended = world, name, asyncio.Event()
        world.processes[name] = self
        world.starts.append(name)
        self.links = Links(folder, name, incarnation, self.receive, None)
        self.links.connect(SUPERVISOR, 0)
        if name in world.broken:
            self.kill()
        else:
            self.links.send(SUPERVISOR, SUPERVISOR, Heartbeat(name, True, True))

    def receive(self, sender, to, message):
        if self.name == "front" and isinstance(message, Roster):
            self.world.roster = message.hosts

    def kill(self):
        self.ended.set()

    async def wait(self):
        await self.ended.wait()
        self.links.close()
        return "exited", ""


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr("greenroom.actors.keeper.HostProcess", lambda *arguments: Process(world, *arguments))
    monkeypatch.setattr(supervision, "Orphans", create_autospec(Orphans))  # or pytest would adopt them
    monkeypatch.setattr("greenroom.actors.cluster.model_mismatch", lambda *nodes: None)  # there are no models
    return world


def topology(near="", far="", nodes=()):
    hosts = {"front": HostSpec(node=near), "s": HostSpec(node=far, standby=True)}
    hosts |= {"w": HostSpec(node=far), "x": HostSpec(node=far)}
    kinds = {"front": "gateway", "s": "scheduler", "w": "worker", "x": "experts"}
    actors = {kind: ActorSpec(kind, host) for host, kind in kinds.items()}
    addresses = {name: NodeSpec(each) for name, each in zip(nodes, free_addresses(len(nodes)), strict=True)}
    return Topology(hosts, actors, Supervision(hang_timeout_s=1e3, max_restarts=0), nodes=addresses)


@contextlib.asynccontextmanager
async def running(topology, node="", key=None, placer=None):
    folder = Path(tempfile.mkdtemp(prefix="gr-", dir="/tmp"))
    deployment = Deployment(topology=topology, models={}, node=node, link_key_file=key)
    supervisor = supervision.Supervisor(deployment, folder, None, placer=placer)
    task = asyncio.create_task(supervisor.run())
    try:
        yield task
    finally:
        supervisor._stop()
        await task
        shutil.rmtree(folder)


@pytest.fixture
def key(tmp_path):
    write_link_key(tmp_path / "key")
    return str(tmp_path / "key")


async def test_orders_move_whole_groups_once_and_count_as_no_failure(world):
    async with running(topology()) as server:
        await world.shows(x="running", s="standby", w="standby")
        for _ in range(2):
            world.order(True, "w", "x", "unknown")
        await world.shows(s="running", w="running")
        world.order(False, "s", "x")
        await world.shows(s="standby", w="standby", x="standby")
        world.order(True, "x")
        await world.shows(x="running")
        world.order(False, "x")
        world.order(True, "x")
        await world.until(lambda: world.roster["x"].incarnation == 3 and world.roster["x"].state == "running")
        assert sorted(world.starts) == ["front", "s", "w", "x", "x", "x"]
        assert not any(host.restarts for host in world.roster.values()) and not server.done()


async def test_a_standby_host_that_cannot_start_leaves_the_server_running(world):
    world.broken.add("w")
    async with running(topology()) as server:
        await world.shows(s="standby")
        world.order(True, "s")
        await world.shows(w="restarting")
        world.order(False, "s")
        await world.shows(w="standby")
        world.broken.clear()
        world.order(True, "s")
        await world.shows(s="running", w="running")
        assert not server.done()


async def test_an_order_reaches_another_node_and_waits_for_one_that_is_away(world, key):
    both = topology("near", "far", ["near", "far"])
    async with running(both, "near", key):
        await world.shows(s="unreachable")
        world.order(True, "s")
        async with running(both, "far", key):
            await world.shows(s="running", w="running", x="running")
            world.order(False, "x")
            await world.shows(s="running", x="standby")


async def test_a_placer_gets_each_change_for_its_hosts(world, key):
    calls = []
    placer = SimpleNamespace(hosts={"s", "w", "x"}, set_hosts=lambda *call: calls.append(call))
    async with running(topology("near", "far", ["near"]), "near", key, placer):
        await world.shows(s="standby", x="starting")
        world.order(True, "s", "x")
        world.order(False, "x")
        await world.shows(s="starting", w="starting", x="standby")
    assert calls == [(["x"], True), (["s", "w"], True), (["x"], False)] and world.starts == ["front"]
