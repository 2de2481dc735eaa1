"""Request ids, logs, and spans as a real OTLP collector would get them."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.server import Server, wait_until
from support.serving import body

SECRET = "my private words\nERROR forged"
TRACE_ID, CALLER_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            for group in export.resource_spans if self.path == "/v1/traces" else ():
                resource = {each.key: each.value.string_value for each in group.resource.attributes}
                spans.extend((resource, span) for scope in group.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.fixture(scope="module")
def traced(tiny, collector):
    flags = ("--topology", "split", "--log-format", "json", "--otlp-traces-endpoint", collector[0])
    with Server(tiny, *flags, "--threads", 1, env={"no_proxy": "127.0.0.1"}) as server:
        yield server


def send(server, data, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with server.open("/v1/completions", data, headers) as response:
        response.read()
        return response.headers["x-request-id"]


def test_the_callers_request_id_comes_back_if_it_is_a_plain_one(traced):
    for data in (body(), body(stream=True), body(top_p=7)):
        assert send(traced, data, x_request_id="job-7/a") == "job-7/a"
    made = {send(traced, body()), send(traced, body(), x_request_id='a "b"'), send(traced, body())}
    assert len(made) == 3 and all(id.isalnum() for id in made)


def test_every_log_line_is_json_and_none_has_the_prompt(traced):
    send(traced, body(prompt=SECRET, **{SECRET: 1}))
    request_id = send(traced, body(prompt=SECRET))
    wait_until(lambda: request_id in traced.log())
    lines = [json.loads(line) for line in traced.log().splitlines()]
    [line] = [line for line in lines if line.get("request_id") == request_id]
    expected = {"host": "gateway", "route": "/v1/completions", "status": 200, "completion_tokens": 12}
    assert expected.items() <= line.items()
    assert "private" not in traced.log()


@pytest.mark.parametrize(
    "rest",
    [
        b"Authorization: Bearer private\x01\r\n\r\n",
        b"Authorization: Bearer private" + b"x" * 9000 + b"\r\n\r\n",
        b'Transfer-Encoding: chunked\r\n\r\n{"prompt": "private"}\r\n',
        b'Content-Encoding: gzip\r\nContent-Length: 21\r\n\r\n{"prompt": "private"}',
    ],
    ids=["header", "long header", "chunk", "gzip"],
)
def test_malformed_http_is_logged_without_its_bytes(traced, rest):
    before = traced.log().count("not valid HTTP")
    with socket.create_connection(("127.0.0.1", int(traced.url.rpartition(":")[2]))) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n" + rest)
        assert b" 400 " in connection.recv(100)
        wait_until(lambda: traced.log().count("not valid HTTP") > before)
    assert "private" not in traced.log() and "Traceback" not in traced.log()


def test_vllms_flags_turn_the_logs_off(tiny):
    flags = ("--enable-log-requests", "--disable-log-requests", "--disable-uvicorn-access-log")
    with Server(tiny, *flags, "--threads", 1) as server:
        request_id = send(server, body())
        assert server.get("/health")[0] == 200 and request_id not in server.log()


def test_prompts_are_logged_on_request_as_one_line(tiny):
    with Server(tiny, "--enable-log-requests", "--no-access-log", "--threads", 1) as server:
        request_id = send(server, json.dumps(body(prompt=SECRET), indent=1).encode())
        [line] = [line for line in server.log().splitlines() if request_id in line or "forged" in line]
    assert "my private words" in line


def test_one_trace_crosses_the_actors(traced, collector):
    send(traced, body(prompt=SECRET), traceparent=f"00-{TRACE_ID}-{CALLER_SPAN}-01")

    def arrived():
        own = {
            span.name: (resource, span) for resource, span in collector[1] if span.trace_id.hex() == TRACE_ID
        }
        return len(own) == 5 and own

    spans = wait_until(arrived)
    hosts = {name: resource["service.instance.id"] for name, (resource, _) in spans.items()}
    assert hosts == {
        "POST /v1/completions": "gateway",
        "tokenizer.encode": "tokenizer",
        "scheduler.queue": "scheduler",
        "engine.prefill": "scheduler",
        "engine.decode": "scheduler",
    }
    _, root = spans.pop("POST /v1/completions")
    assert root.parent_span_id.hex() == CALLER_SPAN
    assert {span.parent_span_id for _, span in spans.values()} == {root.span_id}
    assert "private" not in str(collector[1])
