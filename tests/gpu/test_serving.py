"""`greenroom serve` on the Triton back end, over HTTP, beside a reference model in the same server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import write_checkpoint
from support.devices import CARD, DEVICE_FLAGS
from support.server import Server, wait_until
from support.serving import supervised
from support.tiny_families import EVERY_FAMILY

TOPOLOGY = """
[hosts]
front = {{}}
near = {{ device = "cpu" }}
far = {{ device = "{device}" }}

[actors]
gateway = {{ host = "front" }}
tokenizer = {{ host = "front" }}
router = {{ host = "front" }}
drafter = {{ host = "{others}" }}
scheduler = {{ host = "{others}" }}
worker = {{ host = "far" }}
{reference}

[models.reference]
path = "{path}"
backend = "reference"

[supervision]
hang_timeout_s = 60
"""
REFERENCE = "\n".join(
    f'its-{kind} = {{ kind = "{kind}", model = "reference", host = "near" }}'
    for kind in ("tokenizer", "router", "scheduler", "worker")
)
BODIES = [
    {"prompt": list(range(3, 48)), "temperature": 0, "logprobs": 1},
    {"prompt": [*range(3, 36), 9], "seed": 1, "top_p": 0.9, "frequency_penalty": 1, "n": 2},
    {"prompt": "The work", "seed": 2, "top_k": 9, "stop_token_ids": list(range(3, 150))},
    {
        "prompt": "A",
        "seed": 3,
        "structured_outputs": {"choice": ["the Licensor grants", "a copy of the Work"]},
    },
]


@pytest.fixture(
    scope="module", params=["far", "front"], ids=["scheduler-beside-worker", "scheduler-elsewhere"]
)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_checkpoint(folder, num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=1)
    topology = TOPOLOGY.format(device=CARD or "cpu", others=request.param, reference=REFERENCE, path=folder)
    (folder / "topology.toml").write_text(topology)
    flags = [
        "--topology",
        folder / "topology.toml",
        "--max-num-batched-tokens",
        40,
        "--kv-cache-size",
        "64KB",
    ]
    flags += ["--kv-ram-size", "1MB", "--kv-read-timeout", 60]
    with Server(folder, *DEVICE_FLAGS[2:], "--served-model-name", "ours", *flags) as server:
        yield server


def complete(server, model, body):
    status, reply = server.post(
        "/v1/completions", {"model": model, "max_tokens": 8, "return_token_ids": True} | body
    )
    assert status == 200, reply
    return reply["choices"]


def test_requests_served_together_get_the_references_tokens(server):
    with ThreadPoolExecutor() as pool:
        ours = list(pool.map(lambda body: complete(server, "ours", body), BODIES))
    expected = [complete(server, "reference", body) for body in BODIES]
    for own, other in zip(ours, expected, strict=True):
        assert [each["token_ids"] for each in own] == [each["token_ids"] for each in other]
    logprobs = [each[0][0]["logprobs"]["token_logprobs"] for each in (ours, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    assert re.search(r"GPU memory: .* [1-9]\d* graphs .* KV cache = .* within a budget", server.log())
    assert all(row["restarts"] == 0 for row in server.actors())


def test_two_steps_are_in_flight(server):
    """A stop token is heard of only after the next step was queued, so that step runs too."""
    (first,) = complete(server, "reference", {"prompt": [5], "temperature": 0, "max_tokens": 1})
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    complete(server, "ours", {"prompt": [6], "max_tokens": 1})  # it follows whatever else was in flight
    before = server.metric("greenroom:steps_total", model_name="ours")
    body = {"prompt": [5], "temperature": 0, "stop_token_ids": first["token_ids"]}
    assert complete(server, "ours", body)[0]["finish_reason"] == "stop"
    complete(server, "ours", {"prompt": [6], "max_tokens": 1})
    assert server.metric("greenroom:steps_total", model_name="ours") - before == 2 + 1


def test_blocks_leave_the_device_for_a_tier_and_come_back(server):
    bodies = [{"prompt": [seed] * 170, "max_tokens": 2, "seed": 1} for seed in (11, 12, 13)]
    first = [complete(server, "ours", body) for body in bodies]
    before = server.metric("greenroom:kv_tier_hits_total")
    assert complete(server, "ours", bodies[0]) == first[0]
    wait_until(lambda: server.metric("greenroom:kv_tier_hits_total") - before == 160)


def test_a_client_that_leaves_mid_stream_leaves_nothing_behind(server):
    body = {
        "model": "ours",
        "prompt": [7],
        "max_tokens": 200,
        "ignore_eos": True,
        "stream": True,
        "logprobs": 0,
    }
    with server.open("/v1/completions", body) as response:
        assert json.loads(response.readline().removeprefix(b"data: "))["choices"]
    wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
    assert complete(server, "ours", BODIES[2]) == complete(server, "reference", BODIES[2])


@pytest.mark.skipif(bool(CARD) or not EVERY_FAMILY, reason="needs five cards, or a minute of the interpreter")
def test_ranks_and_expert_workers_give_the_reference_answer(tmp_path):
    write_checkpoint(tmp_path, "mixtral", num_attention_heads=2, num_key_value_heads=1, hidden_size=32)
    request = {"prompt": list(range(3, 40)), "max_tokens": 4, "temperature": 0, "logprobs": 0, "n": 2}
    sizes = ("--decode-context-parallel-size", 2, "--pipeline-parallel-size", 2, "--expert-parallel-size", 1)
    answers = []
    for flags in (("--backend", "reference"), (*DEVICE_FLAGS, *sizes), (*DEVICE_FLAGS, *sizes[-2:])):
        limits = ("--kv-cache-size", "4MB", "--max-num-batched-tokens", 32, "--max-num-seqs", 4)
        with Server(tmp_path, *flags, *limits, *supervised(tmp_path, "default", hang_timeout_s=60)) as server:
            answers.append(server.post("/v1/completions", request)[1]["choices"][1]["logprobs"])
    for answer in answers[1:]:
        assert answer["tokens"] == answers[0]["tokens"]
        assert answer["token_logprobs"] == pytest.approx(answers[0]["token_logprobs"], abs=1e-3)
