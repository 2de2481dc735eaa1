"""The gateway's bookkeeping, on invented messages from the tokenizer."""

import contextlib
import dataclasses
import json

import pytest

from greenroom.gateway.access import SOLE_TENANT
from greenroom.gateway.exchange import MAX_BACKLOG, Exchanges
from greenroom.gateway.metrics import NO_ENGINE, Metrics
from greenroom.gateway.models import DRAINING, Model
from greenroom.gateway.openai.replies import CompletionReply
from greenroom.gateway.openai.requests import CompletionBody, StreamOptions
from greenroom.gateway.openai.translate import completion_request
from greenroom.spec.checkpoint import GenerationDefaults
from greenroom.spec.errors import RequestError
from greenroom.spec.keys import Tenant
from greenroom.spec.options import QueueLimits
from greenroom.transport.messages import (
    Accepted,
    Admitted,
    ControlRequest,
    Delta,
    Deltas,
    EncodedPrompt,
    ScoredToken,
)


class Front:
    def __init__(self, limits=None):
        self.sent = []
        metrics = Metrics().of_model("model", True)
        self.model = Model(("model",), "generate", GenerationDefaults(), self.sent.append, metrics, None)
        self.exchanges = Exchanges(limits or QueueLimits())

    @property
    def actions(self):
        return [message.action for message in self.sent if isinstance(message, ControlRequest)]

    @contextlib.contextmanager
    def open(self, tenant=SOLE_TENANT, prompt="x", **fields):
        body = CompletionBody(prompt=prompt, **fields)
        with self.exchanges.open(
            self.model, tenant, completion_request(body, GenerationDefaults())
        ) as exchange:
            self.exchanges.accept(Accepted(exchange.request.request_id, [EncodedPrompt(3, None, None)]))
            yield exchange, CompletionReply(body, "model", exchange)

    def deliver(self, exchange, text="a", **fields):
        admitted = None if exchange.completion_tokens else Admitted(0, 0.0)
        delta = Delta(exchange.request.request_id, 0, text, [7], admitted=admitted, **fields)
        self.exchanges.deliver(self.model, Deltas("", [delta], NO_ENGINE))


@pytest.fixture
def front():
    return Front()


async def test_a_backlog_holds_the_request_until_it_is_read(front):
    with front.open() as (exchange, _):
        for _ in range(2 * MAX_BACKLOG):
            front.deliver(exchange)
        assert front.actions == ["hold"]
        assert len(await exchange.read()) == 2 * MAX_BACKLOG
    assert front.actions == ["hold", "resume", "abort"]


def test_an_adapter_that_was_looked_up_earlier_is_down_when_its_model_is(front):
    """A tool loop keeps it between rounds, and nobody would answer the next."""
    base, request = front.model, completion_request(CompletionBody(prompt="x"), GenerationDefaults())
    adapter = dataclasses.replace(base, parent=base, adapter="id")
    base.refusal = DRAINING
    with front.exchanges.open(adapter, SOLE_TENANT, request, is_under_way=True):
        base.refusal = "It is down."
    with (
        pytest.raises(RequestError, match="is down"),
        front.exchanges.open(adapter, SOLE_TENANT, request, True),
    ):
        pass


async def test_a_finished_request_is_not_aborted(front):
    with front.open() as (exchange, _):
        front.deliver(exchange, finish_reason="stop")
        assert [len(await exchange.read()) for _ in range(2)] == [1, 0]
    assert front.actions == []


async def test_a_failure_comes_after_the_text_before_it(front):
    with front.open() as (exchange, _):
        front.deliver(exchange)
        front.exchanges.fail_all(front.model, "The worker died.")
        front.deliver(exchange, "late")
        assert [delta.text for delta in await exchange.read()] == ["a"]
        with pytest.raises(RequestError, match="worker died"):
            await exchange.read()


def test_admission_is_bounded_and_recovers(front):
    with contextlib.ExitStack() as stack:
        for _ in range(QueueLimits().max_num_queued_reqs // 128):
            stack.enter_context(front.open(n=128))
        with pytest.raises(RequestError) as caught, front.open():
            pass
    assert caught.value.status == 429
    with front.open(n=128) as (exchange, _):
        assert front.sent[-1] is exchange.request


async def test_continuous_usage_counts_up_to_each_chunk(front):
    with front.open(stream=True, stream_options=StreamOptions(continuous_usage_stats=True)) as (
        exchange,
        reply,
    ):
        for text in ("", "é", "b"):
            front.deliver(exchange, text)
        chunks = [json.loads(reply.events(delta)[6:] or "null") for delta in await exchange.read()]
    assert [chunk and chunk["usage"]["completion_tokens"] for chunk in chunks] == [None, 2, 3]


async def test_text_offsets_count_characters(front):
    pieces = [b"a", b"\xe4", b"\xb8", b"\x96b", b"\xc3", b"cd", b"e"]  # a 世 b U+FFFD c d e
    with front.open(logprobs=0) as (exchange, reply):
        for piece in pieces:
            front.deliver(exchange, logprobs=[ScoredToken(7, piece, -1.0, 1)])
        [choice] = reply.whole(await exchange.read())["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 1, 3, 4, 6]


def refusal(front, **fields):
    with pytest.raises(RequestError) as caught, front.open(**fields):
        pass
    assert caught.value.status == 429
    return caught.value.message


def test_a_tenant_cannot_take_more_than_its_share():
    front, a, b = Front(QueueLimits(max_num_queued_reqs=10)), Tenant("a", 0.4), Tenant("b", 0.8)
    with front.open(a, n=4):
        assert "share is 4" in refusal(front, tenant=a)
        with front.open(b, n=6):
            assert "takes 10" in refusal(front, tenant=b)
    with front.open(a, n=12) as (exchange, _):  # alone, so trying again would never help
        assert exchange.num_open == 12


def test_prompt_tokens_count_until_the_first_output():
    front = Front(QueueLimits(max_num_queued_tokens=10))
    with front.open() as (first, _):
        assert "has 3 prompt tokens waiting" in refusal(front, prompt=[1] * 8)
        front.deliver(first)
        with front.open(prompt=[1] * 10) as (second, _):
            assert second.queued_tokens == 3
