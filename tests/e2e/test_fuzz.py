"""Seeded requests of every kind must cause no 5xx, restart or leak. FUZZ_EXAMPLES=500 searches longer."""

import contextlib
import http.client
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from support.encoders import write_encoder, write_modules
from support.request_mixes import BODIES
from support.server import PATIENCE_S, Server, wait_until

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 30))
GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
SERVER_FAULTS = (b'"server_error"', b'"api_error"', b'"overloaded_error"')  # as a stream words a 5xx


def fuzzing(examples):
    """No shrinking: a fault may depend on the server's state, and a replay may find it restarting."""
    return settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


def assert_unharmed(server):
    assert "Traceback" not in server.log()
    assert {row["restarts"] for row in server.actors()} == {0}
    wait_until(lambda: not any(map(server.metric, GAUGES)))


@pytest.fixture(scope="module")
def brief(tiny, tmp_path_factory):
    """A model for each task. The context is so short that even 128 answers of full length end soon."""
    embedder, ranker = tmp_path_factory.mktemp("embedder"), tmp_path_factory.mktemp("ranker")
    write_encoder(embedder)
    write_modules(embedder, {"pooling_mode_mean_tokens": True})
    write_encoder(ranker, scores=True)
    topology = tmp_path_factory.mktemp("topology") / "encoders.toml"
    tables = (f'[models.{path.name}]\npath = "{path}"\nthreads = 1\n' for path in (embedder, ranker))
    topology.write_text("".join(tables))
    sizes = ("--threads", 1, "--max-model-len", 64, "--kv-cache-size", "4MB")
    with Server(tiny, "--topology", topology, *sizes) as server:
        yield server


@pytest.fixture(scope="module")
def cramped(tiny):
    """Its context has room for tools, but its cache holds little more, and its steps chunk prompts."""
    sizes = ("--max-model-len", 1024, "--kv-cache-size", "300KB", "--max-num-batched-tokens", 96)
    with Server(tiny, "--threads", 1, *sizes, "--max-num-seqs", 8, "--reasoning-parser", "qwen3") as server:
        yield server


def narrowed(document):
    """With a made-up model, no text, or dozens of fields at once, most bodies would be refused early."""
    for schema in document["components"]["schemas"].values():
        schema["required"] = sorted(
            {*schema["required"], *schema["properties"].keys() & {"input", "content"}}
        )
        if schema["properties"].pop("model", None):
            schema["maxProperties"] = len(schema["required"]) + 4
    return document


def with_plain_integers(body):
    """JSON Schema counts 5.0 as an integer, and the server does not."""
    return json.loads(json.dumps(body), parse_float=lambda text: json.loads(text.removesuffix(".0")))


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
def test_requests_made_from_the_openapi_document(brief, mode):
    schema = schemathesis.openapi.from_dict(narrowed(brief.get("/openapi.json")[1]))
    statuses = Counter()

    @fuzzing(EXAMPLES // 3)
    @given(st.data())
    def send(operation, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        if mode.is_positive and operation.body:
            case.body = with_plain_integers(case.body)
        response = case.call(base_url=brief.url, timeout=PATIENCE_S)
        statuses[response.status_code] += 1
        assert response.status_code < 500, response.text
        assert response.status_code != 200 or not is_failed_stream(response.content), response.text
        operation.validate_response(response)

    for result in schema.get_all_operations():
        operation = result.ok()
        if mode.is_positive or operation.body:  # only a body can break the schema
            send(operation)
    print(sorted(statuses.items()))
    del statuses[401]  # of the routes that need the admin key
    assert statuses[200 if mode.is_positive else 400] > statuses.total() / 5
    assert_unharmed(brief)


def is_failed_stream(content):
    return content.startswith((b"data:", b"event:")) and any(fault in content for fault in SERVER_FAULTS)


def post(server, path, body, leave_after):
    """The status and what was read. `leave_after` is a number of bytes, and 0 leaves before any status."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE_S)
    with contextlib.closing(connection):
        connection.request("POST", path, json.dumps(body))
        if leave_after == 0:
            return None, b""
        with connection.getresponse() as response:
            return response.status, response.read(leave_after)


def test_every_route_that_streams_has_a_mix(brief):
    paths = brief.get("/openapi.json")[1]["paths"]
    assert {path for path in paths if "text/event-stream" in json.dumps(paths[path])} == BODIES.keys()


@pytest.mark.parametrize("path", BODIES)
def test_mixes_of_valid_fields_sent_together_by_clients_that_may_leave(cramped, path):
    leave_after = st.sampled_from([None, None, None, None, 0, 1, 600])
    statuses = Counter()

    @fuzzing(EXAMPLES)
    @given(st.lists(st.tuples(BODIES[path], leave_after), min_size=2, max_size=5))
    def send(requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            replies = list(pool.map(lambda request: post(cramped, path, *request), requests))
        for (body, _), (status, content) in zip(requests, replies, strict=True):
            statuses[status] += 1
            assert status in (None, 200, 400) and not is_failed_stream(content), (body, content)

    send()
    print(statuses, "preemptions:", cramped.metric("vllm:num_preemptions_total"))
    assert statuses[200] > 2 * statuses[400]
    assert_unharmed(cramped)
