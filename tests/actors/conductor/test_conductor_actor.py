"""The conductor, with the test as its gateway."""

import asyncio
import struct
import tomllib
from types import SimpleNamespace

import msgspec

from greenroom.actors.conductor.actor import Conductor
from greenroom.gateway.openai.requests import ChatBody
from greenroom.gateway.openai.translate import chat_request
from greenroom.gateway.wishes import NO_DEFAULTS
from greenroom.spec import clock
from greenroom.spec.conducting import parse_conducting
from greenroom.transport.actor import PeerDown
from greenroom.transport.links import decode_message
from greenroom.transport.messages import (
    Conduct,
    ControlRequest,
    Delta,
    Failed,
    Part,
    Progress,
    Subcall,
    Usage,
)

RATED = '[collaborations.m]\nmode = "ratings"\nmodels = ["a", "b"]'
CACHED = """
auto = { default = "a" }
semantic_cache = { encoder = "e", encoder_timeout_s = 120, threshold = 0.9, ttl_s = 1000, size_mb = 0.02 }
"""
VECTORS = {"east": (2, 0), "nearly east": (1, 0.4), "north-east": (1, 1)}


class Rig:
    def __init__(self, tables):
        self.sent, self.is_afar = [], False
        runtime = SimpleNamespace(
            send=lambda to, message: self.sent.append(message), post=None, run_job=None, ready=None
        )
        topology = SimpleNamespace(conducting=parse_conducting(tomllib.loads(tables)), gateway="gateway")
        self.conductor = Conductor(runtime, SimpleNamespace(topology=topology))

    async def tell(self, *messages):
        """Returns what the conductor sends until it has nothing more to do."""
        for message in messages:
            self.conductor.handle(message)
        for _ in range(20):
            await asyncio.sleep(0)
        sent, self.sent = self.sent, []
        return sent

    async def ask(self, model, text="Hi", version="1", **fields):
        body = msgspec.convert({"messages": [{"role": "user", "content": text}]} | fields, ChatBody)
        request = chat_request(body, NO_DEFAULTS)
        self.is_afar = not self.is_afar  # every other one comes from a gateway on another host
        if self.is_afar:
            request = decode_message(msgspec.msgpack.encode(request))
        self.id = request.request_id
        return await self.tell(Conduct("gateway", model, request, {"a": version, "b": "1", "e": "1"}))

    async def is_hit(self, text, version="1", version_at_end=None, **answer):
        [message] = await self.ask("auto", text, version)
        if isinstance(message, Subcall) and message.model == "e":
            vector = struct.pack("<2f", *VECTORS[text]) if text in VECTORS else None
            down = Failed(message.request.request_id, 503, "Down.")
            [message] = await self.tell(progress(message, "stop", vector=vector) if vector else down)
        if isinstance(message, Subcall):
            [message] = await self.tell(progress(message, "stop", version_at_end or version, **answer))
        return msgspec.json.decode(message.remarks)["semantic_cache"]["hit"]


def progress(call, finish=None, version="1", **fields):
    id = call.request.request_id
    return Progress(
        id, [Delta(id, 0, "x", [1], finish, **fields)], Usage(), is_last=bool(finish), version=version
    )


def aborts(calls):
    return [ControlRequest(call.request.request_id, "abort") for call in calls]


async def test_a_slow_client_holds_the_calls_back_and_loses_nothing():
    rig = Rig(RATED)
    first, _ = await rig.ask("m", n=2)
    id = first.request.request_id
    assert await rig.tell(ControlRequest(rig.id, "hold"), *[progress(first)] * 50) == [
        ControlRequest(id, "hold")
    ]
    *passed, last = await rig.tell(ControlRequest(rig.id, "resume"))
    assert len(passed) == 50 and last == ControlRequest(id, "resume")


async def test_the_usage_has_what_was_generated_while_the_client_was_slow():
    rig = Rig(RATED)
    first, second = await rig.ask("m", n=2)

    def counted(call, tokens, finish=None):
        return msgspec.structs.replace(progress(call, finish), usage=Usage(5, 0, tokens))

    await rig.tell(ControlRequest(rig.id, "hold"), counted(first, 1), counted(first, 2, "stop"))
    await rig.tell(counted(second, 1, "stop"))
    *_, last = await rig.tell(ControlRequest(rig.id, "resume"))
    assert last.is_last and last.usage == Usage(10, 0, 3)


async def test_an_abort_a_lost_gateway_and_a_failure_each_end_every_call():
    rig = Rig(RATED)
    calls = await rig.ask("m", n=2)
    assert set(await rig.tell(ControlRequest(rig.id, "abort"))) == set(aborts(calls))
    calls = await rig.ask("m", n=2)
    assert await rig.tell(PeerDown("another")) == []
    assert set(await rig.tell(PeerDown("gateway"))) == set(aborts(calls))
    assert await rig.tell(*map(progress, calls)) == []
    first, second = await rig.ask("m", n=2)
    assert await rig.tell(Failed(first.request.request_id, 503, "No.")) == [
        *aborts([second]),
        Failed(rig.id, 503, "No."),
    ]
    assert len(asyncio.all_tasks()) == 1


async def test_the_cache_has_a_threshold_and_a_time_to_live():
    rig, now = Rig(CACHED), 0
    with clock.simulated(lambda: now):
        assert [await rig.is_hit(text) for text in VECTORS] == [False, True, False]
        now = 1000
        assert not await rig.is_hit("east")


async def test_the_cache_tells_figures_apart_where_the_encoder_does_not(monkeypatch):
    unlike = [
        "12 + 3",
        "12 - 3",
        "3 + 12",
        "(3+4)*5",
        "3+4*5",
        "x + y",
        "x - y",
        "5",
        ".5",
        "5!",
        "5%",
        "C++",
        "C#",
        "email",
    ]
    rig = Rig(CACHED)
    for text in (*unlike, "So, 12+3?", "e-mail"):
        monkeypatch.setitem(VECTORS, text, (1, 0))
        assert await rig.is_hit(text) == (text not in unlike), text


async def test_the_cache_never_answers_for_other_weights():
    rig = Rig(CACHED)
    assert not await rig.is_hit("east", "1", version_at_end="2")
    assert [await rig.is_hit("east", version) for version in "1122"] == [False, True, False, True]


async def test_the_cache_is_bounded_and_keeps_no_tool_call():
    rig = Rig(CACHED)
    for _ in range(2):
        assert not await rig.is_hit("east", parts=[Part("call", "shell")])
        assert not await rig.is_hit("east", parts=[Part("text", "long" * 1000)])
    for text in ("east", *map(str, range(20))):  # the encoder fails on these
        assert not await rig.is_hit(text)
    assert await rig.is_hit("19") and not await rig.is_hit("nearly east")
