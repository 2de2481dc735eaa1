"""A gateway's side of the conductor, with the test as both the conductor and the tokenizer."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from greenroom.gateway.conducting import ConductorLink
from greenroom.gateway.exchange import MAX_BACKLOG, Exchanges
from greenroom.gateway.metrics import NO_ENGINE, Metrics
from greenroom.gateway.models import Model
from greenroom.spec.checkpoint import GenerationDefaults
from greenroom.spec.errors import RequestError
from greenroom.spec.keys import Tenant
from greenroom.spec.options import QueueLimits
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import (
    Accepted,
    ControlRequest,
    Delta,
    Deltas,
    Edition,
    EncodedPrompt,
    Generate,
    HandOver,
    ModelStatus,
    Subcall,
    TextOptions,
    TextPrompt,
)

ANN = Tenant("ann")


def request(id):
    return Generate(id, [TextPrompt("Hi")], 1, SamplingParams(), TextOptions(), None, None)


class Rig:
    def __init__(self):
        self.to_model, self.to_conductor, metrics = [], [], Metrics()
        own = metrics.of_model("m", True)
        self.model = Model(("m",), "generate", GenerationDefaults(), self.to_model.append, own, refusal=None)
        self.exchanges = Exchanges(QueueLimits(max_num_queued_reqs=2))
        topology = SimpleNamespace(service=lambda kind: kind, conducting=SimpleNamespace(names=["auto"]))
        self.link = ConductorLink(
            topology,
            "g",
            [self.model],
            self.exchanges,
            metrics,
            lambda to, each: self.to_conductor.append(each),
        )
        self.link.set_up("conductor", is_up=True)

    def open(self, id):
        return self.exchanges.open(self.link.models[0], ANN, request(id))

    async def tell(self, *messages):
        for message in messages:
            self.link.handle(message)
        for _ in range(5):
            await asyncio.sleep(0)


async def test_a_held_call_holds_its_model_back_and_loses_nothing():
    rig, count = Rig(), MAX_BACKLOG + 10
    with rig.open("p"):
        await rig.tell(Subcall("p", "m", request("c"), "answer"), ControlRequest("c", "hold"))
        rig.exchanges.accept(Accepted("c", [EncodedPrompt(1, None, None)]))
        rig.exchanges.deliver(rig.model, Deltas("m", [Delta("c", 0, "x", [])] * count, NO_ENGINE))
        await rig.tell()
        assert rig.to_model[-1] == ControlRequest("c", "hold") and not rig.to_conductor[-1].deltas
        await rig.tell(ControlRequest("c", "resume"))
        assert rig.to_model[-1] == ControlRequest("c", "resume") and len(rig.to_conductor[-1].deltas) == count
        await rig.tell(ControlRequest("c", "abort"))
        assert rig.to_model[-1] == ControlRequest("c", "abort")


async def test_calls_fill_the_tenants_quota_which_refuses_only_new_requests():
    rig = Rig()
    with rig.open("p"):
        await rig.tell(*(Subcall("p", "m", request(id), "draft") for id in "abc"))
        assert [rig.exchanges.find(id).tenant for id in "abc"] == [ANN] * 3
        with pytest.raises(RequestError, match="4 answers open"), rig.open("q"):
            pass
        await rig.tell(*(ControlRequest(id, "abort") for id in "abc"))


async def test_a_handover_follows_its_request_and_its_models_health():
    rig = Rig()
    with rig.open("left"):
        pass
    with rig.open("routed"):
        await rig.tell(HandOver("left", "m", b"{}"), HandOver("routed", "m", b"{}"))
    assert rig.to_model == [request("routed"), ControlRequest("routed", "abort")]
    rig.model.refusal = "Down."
    with rig.open("late") as exchange:
        await rig.tell(HandOver("late", "m", b"{}"))
        assert exchange.error.status == 503


async def test_new_weights_or_another_adapter_of_the_same_name_are_a_new_version():
    rig, first = Rig(), Edition(adapters={"tuned": "one"})
    seen = []
    for edition in (first, replace(first, adapters={"tuned": "two"}), replace(first, generation=1)):
        rig.model.status = ModelStatus("m", None, edition=edition)
        with rig.open("p"):
            seen.append(rig.to_conductor[-1].versions)
    assert len({each["tuned"] for each in seen}) == 3 and seen[0]["m"] == seen[1]["m"] != seen[2]["m"]
