"""Several gateways in front of one engine: two on one port, and one on a node that joins."""

import http.client
import json
import os
import select
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

from greenroom.transport.curve import write_link_key
from support.server import PATIENCE_S, Node, free_addresses, wait_until
from support.serving import answer, body, frozen, read_events

FRONT = """
[nodes]
main = {{ address = "{0}" }}
{node}
[hosts]
front = {{ node = "main" }}
{host}
[actors]
gateway = {{ host = "front" }}
tokenizer = {{ host = "front" }}
router = {{ host = "front" }}
{rest}
"""
MAIN = {"node": "", "host": 'a = { node = "main" }', "rest": "[engines.a]"}
POD = {"host": 'api = { node = "pod" }', "rest": 'api = { kind = "gateway", host = "api" }'}
LONG = {"stream": True, "n": 32, "max_tokens": 4000, "logprobs": 20}  # it cannot end while it is not read
GENERATED = "vllm:generation_tokens_total"


@pytest.fixture(scope="module")
def nodes(tiny, tmp_path_factory):
    folder, (one, two) = tmp_path_factory.mktemp("gateways"), free_addresses(2)
    write_link_key(key := folder / "key")
    (folder / "main.toml").write_text(FRONT.format(one, **MAIN))
    (folder / "pod.toml").write_text(FRONT.format(one, node=f'pod = {{ address = "{two}" }}', **POD))
    flags = ("--kv-cache-size", "128MB", "--threads", 1)
    with (
        Node(folder / "main.toml", "main", key, tiny, *flags, "--api-server-count", 2) as main,
        Node(folder / "pod.toml", "pod", key, tiny, *flags) as pod,
    ):
        main.wait_healthy()
        pod.wait_healthy()
        yield SimpleNamespace(main=main, pod=pod)
        assert "Traceback" not in main.log() + pod.log()


def pid(server, name):
    return next(row["pid"] for row in server.actors() if row["name"] == name)


def connection_to(main, name):
    """Only that gateway can accept it, while the other is frozen."""
    other = pid(main, "gateway.2" if name == "gateway" else "gateway")

    def accepted():
        """A new gateway listens only once it has heard from the router, which freezes with the first."""
        connection = http.client.HTTPConnection(main.url.removeprefix("http://"), timeout=PATIENCE_S)
        with frozen(other):
            connection.request("GET", "/v1/models")
            if select.select([connection.sock], [], [], 1)[0]:
                connection.getresponse().read()
                return connection
        connection.close()
        return None

    return closing(wait_until(accepted))


def send(connection, path, fields=None):
    connection.request("POST" if fields else "GET", path, fields and json.dumps(fields))
    return connection.getresponse()


def generated(connection):
    [line] = [
        line
        for line in send(connection, "/metrics").read().decode().splitlines()
        if line.startswith(GENERATED)
    ]
    return float(line.split()[-1])


def test_every_gateway_gives_the_same_answer_and_each_token_is_counted_once(nodes):
    with connection_to(nodes.main, "gateway") as first, connection_to(nodes.main, "gateway.2") as second:
        before, expected = generated(first), answer(nodes.pod)
        for connection in (first, second, second):
            assert json.load(send(connection, "/v1/completions", body()))["choices"] == expected
        assert generated(second) == generated(first) == before + 3 * 12
    assert nodes.pod.metric(GENERATED) == 12 and nodes.pod.metric("greenroom:steps_total") == 0
    assert nodes.pod.metric("greenroom:engine_kv_usage", engine="a") == 0
    assert nodes.pod.get("/admin/engines") == nodes.main.get("/admin/engines")


def test_a_stored_response_can_be_read_continued_compared_and_deleted_through_another(nodes):
    main, pod, asked = (
        nodes.main.client,
        nodes.pod.client,
        {"model": nodes.main.model, "max_output_tokens": 16},
    )
    one = list(pod.responses.create(input="The licence", stream=True, **asked))[-1].response
    assert main.responses.retrieve(one.id) == pod.responses.retrieve(one.id)
    options = {"prompt_cache_options": {"comparison_response_id": one.id}}
    replies = [
        node.post("/v1/responses", asked | options | {"input": "Go on", "previous_response_id": one.id})[1]
        for node in (nodes.pod, nodes.main)
    ]
    assert replies[0]["usage"]["input_tokens"] == replies[1]["usage"]["input_tokens"] > one.usage.input_tokens
    assert "not_found" not in replies[0]["prompt_cache_diagnostics"]["type"]
    pod.responses.delete(one.id)
    assert nodes.main.get(f"/v1/responses/{one.id}") == nodes.pod.get(f"/v1/responses/{one.id}")
    assert nodes.pod.get(f"/v1/responses/{one.id}")[0] == nodes.pod.get("/v1/responses/%ff")[0] == 404


def test_a_gateways_death_ends_only_its_own_streams_and_no_counter_falls(nodes):
    main = nodes.main

    def open_sequences():
        return main.get("/admin/engines")[1]["engines"][0]["sequences"]

    with connection_to(main, "gateway") as first, connection_to(main, "gateway.2") as second:
        send(second, "/v1/completions", body(**LONG)).readline()
        with nodes.pod.open("/v1/completions", body(**LONG)) as other:
            other.readline()
            before = generated(first)
            os.kill(pid(main, "gateway.2"), signal.SIGKILL)
            wait_until(lambda: json.load(send(first, "/admin/engines"))["engines"][0]["sequences"] == 32)
            main.wait_healthy()
            assert all(b'"error"' not in other.readline() for _ in range(4000))
        assert generated(first) >= before
    wait_until(lambda: open_sequences() == 0)
    with connection_to(main, "gateway.2") as second:
        assert send(second, "/v1/completions", body()).status == 200


def test_a_joined_gateway_finishes_its_streams_and_leaves_the_others_serving(nodes):
    stream = nodes.pod.open("/v1/completions", body(stream=True, max_tokens=500))
    stream.readline()
    nodes.pod.process.terminate()
    assert read_events(stream)[-1]["choices"][0]["finish_reason"] == "length"
    assert nodes.pod.process.wait(PATIENCE_S) == 0
    nodes.main.wait_healthy()
    assert answer(nodes.main)
