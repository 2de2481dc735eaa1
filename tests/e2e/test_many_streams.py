"""Many clients at once, some of which do not read."""

import asyncio
import json
import resource
import socket

import aiohttp
import pytest

from support.gauges import load
from support.server import PATIENCE_S, Server, wait_until
from support.serving import frozen, supervised

NUM_STREAMS = 1000
OPEN_FILES = 2 * NUM_STREAMS


@pytest.fixture(scope="module")
def limit_files():
    _, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < OPEN_FILES:
        pytest.skip(f"needs {OPEN_FILES} open files, and the hard limit is {hard}")
    yield lambda soft: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture(scope="module")
def server(tiny, limit_files, tmp_path_factory):
    """Its worker has a process of its own, which may be frozen for as long as a test needs."""
    topology = supervised(tmp_path_factory.mktemp("topology"), "split", hang_timeout_s=PATIENCE_S)
    limit_files(NUM_STREAMS)  # the server inherits this, and must raise it
    with Server(tiny, *topology, "--threads", 1, "--kv-cache-size", "64MB", "--no-access-log") as running:
        limit_files(OPEN_FILES)
        yield running
        wait_until(lambda: load(running) == (0, 0))
        assert running.metric("vllm:kv_cache_usage_perc") == 0
        assert {row["restarts"] for row in running.actors()} == {0}
        assert "Traceback" not in running.log()


def client(server, **connector):
    return aiohttp.ClientSession(
        server.url,
        connector=aiohttp.TCPConnector(limit=0, **connector),
        timeout=aiohttp.ClientTimeout(total=PATIENCE_S),
    )


def numbered(number):
    """A request whose answer differs from the others', so that a token sent to the wrong stream shows."""
    fields = {"prompt": f"Stream {number}", "max_tokens": 8 + number % 17, "seed": number}
    return fields | {"ignore_eos": True, "return_token_ids": True}


async def open_stream(session, body):
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    response = await session.post("/v1/completions", json=streamed)
    assert response.status == 200
    return response


async def read_tokens(response):
    """Of a stream that must end properly, with the usage that its tokens add up to."""
    *events, done = (await response.read()).removesuffix(b"\n\n").split(b"\n\n")
    *chunks, last = (json.loads(event.removeprefix(b"data: ")) for event in events)
    tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert (done, chunks[-1]["choices"][0]["finish_reason"]) == (b"data: [DONE]", "length")
    assert last["usage"]["completion_tokens"] == len(tokens)
    return tokens


def tokens_alone(server, body):
    return server.post("/v1/completions", body)[1]["choices"][0]["token_ids"]


async def test_a_thousand_streams_at_once_all_complete(server):
    bodies = list(map(numbered, range(NUM_STREAMS)))
    generated = server.metric("vllm:generation_tokens_total")
    async with client(server) as session:
        with frozen(server.actor("worker")["pid"]):  # so none can end before all have begun
            responses = await asyncio.gather(*(open_stream(session, body) for body in bodies))
        answers = await asyncio.gather(*map(read_tokens, responses))
    assert list(map(len, answers)) == [body["max_tokens"] for body in bodies]
    assert server.metric("vllm:generation_tokens_total") - generated == sum(map(len, answers))
    assert answers[::25] == [tokens_alone(server, body) for body in bodies[::25]]


def small_buffer(address):
    family, kind, protocol, *_ = address
    connection = socket.socket(family, kind, protocol)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
    return connection


def all_are_held(server, count):
    """A busy gateway may also hold a request for a moment, so this must last through another's answer."""
    generated = server.metric("vllm:generation_tokens_total")
    generated += len(tokens_alone(server, numbered(0)))
    return load(server) == (0, count) and server.metric("vllm:generation_tokens_total") == generated


async def test_clients_that_stop_reading_are_held_and_take_nothing_from_others(server):
    # Over 20 MB of scores each, which is far more than the sockets can hold.
    long = {"n": 16, "max_tokens": 4000, "logprobs": 20}
    async with client(server, socket_factory=small_buffer) as idle, client(server) as reading:
        unread = [await open_stream(idle, numbered(number) | long) for number in range(2)]
        await asyncio.to_thread(wait_until, lambda: all_are_held(server, 32))
        assert server.metric("vllm:kv_cache_usage_perc") == 0
        generated = server.metric("vllm:generation_tokens_total")
        bodies = list(map(numbered, range(50)))
        answers = [await read_tokens(await open_stream(reading, body)) for body in bodies]
        assert list(map(len, answers)) == [body["max_tokens"] for body in bodies]
        # Every step in the meantime was for those who read.
        assert server.metric("vllm:generation_tokens_total") - generated == sum(map(len, answers))
        assert load(server) == (0, 32)
        for response in unread:
            response.close()
