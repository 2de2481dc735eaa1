"""The actor alone, with its messages in orders that a real server meets only by chance."""

import pytest
from tokenizers import Tokenizer

from greenroom.actors.tokenizer.actor import TokenizerActor
from greenroom.actors.topologies import find_topology
from greenroom.gateway.metrics import NO_ENGINE
from greenroom.gateway.openai.requests import CompletionBody
from greenroom.gateway.openai.translate import completion_request
from greenroom.spec.checkpoint import GenerationDefaults, read_checkpoint
from greenroom.spec.options import Deployment, ServedModel
from greenroom.transport.actor import PeerDown
from greenroom.transport.messages import (
    Availability,
    CacheInfo,
    ControlRequest,
    ControlSequence,
    Output,
    Outputs,
)

CACHE = CacheInfo(64, 16, "float16", 1024, b"")


class Harness:
    """Stands in for the host. A job runs only when the test says so."""

    name = "tokenizer"
    post = ready = None

    def __init__(self, tiny):
        self.sent, self.jobs = [], []
        self.topology = find_topology("default")
        deployment = Deployment(
            topology=self.topology, models={"": ServedModel(checkpoint=read_checkpoint(tiny), names=("m",))}
        )
        self.actor = TokenizerActor(self, deployment)
        self.tell(Availability(CACHE))

    def send(self, to, message):
        self.sent.append(message)

    def run_job(self, job):
        self.jobs.append(job)

    def tell(self, message):
        """What the actor sends in answer."""
        self.sent = []
        self.actor.handle(message)
        return self.sent

    def request(self, **fields):
        request = completion_request(CompletionBody(prompt="the work", **fields), GenerationDefaults())
        self.tell(request)
        return request.request_id

    def finish_job(self):
        return self.tell(self.jobs.pop(0)())


@pytest.fixture
def harness(tiny):
    return Harness(tiny)


def test_a_request_aborted_while_it_is_encoded_is_never_submitted(harness):
    harness.tell(ControlRequest(harness.request(), "abort"))
    assert harness.finish_job() == []


def test_a_request_from_before_an_engine_failure_is_never_submitted(harness):
    harness.request()
    harness.tell(Availability(None))
    harness.tell(Availability(CACHE))
    assert harness.finish_job() == []


def test_a_stop_string_aborts_only_its_own_sequence(harness, tiny):
    a, b = map(Tokenizer.from_file(str(tiny / "tokenizer.json")).token_to_id, "ab")
    harness.request(n=2, stop="a")
    first, second = (submit.sequence_id for submit in harness.finish_job()[1:])
    abort, _ = harness.tell(Outputs([Output(first, 0, [a]), Output(second, 0, [b])], NO_ENGINE))
    assert abort == ControlSequence(first, "abort")
    [late] = harness.tell(Outputs([Output(first, 1, [b]), Output(second, 1, [b])], NO_ENGINE))
    assert [(delta.index, delta.text) for delta in late.deltas] == [(1, "b")]


def test_the_gateways_death_aborts_every_sequence(harness):
    harness.request(n=3)
    expected = {ControlSequence(submit.sequence_id, "abort") for submit in harness.finish_job()[1:]}
    assert len(expected) == 3
    assert set(harness.tell(PeerDown(harness.topology.gateway))) == expected
