"""Where actors run is the topology's business, and changes no answer."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from greenroom.spec.machine import allowed_cpus
from support.server import Server, wait_until
from support.serving import KINDS, answer, body, endless_stream

CORE = min(allowed_cpus())
# As Notepad would save it, with names of the user's own.
ONE_HOST = f"""\ufeffversion = 1
[hosts.all]
cores = [{CORE}]
[actors]
door = {{ kind = "gateway", host = "all" }}
words = {{ kind = "tokenizer", host = "all" }}
all = {{ kind = "router", host = "all" }}
planner = {{ kind = "scheduler", host = "all" }}
model = {{ kind = "worker", host = "all" }}
""".replace("\n", "\r\n")
REQUESTS = [
    {"temperature": 0},
    {"temperature": 1.2, "top_p": 0.9, "n": 3, "max_tokens": 40},
    {"temperature": 0.7, "top_k": 20, "presence_penalty": 0.5, "seed": 77},
    {"prompt": [3 + i % 400 for i in range(700)], "echo": True},
    {"prompt": [3 + i % 300 for i in range(900)], "temperature": 1.0, "n": 2, "frequency_penalty": 0.5},
]


@pytest.fixture(scope="module")
def servers(tiny, tmp_path_factory):
    file = tmp_path_factory.mktemp("topology") / "one host.toml"
    file.write_bytes(ONE_HOST.encode())
    choices = {
        "default": ["default"],
        "split": ["split"],
        "one": [file],
        "replicas": ["replicas", "--admin-key", "boss"],
        "pd": ["pd", "--disaggregate", "always"],
        "pcd": ["pcd", "--disaggregate", "always"],
    }
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(Server(tiny, "--topology", *flags, env=env, wait=False))
            for name, flags in choices.items()
        }
        for name, server in started.items():
            server.wait_healthy()
            server.wait_engines(2 if name in ("replicas", "pd", "pcd") else 1)
        yield started
        for server in started.values():
            assert {row["restarts"] for row in server.actors()} == {0}


def engines(server):
    return {row["name"]: row for row in server.get("/admin/engines")[1]["engines"]}


def order(server, engine, action, key="boss"):
    with server.open(f"/admin/engines/{engine}/{action}", {}, {"x-api-key": key}) as response:
        return response.status, json.load(response)


def long_prompt(first):
    return [first] + [3 + i % 400 for i in range(600)]


@pytest.mark.parametrize(
    ("topology", "names", "hosts"),
    [
        ("default", KINDS, ["front"] * 3 + ["engine"] * 3),
        ("split", KINDS, KINDS),
        ("one", ["door", "words", "all", "planner", "model"], ["all"] * 5),
    ],
)
def test_admin_actors_lists_the_real_processes(servers, topology, names, hosts):
    server = servers[topology]
    children = [c for c in psutil.Process(server.process.pid).children() if c.name() != "sh"]  # the sweeper
    pids = {host: next(c.pid for c in children if host in c.cmdline()) for host in hosts}
    assert len(children) == len(pids)
    assert server.actors() == [
        {"name": name, "kind": kind, "host": host, "pid": pids[host], "state": "running", "restarts": 0}
        for name, kind, host in zip(names, KINDS[: len(names)], hosts, strict=True)
    ]


def test_every_topology_gives_the_same_tokens_and_logprobs(servers):
    plain = [answer(servers["default"], **fields) for fields in REQUESTS]
    assert len({choice["text"] for choice in plain[1]}) == 3
    assert len(set(plain[1][0]["logprobs"]["token_logprobs"])) > 30
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        for server in servers.values():
            together = [pool.submit(answer, server, **fields) for fields in REQUESTS]
            assert [future.result() for future in together] == plain


@pytest.mark.parametrize("topology", ["pd", "pcd"])
def test_a_long_prompt_is_handed_over_and_answered_alike(servers, topology):
    server, request = servers[topology], body(prompt=long_prompt(7))
    names = [
        f"greenroom:{name}_total" for name in ("disaggregated", "transferred_tokens", "failed_transfers")
    ]
    before = [server.metric(name) for name in names]
    reply = server.post("/v1/completions", request)[1]
    assert reply["choices"] == answer(servers["default"], **request)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [1, 592, 0]
    assert [engines(server)["prefill"][key] for key in ("role", "placed")] == ["prefill", 0]
    wait_until(lambda: not any(row["leases"] for row in engines(server).values()))


def test_the_cache_host_of_pcd_keeps_blocks_without_a_flag(servers):
    server = servers["pcd"]
    answer(server, prompt=long_prompt(8))
    wait_until(lambda: all(row["known_blocks"].get("ram") for row in engines(server).values()))
    # The offloader tells the router and the gateway apart, and the metric begins with its first report.
    wait_until(lambda: "greenroom:kv_tier_bytes{" in server.get("/metrics")[1])
    wait_until(lambda: server.metric("greenroom:kv_tier_bytes", tier="ram") > 0)
    assert server.actor("offloader")["host"] == "cache"


def test_a_drained_engine_finishes_its_streams_and_gets_no_more(servers):
    server = servers["replicas"]
    with endless_stream(server):
        [busy] = [name for name, row in engines(server).items() if row["sequences"]]
        assert order(server, busy, "drain", key="guess")[0] == 401
        [row] = order(server, busy, "drain")[1]["engines"]
        assert (row["name"], row["model"], row["state"]) == (busy, server.model, "draining")
    wait_until(lambda: engines(server)[busy]["state"] == "drained")
    assert answer(server) == answer(servers["default"])
    assert engines(server)[busy]["placed"] == row["placed"]
    assert server.get("/health") == (200, {"status": "ok"})

    [other] = engines(server).keys() - {busy}
    order(server, other, "drain")
    wait_until(lambda: server.get("/health")[0] == 503)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(answer, server)
        wait_until(lambda: server.metric("vllm:num_requests_waiting"))
        assert order(server, busy, "resume")[1]["engines"][0]["state"] == "serving"
        assert waiting.result() == answer(servers["default"])
    order(server, other, "resume")


@pytest.mark.parametrize("name", ["c", "%FF%00", "%F0%9F%98%80", "x" * 5000], ids=lambda name: name[:12])
def test_an_unknown_engine_is_404(servers, name):
    status, reply = order(servers["replicas"], name, "drain")
    assert status == 404 and reply["error"]["message"].endswith("Use one of: a, b.")


def test_a_host_keeps_to_its_cores(servers):
    assert os.sched_getaffinity(servers["one"].actor("worker")["pid"]) == {CORE}


def test_the_cpu_path_imports_neither_torch_nor_transformers(servers):
    for server in servers.values():
        answer(server)
        server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1})
        lines = [line for line in server.log().splitlines() if line.startswith("import time:")]
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
        assert {"aiohttp", "tokenizers", "numpy"} <= imported, "the hosts' imports are not in the log"
        assert not imported & {"torch", "transformers"}
