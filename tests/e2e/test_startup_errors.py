"""A server that cannot start says why and what to do, in a few lines."""

import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from greenroom.actors.topologies import SHIPPED
from support.server import PATIENCE_S, Server


def refusal(model, *flags, env=None):
    with Server(model, *flags, env=env, wait=False) as server:
        assert server.process.wait(PATIENCE_S) == 1
        assert server.processes() == []
        assert not list(server.folder.glob("greenroom-run-*"))
        log = server.log()
    assert "Traceback" not in log
    assert len(log.splitlines()) <= 8
    message = log.partition("error: ")[2]
    assert len(message.splitlines()) == 2, "a cause, then a cure"
    return message


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit_config(model, **fields):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


class EmptyHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


def test_a_wrong_model_id(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }
        try:
            message = refusal("nobody/no-such-model", env=env)
        finally:
            hub.shutdown()
    assert "'nobody/no-such-model'" in message
    assert "Check the spelling" in message


def test_an_unsupported_architecture(model):
    edit_config(model, model_type="t5", is_encoder_decoder=True)
    message = refusal(model)
    assert "'t5'" in message
    assert "encoder-decoder" in message
    assert "llama" in message


@pytest.mark.parametrize("kept_bytes", [0, 100, -1])
def test_truncated_weights(model, kept_bytes):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept_bytes])
    assert f"{weights} is truncated" in refusal(model)


def test_a_broken_tokenizer(model):
    (model / "tokenizer.json").write_text("{")
    assert "tokenizer.json" in refusal(model, "--topology", "split")


def test_a_busy_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is already in use" in refusal(tiny, "--port", port)


@pytest.mark.parametrize("topology", ["default", "split", "pd"])
def test_too_little_memory(tiny, topology):
    message = refusal(tiny, "--topology", topology, "--kv-cache-size", "900TB")
    assert message.startswith("Too little memory")
    assert "--kv-cache-size" in message


def test_a_misspelt_topology_name(tiny):
    assert "Did you mean 'split'?" in refusal(tiny, "--topology", "splitt")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('worker = { host = "engine"', 'worker = { host = "enigne"', "Did you mean 'engine'?"),
        ("[hosts.engine]", "[hosts.engine", "line 5"),
        ("[hosts.engine]", "[hosts.engine]\ncores = [99999]", "cores [99999]"),
    ],
)
def test_a_mistake_in_a_topology(tiny, tmp_path, old, new, expected):
    path = tmp_path / "mine.toml"
    path.write_text(SHIPPED["default"].read_text().replace(old, new))
    assert expected in refusal(tiny, "--topology", path)


@pytest.mark.parametrize(
    ("table", "flags", "expected"),
    [
        ("quantisation = 'q8_0'", (), "Did you mean 'quantization'?"),
        ("quantization = 'q7'", (), "`quantization`: invalid choice: 'q7'"),
        ("max_model_len = -5", (), "`max_model_len`: '-5' is not a whole number"),
        ("enable_prefix_caching = 'no'", (), "must be true or false"),
        ("threads = [1]", (), "must be a string or a number"),
        ("[models.b]", (), "`path` must name the model"),
        ("[models.b]\npath = 'x'\nserved_model_name = 'a'", (), "both named 'a'"),
        ("", ("--threads", 1), "--threads describes MODEL, and none is given"),
    ],
)
def test_a_mistake_in_a_models_table(tiny, tmp_path, table, flags, expected):
    (path := tmp_path / "mine.toml").write_text(f"[models.a]\npath = '{tiny}'\n{table}")
    assert expected in refusal(None, "--topology", path, *flags)


def test_a_routing_flag_with_one_engine(tiny):
    assert "--disaggregate needs several engines" in refusal(tiny, "--disaggregate", "always")


def test_no_model():
    assert "No MODEL is given" in refusal(None)


@pytest.mark.parametrize("flag", ["--api-key", "--served-model-name", "--allowed-origins"])
def test_a_model_that_a_list_has_swallowed(tiny, flag):
    message = refusal(None, flag, "secret", tiny)
    assert f"Put it first: {flag} takes" in message and "secret" not in message


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ((), {"VLLM_API_KEY": ""}, "a key that is empty"),
        (("--api-key", "k", "--admin-key", "k"), {}, "also an API key"),
        (("--api-key-file", "/no/such/keys.toml"), {}, "keys.toml"),
        (("--allowed-origins", "localhost:3000"), {}, "not an origin"),
        (("--allowed-origins", "[http://localhost:3000]"), {}, "not an origin"),
        (("--trust-remote-code",), {}, "never runs a checkpoint's code"),
        (("--otlp-traces-endpoint", "grpc://localhost:4317"), {}, "gRPC is not supported"),
    ],
)
def test_a_mistake_in_the_gateways_flags(tiny, flags, env, expected):
    assert expected in refusal(tiny, *flags, env=env)


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        (["--device", "cuda"], {"TRITON_INTERPRET": "0"}, "--device cpu"),
        (["--device", "cuda"], {}, "TRITON_INTERPRET"),
        (["--device", "cpu", "--backend", "triton"], {"TRITON_INTERPRET": "0"}, "TRITON_INTERPRET=1"),
    ],
    ids=str,
)
def test_a_device_that_cannot_do_it(tiny, flags, env, expected):
    assert expected in refusal(tiny, *flags, env=env)


def test_a_device_that_contradicts_the_topology(tiny, tmp_path):
    text = SHIPPED["default"].read_text().replace("[hosts.engine]", '[hosts.engine]\ndevice = "cuda:1"')
    (tmp_path / "gpu.toml").write_text(text)
    assert "cpu, but its worker's host has cuda:1" in refusal(
        tiny, "--topology", tmp_path / "gpu.toml", "--device", "cpu"
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--kv-disk-size", "1GB"], "--kv-disk-size needs --kv-disk-dir"),
        (["--kv-ram-size", "1MB", "--kv-codec", "gear"], "--kv-codec needs --kv-disk-dir or --kv-remote"),
        (["--kv-ram-size", "1MB", "--no-enable-prefix-caching"], "needs prefix caching"),
        (["--kv-ram-size", "900TB"], "that is free"),
        (["--kv-disk-dir", "kv", "--kv-codec", "gear", "--kv-cache-dtype", "int8"], "cannot compress"),
        (["--kv-disk-dir", ""], "--kv-disk-dir is empty"),
        (["--kv-disk-dir", "~no-such-user/kv"], "no home folder"),
        (["--kv-disk-dir", __file__], "test_startup_errors.py"),
        (["--kv-remote", "http://127.0.0.1"], "valkey://"),
        (["--kv-events", "nonsense"], "Cannot publish KV events"),
    ],
    ids=lambda each: each[0] if isinstance(each, list) else "",
)
def test_tiers_that_cannot_work(tiny, flags, expected):
    assert expected in refusal(tiny, *flags)
