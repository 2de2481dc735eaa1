"""KV bytes between real engines and offloaders: through NIXL, across nodes, and between KV formats."""

import os
import random
import re
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from greenroom.transport.curve import write_link_key
from support.checkpoints import VOCAB_SIZE
from support.server import Node, Server, free_addresses, wait_until
from support.serving import body
from support.valkey_server import ValkeyServer

SMALL = ("--served-model-name", "tiny", "--threads", 1, "--kv-cache-size", "16MB")
PATIENT = ("--kv-read-timeout", 60)  # so that a busy machine turns no hit into a miss
HANDING_OVER = ("--disaggregate", "always")
LENGTH, IN_BLOCKS = 325, 320
TOPOLOGY = """
mixed_numerics = {mixed}
[nodes]
front = {{ address = "{}" }}
prefill = {{ address = "{}" }}
decode = {{ address = "{}" }}
[hosts]
front = {{ node = "front" }}
cache = {{ node = "front" }}
prefill = {{ node = "prefill" }}
decode = {{ node = "decode" }}
[actors]
gateway = {{ host = "front" }}
tokenizer = {{ host = "front" }}
router = {{ host = "front" }}
offloader = {{ host = "cache" }}
[engines]
prefill = {{ role = "prefill" }}
decode = {{ role = "decode" }}
"""


def ask(server, seed, **fields):
    """The choice with its log-probabilities, and how many tokens were cached."""
    prompt = random.Random(seed).choices(range(3, VOCAB_SIZE), k=LENGTH)
    status, reply = server.post("/v1/completions", body(prompt=prompt, **fields))
    assert status == 200, reply
    return reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def engines(server):
    return server.get("/admin/engines")[1]["engines"]


def wait_both(server):
    server.wait_healthy()
    wait_until(lambda: [row["state"] for row in engines(server)] == ["serving"] * 2)


def transfers(server):
    return [server.metric(f"greenroom:{name}_total") for name in ("transferred_tokens", "failed_transfers")]


def stop(server):
    server.process.terminate()
    assert server.process.wait(60) == 0 and server.processes() == []
    assert "Traceback" not in server.log()


def staging_memories(server, kind):
    """The names of those that the processes of this kind of actor have mapped, a set for each."""
    pids = [row["pid"] for row in server.actors() if row["kind"] == kind]
    return [set(re.findall(r"greenroom-kv-\w+", Path(f"/proc/{pid}/maps").read_text())) for pid in pids]


@contextmanager
def cluster(folder, model, *flags, mixed=False, prefill_flags=()):
    """Three nodes, by name. The offloader is on neither engine's."""
    path, key = folder / "nodes.toml", folder / "link.key"
    path.write_text(TOPOLOGY.format(*free_addresses(3), mixed=str(mixed).lower()))
    write_link_key(key)
    with ExitStack() as stack:
        nodes = {
            name: stack.enter_context(
                Node(path, name, key, model, *SMALL, *PATIENT, *HANDING_OVER, *flags, *own)
            )
            for name, own in {"front": (), "prefill": prefill_flags, "decode": ()}.items()
        }
        wait_both(nodes["front"])
        yield nodes


def empty_the_pool(server, engine):
    """By killing the engine, which its node then restarts."""

    def worker():
        return next(row for row in server.actors() if row["name"] == f"{engine}.worker")

    restarts = worker()["restarts"]
    os.kill(worker()["pid"], signal.SIGKILL)
    wait_until(lambda: worker()["restarts"] > restarts and worker()["state"] == "running")
    wait_both(server)


def wait_listed(server, tier):
    wait_until(lambda: all(row["known_blocks"].get(tier, 0) >= IN_BLOCKS // 16 for row in engines(server)))


@pytest.fixture(scope="module")
def plain(tiny):
    with Server(tiny, *SMALL) as server:
        return [ask(server, seed)[0] for seed in range(2)]


def test_a_handoff_through_nixl_changes_no_answer(tiny, plain):
    with Server(tiny, *SMALL, "--topology", "pd", *HANDING_OVER, "--kv-transfer", "nixl") as server:
        wait_both(server)
        assert [ask(server, seed) for seed in range(2)] == [(each, 0) for each in plain]
        assert transfers(server) == [2 * IN_BLOCKS, 0]
        assert [len(names) for names in staging_memories(server, "worker")] == [1, 1]
        stop(server)


def test_nodes_hand_over_and_share_an_offloader_whose_disk_any_server_can_use(tiny, plain, tmp_path):
    disk = ("--kv-disk-dir", tmp_path / "kv")
    with cluster(tmp_path, tiny, *disk) as nodes:
        front = nodes["front"]
        assert ask(front, 0) == (plain[0], 0)
        assert transfers(front) == [IN_BLOCKS, 0]
        wait_listed(front, "disk")
        assert [len(names) for names in staging_memories(front, "worker")] == [1, 1]
        assert staging_memories(front, "offloader") == [set()]

        empty_the_pool(front, "decode")
        assert ask(front, 0) == (plain[0], IN_BLOCKS)
        wait_until(lambda: front.metric("greenroom:kv_tier_hits_total", tier="disk") == IN_BLOCKS)

        assert ask(front, 1) == (plain[1], 0)
        for name in ("prefill", "decode", "front"):
            stop(nodes[name])
    with Server(tiny, *SMALL, *PATIENT, *disk) as server:
        assert [ask(server, seed) for seed in range(2)] == [(each, IN_BLOCKS) for each in plain]


def test_mixed_numerics_converts_blocks_and_no_exact_server_finds_them(tiny, plain, tmp_path):
    def first_logprob(choice):
        return max(choice["logprobs"]["top_logprobs"][0].values())

    with ValkeyServer() as store:
        tiers = ("--kv-disk-dir", tmp_path / "kv", "--kv-remote", store.url)
        with cluster(tmp_path, tiny, *tiers, mixed=True, prefill_flags=("--kv-cache-dtype", "int8")) as nodes:
            front = nodes["front"]
            handed, cached = ask(front, 0)
            assert cached == 0 and transfers(front) == [IN_BLOCKS, 0]
            assert handed != plain[0]
            assert first_logprob(handed) == pytest.approx(first_logprob(plain[0]), abs=0.05)
            assert "mixed_numerics is inexact" in nodes["decode"].log()

            wait_listed(front, "disk")
            wait_until(lambda: front.metric("greenroom:kv_tier_written_bytes_total", tier="remote"))
            empty_the_pool(front, "decode")
            read_back, cached = ask(front, 0)
            assert cached == IN_BLOCKS
            assert first_logprob(read_back) == pytest.approx(first_logprob(plain[0]), abs=0.05)
            for name in ("prefill", "decode", "front"):
                stop(nodes[name])
        with Server(tiny, *SMALL, *PATIENT, *tiers) as server:
            assert ask(server, 0) == (plain[0], 0)
            wait_until(lambda: server.metric("greenroom:kv_tier_queries_total", tier="remote") == IN_BLOCKS)
