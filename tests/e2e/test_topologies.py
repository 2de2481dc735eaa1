"""Where actors run is the topology's business, and changes no answer."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from greenroom.spec.machine import allowed_cpus
from support.server import Server
from support.serving import KINDS, answer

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
]


@pytest.fixture(scope="module")
def servers(tiny, tmp_path_factory):
    file = tmp_path_factory.mktemp("topology") / "one host.toml"
    file.write_bytes(ONE_HOST.encode())
    choices = {"default": "default", "split": "split", "one": file}
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(
                Server(tiny, "--topology", choice, env={"PYTHONPROFILEIMPORTTIME": "1"})
            )
            for name, choice in choices.items()
        }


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
    children = psutil.Process(server.process.pid).children()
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
