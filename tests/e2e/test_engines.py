"""Real engines that die at a chosen token: no client can tell, unless its own request is at fault."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.server import Server, wait_until
from support.serving import POISON, body, read_events, supervised, with_dying_worker

LONG = list(range(20, 120))
REQUESTS = {
    "sampled": {"prompt": LONG, "temperature": 0.9, "top_p": 0.9, "n": 2},
    "penalised": {
        "temperature": 0.7,
        "presence_penalty": 1.5,
        "frequency_penalty": 0.7,
        "repetition_penalty": 1.3,
        "ignore_eos": False,
        "min_tokens": 40,
    },
    "constrained": {"structured_outputs": {"regex": "([a-z]{2,5} [0-9]{3}, ){30}"}, "ignore_eos": False},
    "echoed": {"prompt": LONG[::-1], "echo": True, "temperature": 0},
}


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    return tmp_path_factory.mktemp("orders")


@pytest.fixture(scope="module")
def server(tiny, orders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pd")
    env = with_dying_worker(folder, orders)
    flags = supervised(folder, "pd", max_restarts=1000)
    with Server(tiny, *flags, "--disaggregate", "always", env=env) as server:
        server.wait_engines(2)
        yield server


def streamed(server, fields):
    """Each choice's text, tokens, scores and ending, and the usage."""
    request = body(max_tokens=48, stream=True, stream_options={"include_usage": True}, **fields)
    *events, last = read_events(server.open("/v1/completions", request))
    choices = {}
    for choice in (choice for event in events for choice in event["choices"]):
        whole = choices.setdefault(choice["index"], {"text": "", "tokens": [], "token_logprobs": []})
        whole["text"] += choice["text"]
        whole["finish_reason"] = choice["finish_reason"]
        for field in ("tokens", "token_logprobs"):
            whole[field] += (choice["logprobs"] or {}).get(field, [])
    return choices, last["usage"]["total_tokens"]


def all_at_once(server):
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(lambda fields: streamed(server, fields), REQUESTS.values()))


def test_streams_go_on_with_the_tokens_that_they_would_have_had(server, orders):
    expected = all_at_once(server)
    assert server.metric("greenroom:transferred_tokens_total") == 96
    assert all(len(choices[0]["tokens"]) >= 40 for choices, _ in expected)
    for generated in (5, 17, 30):  # the third finds no engine up, and waits for one
        (orders / str(generated)).touch()
    assert all_at_once(server) == expected
    assert not list(orders.iterdir()) and server.metric("greenroom:replays_total") >= 3
    assert "Traceback" not in server.log()


def test_a_request_that_kills_every_engine_fails_alone(server):
    server.wait_healthy()
    expected = streamed(server, {})
    with ThreadPoolExecutor() as pool:
        poisoned = pool.submit(server.post, "/v1/completions", body(prompt=[POISON] * 2))
        while not poisoned.done():
            assert streamed(server, {}) == expected
    status, reply = poisoned.result()
    assert status == 500 and "crashed the engine" in json.dumps(reply)
    server.wait_healthy()
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert "Traceback" not in server.log()
