"""The operators' routes of a real gateway, whose peers are the test."""

import asyncio
import socket

import aiohttp
import pytest
from msgspec.structs import replace

from greenroom.gateway.actor import Gateway
from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.options import Deployment, ServedModel
from greenroom.spec.topology import ActorSpec
from greenroom.spec.topology_file import load_topology
from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import (
    CacheInfo,
    EngineRow,
    EngineRows,
    Generate,
    HostStatus,
    ModelStatus,
    Roster,
    TierReport,
)
from support.topologies import TWO_NODES

UP = ModelStatus("", CacheInfo(8, 16, "float16", 128, b"key", 64))


class Rig:
    """The gateway's runtime, and its client."""

    name = "gateway"
    post = run_job = None

    def __init__(self, deployment, listener):
        self.sent = asyncio.Queue()
        self.listener = lambda: listener
        self.gateway = Gateway(self, deployment)
        self.handle = self.gateway.handle
        self.http = aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}")

    def ready(self):
        pass

    def send(self, to, message):
        self.sent.put_nowait((to, message))

    async def get(self, path):
        async with self.http.get(path) as response:
            is_json = response.content_type == "application/json"
            return response.status, await (response.json() if is_json else response.text())


@pytest.fixture
async def rig(tiny, tmp_path):
    (path := tmp_path / "mine.toml").write_text(TWO_NODES)
    model = ServedModel(checkpoint=read_checkpoint(tiny), names=("tiny",))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        rig = Rig(Deployment(topology=load_topology(path), models={"": model}, node="one"), listener)
        await rig.gateway.start()
        async with rig.http:
            yield rig
        await rig.gateway._site.stop()


def running(*hosts, node="one", **fields):
    return {host: HostStatus(1, "running", 7, 0, node, **fields) for host in hosts}


async def test_health_follows_the_engines_and_names_what_is_down(rig):
    rig.handle(Roster(running("front", "a")))
    assert (await rig.get("/health"))[0] == 503
    rig.handle(UP)
    assert await rig.get("/health") == (200, {"status": "degraded", "down": ["b"]})
    rig.handle(Roster(running("front", "a", "b")))
    assert await rig.get("/health") == (200, {"status": "ok"})
    rig.handle(replace(UP, has_engine=False))
    assert (await rig.get("/health"))[0] == 503


async def test_a_request_is_admitted_while_there_is_no_engine(rig):
    rig.handle(replace(UP, has_engine=False))
    reply = asyncio.ensure_future(rig.http.post("/v1/completions", json={"prompt": "a"}))
    to, message = await asyncio.wait_for(rig.sent.get(), 60)
    assert (to, type(message)) == ("tokenizer", Generate)
    rig.handle(PeerDown("tokenizer"))
    assert (await reply).status == 503


async def test_actors_come_from_the_roster_too(rig):
    joined = {"c.worker": ActorSpec("worker", "c", engine="c")}
    rig.handle(Roster(running("front", "a") | running("c", node="late", actors=joined)))
    rows = {row.pop("name"): row for row in (await rig.get("/admin/actors"))[1]}
    place = {"kind": "worker", "host": "c", "engine": "c", "node": "late"}
    assert rows["c.worker"] == place | {"pid": 7, "state": "running", "restarts": 0}
    assert [rows["b.worker"][key] for key in ("node", "state", "pid")] == ["two", "unreachable", None]


async def test_a_question_that_the_router_cannot_answer_gets_503(rig):
    assert (await rig.get("/admin/engines"))[0] == 503
    rig.handle(PeerUp("router"))
    reply = asyncio.create_task(rig.get("/admin/engines"))
    _, lost = await rig.sent.get()
    rig.handle(PeerDown("router"))
    assert (await reply)[0] == 503

    rig.handle(PeerUp("router"))
    reply = asyncio.create_task(rig.get("/admin/engines"))
    _, question = await rig.sent.get()
    rig.handle(EngineRows(lost.number, []))
    rig.handle(EngineRows(question.number, [EngineRow("a", "both", "serving", "fma", 0, 0, 0.0, 0, {})]))
    assert [(row["model"], row["name"]) for row in (await reply)[1]["engines"]] == [("tiny", "a")]


async def test_the_reports_of_offloaders_add_up(rig):
    for offloader, used in (("x", 100), ("y", 20), ("x", 300)):
        rig.handle(TierReport("", "ram", used, {"hits": 16}, offloader))
    labels = '{model_name="tiny",tier="ram"}'
    text = (await rig.get("/metrics"))[1]
    assert f"kv_tier_bytes{labels} 320.0" in text and f"kv_tier_hits_total{labels} 48.0" in text
    rig.handle(PeerDown("x"))
    assert f"kv_tier_bytes{labels} 20.0" in (await rig.get("/metrics"))[1]
