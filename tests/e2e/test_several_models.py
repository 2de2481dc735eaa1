"""Several models in one server, declared in the topology."""

import os
import signal

import pytest

from support.checkpoints import write_checkpoint
from support.server import Server, wait_until
from support.serving import answer, body, endless_stream

TOPOLOGY = """
[models.small]
path = "qwen"
quantization = "q8_0"
max_model_len = 100
threads = 1
enable_prefix_caching = false

[models.placed]
path = "qwen"
served_model_name = ["org/placed", "alias"]
threads = 1

[hosts.front]
[hosts.back]
[actors]
gateway = { host = "front" }
tokenizer = { host = "back", model = "placed" }
router = { host = "back", model = "placed" }
scheduler = { host = "back", model = "placed" }
worker = { host = "back", model = "placed" }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    write_checkpoint(folder / "qwen", "qwen3")
    (folder / "topology.toml").write_text(TOPOLOGY)
    return folder


@pytest.fixture(scope="module")
def several(tiny, folder):
    flags = ("--topology", folder / "topology.toml", "--served-model-name", "main", "--threads", 1)
    with Server(tiny, *flags) as server:
        yield server


def test_each_model_answers_as_it_would_alone(several, folder):
    cards = {card.id: card.max_model_len for card in several.client.models.list()}
    assert cards == {"main": 4096, "small": 100, "org/placed": 4096, "alias": 4096}
    answers = {name: answer(several, model=name) for name in cards}
    with Server(folder / "qwen", "--quantization", "q8_0", "--threads", 1) as alone:
        assert answers["small"] == answer(alone)
    assert answers["main"] == answer(several) != answers["alias"] == answers["org/placed"] != answers["small"]
    assert several.metric("vllm:generation_tokens_total", model_name="org/placed") == 24
    assert several.metric("vllm:cache_config_info", model_name="small", enable_prefix_caching="False") == 1


def test_a_wrong_model_is_named(several):
    status, reply = several.post("/v1/completions", body(model="placed"))
    assert status == 404 and "'main', 'small', 'org/placed'" in reply["error"]["message"]
    status, reply = several.post("/v1/embeddings", {"model": "small", "input": "a"})
    assert (status, reply["error"]["param"]) == (400, "model")


def test_one_models_failure_leaves_the_others_streams_alone(several):
    def worker():
        return next(row for row in several.actors() if (row["kind"], row.get("model")) == ("worker", "small"))

    expected = answer(several, model="small")
    with endless_stream(several) as stream:
        os.kill(worker()["pid"], signal.SIGKILL)
        wait_until(lambda: worker()["restarts"] == 1)
        several.wait_healthy()
        assert several.metric("vllm:request_success_total", finished_reason="abort") == 0
        assert all(b'"error"' not in stream.readline() for _ in range(2000))
    assert answer(several, model="small") == expected
    assert {row.get("model") for row in several.actors() if row["restarts"]} == {"small"}


def test_a_topology_of_models_alone_needs_no_model_argument(folder):
    (folder / "short.toml").write_text('[models.only]\npath = "qwen"\nthreads = 1\n')
    with Server(None, "--topology", folder / "short.toml") as server:
        assert server.post("/v1/completions", body())[1]["model"] == "only"
