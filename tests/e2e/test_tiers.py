"""Tiered KV in real servers: across evictions, restarts and servers, and with everything going wrong."""

import os
import random
import shutil
import signal
import socket
from importlib.resources import files

import msgspec
import pytest
import zmq

from support.checkpoints import VOCAB_SIZE, write_checkpoint
from support.server import Server, wait_until
from support.serving import body, frozen, supervised
from support.valkey_server import ValkeyServer

BLOCK_BYTES = 16 * 2 * 2 * 2 * 16 * 2  # tokens, layers, K and V, heads, channels, bytes
SMALL_POOL = ["--kv-cache-size", 30 * BLOCK_BYTES]
PATIENT = ["--kv-read-timeout", 60, "--threads", 1]  # so that a busy machine turns no hit into a miss


def prompt(seed, length=325):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def ask(server, seed, **fields):
    """The answer with its log-probabilities, and how many tokens were cached."""
    status, reply = server.post("/v1/completions", body(prompt=prompt(seed), max_tokens=8) | fields)
    assert status == 200, reply
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def tier_metric(server, name, tier):
    return server.metric(f"greenroom:kv_tier_{name}", tier=tier)


def wait_written(server, tier, blocks):
    wait_until(lambda: tier_metric(server, "written_bytes_total", tier) >= blocks * BLOCK_BYTES)


def stop(server):
    server.process.terminate()
    assert server.process.wait(60) == 0 and "Traceback" not in server.log()


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(tiny, "--no-enable-prefix-caching") as server:
        return [ask(server, seed)[0] for seed in range(6)]


@pytest.fixture(scope="module")
def filled(tiny, expected, tmp_path_factory):
    """A folder with the first three prompts, from a server that was stopped at once."""
    folder = tmp_path_factory.mktemp("filled") / "kv"
    with Server(tiny, "--kv-disk-dir", folder, *PATIENT) as server:
        assert [ask(server, seed) for seed in range(3)] == [(each, 0) for each in expected[:3]]
        stop(server)
    return folder


@pytest.fixture
def folder(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "kv")


@pytest.mark.parametrize("topology", ["default", "split"])
def test_after_a_restart_a_prompt_comes_from_the_disk_bit_for_bit(tiny, expected, folder, topology):
    with Server(tiny, "--kv-disk-dir", folder, "--topology", topology, *PATIENT) as server:
        assert ask(server, 0) == (expected[0], 320)
        assert ask(server, 1, cache_salt="other") == (expected[1], 0)
        wait_until(lambda: tier_metric(server, "queries_total", "disk") == 640)
        assert tier_metric(server, "hits_total", "disk") == 320
        assert tier_metric(server, "read_bytes_total", "disk") == 20 * BLOCK_BYTES
        assert tier_metric(server, "read_seconds_count", "disk") >= 2
        assert tier_metric(server, "bytes", "disk") >= 60 * BLOCK_BYTES


def test_damaged_blocks_are_misses_and_are_written_again(tiny, expected, folder):
    files = sorted(
        path for path in folder.rglob("*") if BLOCK_BYTES < path.stat().st_size < BLOCK_BYTES + 200
    )
    assert len(files) == 60
    for index, path in enumerate(files):
        data = bytearray(path.read_bytes())
        data[-9] ^= 1
        path.write_bytes(data if index % 2 else data[:100])
    with Server(tiny, "--kv-disk-dir", folder, *PATIENT) as server:
        assert ask(server, 0) == (expected[0], 0)
        assert "damaged" in server.log()
        stop(server)
    with Server(tiny, "--kv-disk-dir", folder, *PATIENT) as server:
        assert ask(server, 0) == (expected[0], 320)


def test_other_weights_at_the_same_path_miss(tmp_path):
    model, flags = tmp_path / "model", ["--kv-disk-dir", tmp_path / "kv", *PATIENT]
    write_checkpoint(model, dtype="bfloat16")
    with Server(model, *flags) as server:
        ask(server, 0)
        stop(server)
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    with Server(model, *flags) as server:
        assert ask(server, 0)[1] == 0
        wait_until(lambda: "with other weights" in server.log())


@pytest.mark.parametrize("codec", ["turboquant", "gear"])
def test_lossy_blocks_answer_only_a_server_with_their_codec(tiny, expected, folder, codec):
    flags = ["--kv-disk-dir", folder, *PATIENT]
    with Server(tiny, *flags, "--kv-codec", codec) as server:
        assert ask(server, 4) == (expected[4], 0) and "is lossy" in server.log()
        stop(server)
    with Server(tiny, *flags, "--kv-codec", codec) as lossy, Server(tiny, *flags) as exact:
        assert ask(lossy, 4)[1] == 320
        assert tier_metric(lossy, "read_bytes_total", "disk") < 20 * BLOCK_BYTES
        assert ask(exact, 4) == (expected[4], 0)


def test_ram_gives_back_what_the_pool_evicted_and_outlives_the_engine(tiny, expected, tmp_path):
    limits = supervised(tmp_path, "default", hang_timeout_s=60)
    with Server(tiny, "--kv-ram-size", "10MB", *SMALL_POOL, *limits, "--kv-read-timeout", 5) as server:
        for seed in range(4):
            assert ask(server, seed) == (expected[seed], 0)
            wait_written(server, "ram", 20 * (seed + 1))
        assert ask(server, 0) == (expected[0], 320)

        os.kill(engine := server.actor("worker")["pid"], signal.SIGKILL)
        wait_until(lambda: server.actor("worker")["pid"] not in (engine, None))
        server.wait_healthy()
        assert ask(server, 1) == (expected[1], 320)

        with frozen(offloader := server.actor("offloader")["pid"]):
            assert [ask(server, seed) for seed in (2, 3)] == [(expected[2], 0), (expected[3], 0)]
            assert server.metric("greenroom:kv_tier_timeouts_total") == 1
            os.kill(offloader, signal.SIGKILL)
        assert ask(server, 5)[0] == expected[5]
        wait_until(lambda: server.actor("offloader")["pid"] not in (offloader, None))
        server.wait_healthy()
        for count, seed in enumerate((4, 0, 1), start=5):
            ask(server, seed)
            wait_written(server, "ram", 20 * count)  # or the next would evict what is yet to be saved
        wait_until(lambda: tier_metric(server, "bytes", "ram") >= 60 * BLOCK_BYTES)
        assert ask(server, 4) == (expected[4], 320)
        assert server.actor("worker")["restarts"] == 1 and server.metric("vllm:kv_cache_usage_perc") == 0
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("host", ["front", "engine"])
def test_an_offloader_that_shares_a_host_restarts_and_drains_with_it(tiny, expected, folder, tmp_path, host):
    topology = tmp_path / "shared.toml"
    default = files("greenroom.actors.topologies").joinpath("default.toml").read_text()
    topology.write_text(f'{default}offloader = {{ host = "{host}" }}\n')
    with Server(tiny, "--kv-disk-dir", folder, "--topology", topology, *PATIENT) as server:
        assert ask(server, 0) == (expected[0], 320)
        os.kill(offloader := server.actor("offloader")["pid"], signal.SIGKILL)
        wait_until(lambda: "restarting" in server.log())
        wait_until(lambda: server.actor("offloader")["pid"] not in (offloader, None))
        server.wait_healthy()
        assert [ask(server, seed) for seed in (1, 3)] == [(expected[1], 320), (expected[3], 0)]
        stop(server)
    with Server(tiny, "--kv-disk-dir", folder, *PATIENT) as server:
        assert ask(server, 3) == (expected[3], 320)


def test_a_second_server_reads_through_valkey_and_lives_through_its_death(tiny, expected):
    with ValkeyServer() as store:
        flags = ["--kv-remote", store.url, *PATIENT]
        with Server(tiny, *flags) as first, Server(tiny, *flags) as second:
            assert ask(first, 0) == (expected[0], 0)
            wait_written(first, "remote", 20)
            assert ask(second, 0) == (expected[0], 320)
            store.kill()
            assert ask(second, 1) == (expected[1], 0)
            wait_until(lambda: "The remote tier failed" in second.log())
            store.restart()
            seeds = iter(range(100, 10**6))
            wait_until(lambda: ask(second, next(seeds)) and "works again" in second.log())


def test_a_session_keeps_its_blocks_through_other_traffic(tiny, expected):
    with Server(tiny, "--kv-cache-size", 45 * BLOCK_BYTES, "--kv-session-quota", 0.5) as server:
        ask(server, 0, prompt_cache_key="agent")
        for seed in (1, 2, 3):
            ask(server, seed)
        assert [ask(server, seed) for seed in (0, 1)] == [(expected[0], 320), (expected[1], 0)]


def test_events_let_a_subscriber_follow_the_pool_and_the_tiers(tiny):
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.subscribe(b"kv@")
        subscriber.setsockopt(zmq.LINGER, 0)
        endpoint = f"tcp://127.0.0.1:{subscriber.bind_to_random_port('tcp://127.0.0.1')}"
        held, tokens, numbers = {"GPU": set(), "CPU": set()}, {None: []}, []

        def hear():
            while subscriber.poll(20):
                topic, number, payload = subscriber.recv_multipart()
                assert topic.decode() == f"kv@{socket.gethostname()}@tiny"
                numbers.append(int.from_bytes(number, "big"))
                _, events, _ = msgspec.msgpack.decode(payload, type=tuple[float, list[dict], int])
                for event in events:
                    if event["type"] == "BlockRemoved":
                        held[event["medium"]].difference_update(event["block_hashes"])
                    elif event["type"] == "BlockStored":
                        held[event["medium"]].update(event["block_hashes"])
                        parent = event["parent_block_hash"]
                        for index, hash in enumerate(event["block_hashes"] * bool(event["token_ids"])):
                            tokens[hash] = tokens[parent] + event["token_ids"][16 * index : 16 * index + 16]
                            parent = hash
            return numbers

        flags = ["--kv-events", endpoint, "--kv-ram-size", 50 * BLOCK_BYTES, "--served-model-name", "tiny"]
        with Server(tiny, *flags, *SMALL_POOL, *PATIENT) as server:
            seeds = iter(range(100, 10**6))
            wait_until(lambda: ask(server, 0, prompt=prompt(next(seeds), 16), max_tokens=1) and hear())
            for seed in range(4):
                ask(server, seed)
                whole = prompt(seed)[:320]  # which the next would evict before it is saved
                wait_until(lambda whole=whole: hear() and whole in map(tokens.get, held["CPU"]))
            wait_until(lambda: hear() and len(held["CPU"]) == 50)
        assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))
        in_pool = [tokens[hash] for hash in held["GPU"]]
        assert len(in_pool) == 29 and all(prompt(3)[:end] in in_pool for end in range(16, 321, 16))
