"""The actor alone, with its messages in orders that a real server meets only by chance."""

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from greenroom.actors.tokenizer.actor import TokenizerActor
from greenroom.actors.topologies import find_topology
from greenroom.gateway.metrics import NO_ENGINE
from greenroom.gateway.openai.requests import CompletionBody
from greenroom.gateway.openai.translate import completion_request
from greenroom.spec.checkpoint import GenerationDefaults, read_checkpoint
from greenroom.spec.options import BatchOptions, Deployment, ServedModel
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.actor import PeerDown
from greenroom.transport.messages import (
    Accepted,
    Availability,
    CacheInfo,
    Constraint,
    ControlRequest,
    ControlSequence,
    Deltas,
    Generate,
    Output,
    Outputs,
    Session,
    TextOptions,
    TextPrompt,
)

CACHE = CacheInfo(64, 16, "float16", 1024, b"")


class Harness:
    """Stands in for the host. A job runs only when the test says so."""

    name = "tokenizer"
    post = ready = None

    def __init__(self, tiny, **model):
        self.sent, self.jobs = [], []
        self.topology = find_topology("default")
        deployment = Deployment(
            topology=self.topology,
            models={"": ServedModel(checkpoint=read_checkpoint(tiny), names=("m",), **model)},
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


def test_each_sequence_carries_its_session_and_a_prewarmed_one_asks_for_no_token(harness):
    harness.request(n=2, prompt_cache_key="k", prompt_cache_options={"ttl": "90s", "prewarm": True})
    submits = harness.finish_job()[1:]
    assert [(each.session, each.max_tokens) for each in submits] == [(Session("k", 90), 0)] * 2


@pytest.mark.parametrize(("key", "caching"), [("k", True), (None, True), ("k", False)])
def test_a_fingerprint_is_made_only_if_it_can_be_of_use(tiny, key, caching):
    harness = Harness(tiny, batch=BatchOptions(enable_prefix_caching=caching))
    harness.request(prompt_cache_key=key)
    [prompt] = harness.finish_job()[0].prompts
    assert bool(prompt.fingerprint) == bool(key and caching)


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


def test_a_request_for_no_answer_is_only_encoded(harness):
    text = TextOptions(return_token_strs=True)
    prompts = [TextPrompt("<|im_end|>" * 2000), TextPrompt("")]
    harness.tell(Generate("r", prompts, 0, SamplingParams(), text, None, None))
    [accepted] = harness.finish_job()
    assert [prompt.token_strs for prompt in accepted.prompts] == [["<|im_end|>"] * 2000, []]
    harness.tell(Generate("r", [TextPrompt("a" * 2**22)], 0, SamplingParams(), text, None, None))
    [failed] = harness.finish_job()
    assert (failed.status, failed.param) == (400, "prompt")


def constrained(harness, n):
    request = completion_request(CompletionBody(prompt="the work", n=n), GenerationDefaults())
    harness.tell(replace(request, constraint=Constraint("regex", "a+", "some_field"), trace="parent"))
    submits = harness.finish_job()
    assert [(submit.grammar, submit.trace) for submit in submits] == [("start: /a+/", "parent")] * n
    return [submit.sequence_id for submit in submits]


def test_a_request_with_a_grammar_is_accepted_with_its_first_output(harness):
    first, second = constrained(harness, 2)
    sent = [harness.tell(Outputs([Output(id, 0, [5])], NO_ENGINE)) for id in (first, second)]
    assert [list(map(type, messages)) for messages in sent] == [[Accepted, Deltas], [Deltas]]


def test_a_grammars_failure_ends_the_whole_request(harness):
    first, second, third = constrained(harness, 3)
    outputs = [Output(first, 0, [], error="it is wrong"), Output(second, 0, [5])]
    *aborts, deltas, failed = harness.tell(Outputs(outputs, NO_ENGINE))
    assert set(aborts) == {ControlSequence(second, "abort"), ControlSequence(third, "abort")}
    assert (deltas.deltas, failed.status, failed.param) == ([], 400, "some_field")
    assert "it is wrong" in failed.message
