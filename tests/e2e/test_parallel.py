"""Engines of several ranks, in real processes."""

import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from greenroom.transport.curve import write_link_key
from support.brake import Brake
from support.checkpoints import VOCAB_SIZE
from support.server import Node, Server, free_addresses, wait_until
from support.serving import answer, body, frozen, killing, read_events, supervised
from support.stalls import forgiving_stalls
from support.tiny_families import TINY

ADMIN_KEY = "an-admin-key-for-a-test"
SMALL = ("--kv-cache-size", "32MB", "--threads", 1, "--dtype", "float32")
PROMPT = random.Random(0).choices(range(20, VOCAB_SIZE), k=200)
LONG = {"prompt": PROMPT, "n": 3, "max_tokens": 40}
SCHEMA = {
    "structured_outputs": {"regex": "(yes|no) because [a-z ]{20}"},
    "ignore_eos": False,
    "max_tokens": 40,
}


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return Brake(tmp_path_factory.mktemp("brake"))


def streamed(server, brake, meanwhile=lambda: None):
    """The scores of each choice of a stream, in the midst of which something happens."""
    with brake.on_answers():
        stream = server.open("/v1/completions", body(stream=True, n=6, max_tokens=300, logprobs=20))
        stream.peek(1)
        meanwhile()
    scores = {}
    for event in read_events(stream):
        for choice in event["choices"]:
            scores.setdefault(choice["index"], []).extend(choice["logprobs"]["token_logprobs"])
    return scores


@pytest.fixture(scope="module")
def plain(tiny, brake):
    with Server(tiny, *SMALL) as server:
        return {
            "long": answer(server, **LONG),
            "grammar": answer(server, **SCHEMA),
            "stream": streamed(server, brake),
        }


def logprobs(choices):
    return [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]


def test_a_pipeline_keeps_every_bit_when_a_rank_dies_or_freezes(tiny, plain, tmp_path):
    brake = Brake(tmp_path)
    flags = (*supervised(tmp_path, "default", hang_timeout_s=3), "--pipeline-parallel-size", 2)
    with Server(tiny, *flags, *SMALL, env=forgiving_stalls(tmp_path) | brake.env) as server:
        assert answer(server, **LONG) == plain["long"]
        assert answer(server, **SCHEMA) == plain["grammar"]
        for row in server.actors():
            sockets = psutil.Process(row["pid"]).net_connections("tcp")
            assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::ffff:127.0.0.1"}

        restarts = server.actor("worker")["restarts"]  # a stall may have outlasted the short timeout
        assert streamed(server, brake, killing(server, "rank")) == plain["stream"]
        assert server.actor("worker")["restarts"] == restarts + 1
        assert server.metric("greenroom:replays_total") > 0

        with frozen(server.actor("rank")["pid"]):
            assert answer(server, **LONG) == plain["long"]
        assert "Host engine.rank1 made no progress" in server.log() and "Traceback" not in server.log()


def test_prefill_and_decode_engines_have_different_layouts(tiny, plain, tmp_path):
    (file := tmp_path / "topology.toml").write_text("""
        mixed_numerics = true
        [engines]
        long = { role = "prefill", pipeline_parallel_size = 2 }
        short = { role = "decode", decode_context_parallel_size = 2 }
    """)
    with Server(tiny, "--topology", file, "--disaggregate", "always", *SMALL) as server:
        server.wait_engines(2)
        choices = answer(server, **LONG)
        assert [choice["text"] for choice in choices] == [choice["text"] for choice in plain["long"]]
        assert logprobs(choices) == pytest.approx(logprobs(plain["long"]), abs=1e-3)
        assert server.metric("greenroom:transferred_tokens_total") == 192


def test_ranks_on_two_nodes_restart_together(tiny, plain, brake, tmp_path):
    write_link_key(key := tmp_path / "key")
    one, other = free_addresses(2)
    (file := tmp_path / "topology.toml").write_text(f"""
        nodes = {{ a = {{ address = "{one}" }}, b = {{ address = "{other}" }} }}
        hosts = {{ front = {{ node = "a" }}, late = {{ node = "a" }}, early = {{ node = "b" }} }}
        engines.big = {{ host = "late", pipeline_parallel_size = 2, rank_hosts = ["early"] }}
        [actors]
        gateway = {{ host = "front" }}
        tokenizer = {{ host = "front" }}
        router = {{ host = "front" }}
    """)
    with (
        Node(file, "a", key, tiny, *SMALL, env=brake.env) as server,
        Node(file, "b", key, tiny, *SMALL) as other_node,
    ):

        def leave():
            other_node.process.terminate()
            other_node.wait_log("Leaving the cluster")

        server.wait_healthy()
        assert streamed(server, brake, killing(server, "worker")) == plain["stream"]
        wait_until(lambda: server.actor("rank")["restarts"] == 1)

        assert streamed(server, brake, leave) == plain["stream"]
        assert other_node.process.wait() == 0

        changed = shutil.copytree(tiny, tmp_path / "changed")
        with (changed / "model.safetensors").open("r+b") as weights:
            weights.seek(-20_000, os.SEEK_END)  # where no node's sample of them looks
            weights.write(b"\x01\x02")
        with Node(file, "b", key, changed, *SMALL):
            server.wait_log("The ranks of an engine differ")


def test_experts_go_from_one_to_two_to_three_to_one_workers_while_serving(tmp_path):
    TINY["granitemoe"](tmp_path)
    with Server(tmp_path, *SMALL) as server:
        expected = answer(server, **LONG)
    sizes = ("--expert-parallel-size", 1, "--max-expert-parallel-size", 3, "--admin-key", ADMIN_KEY)
    with Server(tmp_path, *SMALL, *sizes) as server, ThreadPoolExecutor(2) as clients:
        is_over = threading.Event()

        def keep_asking():
            answers = [answer(server, **LONG)]
            while not is_over.is_set():
                answers.append(answer(server, **LONG))
            return answers

        def resize(size):
            headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
            with server.open("/scale_elastic_ep", {"expert_parallel_size": size}, headers) as reply:
                return reply.status, reply.read().decode()

        def held():
            rows = server.get("/admin/experts")[1]["workers"]
            return [row["experts"] for row in rows if row["state"] in ("serving", "standby")]

        asking = [clients.submit(keep_asking) for _ in range(2)]
        try:
            for size, counts in ((2, [6, 4, 0]), (3, [4, 4, 2]), (1, [10, 0, 0])):
                assert resize(size)[0] == 200
                wait_until(lambda counts=counts: held() == counts)
            killing(server, "experts")()
            wait_until(lambda: server.actor("experts")["restarts"] and held() == [10, 0, 0])
        finally:
            is_over.set()
        assert all(each == expected for client in asking for each in client.result())
        assert server.actor("worker")["restarts"] == 0 and "Traceback" not in server.log()
        status, error = resize(4)
        assert status == 400 and "from 1 to 3" in error
