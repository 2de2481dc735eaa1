"""Draft models and heads in a real server: they change no bit, wherever they run, and even if they fail."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from greenroom.actors.topologies import SHIPPED
from greenroom.spec.machine import allowed_cpus
from support.adapters import write_adapter
from support.checkpoints import write_checkpoint
from support.server import PATIENCE_S, Server, wait_until
from support.serving import answer, body, frozen, read_events
from support.stand_ins import with_actors
from support.steady_drafts import PausingWorker, SteadyScheduler, wait_drafter
from support.tiny_heads import write_dflash, write_eagle3

REQUESTS = [
    {"temperature": 0, "max_tokens": 60},
    {"temperature": 0.8, "max_tokens": 60, "frequency_penalty": 0.2, "top_k": 20, "n": 3},
    {"temperature": 1, "max_tokens": 40, "prompt": "The licence is granted. " * 12},
    {"temperature": 1, "max_tokens": 40, "ignore_eos": False, "structured_outputs": {"regex": "[a-z ]{90}"}},
]
SIZES = ("--threads", 1, "--kv-cache-size", "32MB", "--max-num-batched-tokens", 64)
VERIFIED, ACCEPTED = "greenroom:guesses_verified_total", "greenroom:guesses_accepted_total"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return folder, write_checkpoint(folder, num_hidden_layers=3)


@pytest.fixture(scope="module")
def plain(target):
    with Server(target[0], "--speculative", "off", *SIZES) as server:
        return answers(server)


def answers(server, **more):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda fields: answer(server, **fields, **more), REQUESTS))


@contextmanager
def serving(target, folder, *flags, **actors):
    env = with_actors(folder, scheduler=SteadyScheduler, **actors)
    with Server(target[0], *SIZES, *flags, env=env) as server:
        wait_drafter(server)
        yield server


def test_a_copy_of_the_model_is_always_right_at_any_temperature(target, plain, tmp_path):
    flags = ("--draft-model", target[0], "--draft-quantization", "none", "--speculative", "model")
    with serving(target, tmp_path, *flags, "--num-speculative-tokens", 5) as server:
        assert [answer(server, **fields) for fields in REQUESTS[:3]] == plain[:3]
        assert server.metric(ACCEPTED, guesser="model") == server.metric(VERIFIED) > 150
        assert server.metric(ACCEPTED, position="4") > 0 and 'position="5"' not in server.get("/metrics")[1]
        assert server.metric("vllm:spec_decode_num_drafts_total") == server.metric(VERIFIED, position="0")
        assert server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total") == server.metric(ACCEPTED)
        assert answers(server) == plain and "Traceback" not in server.log()
        assert (server.log().count("KV cache:"), server.log().count("Draft model: KV cache:")) == (2, 1)


def test_a_draft_model_changes_no_bit_of_an_adapters_answers(target, tmp_path):
    lora = (
        "--enable-lora",
        "--lora-modules",
        f"tuned={write_adapter(tmp_path / 'a', target[0], spread=0.03)}",
    )
    with Server(target[0], "--speculative", "off", *SIZES, *lora) as server:
        expected, base = answers(server, model="tuned"), answers(server)
    with serving(target, tmp_path, "--draft-model", target[0], "--speculative", "model", *lora) as server:
        assert answers(server, model="tuned") == expected != base
        assert 0 < server.metric(ACCEPTED, guesser="model") < server.metric(VERIFIED)
        assert answers(server) == base and server.log().count("LoRA: room") == 1


@pytest.mark.skipif(len(allowed_cpus()) < 2, reason="the drafter needs a core of its own")
def test_a_draft_model_apart_drafts_ahead_and_is_not_missed_when_frozen_or_dead(target, plain, tmp_path):
    topology = SHIPPED["split"].read_text()
    for host, core in zip(["worker", "drafter"], sorted(allowed_cpus()), strict=False):
        topology = topology.replace(f"[hosts.{host}]", f"[hosts.{host}]\ncores = [{core}]")
    (path := tmp_path / "apart.toml").write_text(f"{topology}\n[supervision]\nhang_timeout_s = {PATIENCE_S}")
    flags = ("--topology", path, "--draft-model", target[0], "--draft-quantization", "q4_0")
    with serving(target, tmp_path, *flags, worker=PausingWorker) as server:
        assert answers(server) == plain
        assert 0 < server.metric(ACCEPTED, guesser="model") < server.metric(VERIFIED, guesser="model")
        hits, queries = (server.metric(f"greenroom:draft_ahead_{each}_total") for each in ("hits", "queries"))
        assert 0 < hits <= queries
        with frozen(pid := server.actor("drafter")["pid"]):
            assert answer(server, **REQUESTS[0]) == plain[0]
        stream = server.open("/v1/completions", body(stream=True, **REQUESTS[0]))
        os.kill(pid, signal.SIGKILL)
        assert "".join(event["choices"][0]["text"] for event in read_events(stream)) == plain[0][0]["text"]
        wait_until(lambda: server.actor("drafter")["restarts"] == 1)
        server.wait_healthy()
        wait_drafter(server, times=2)
        verified = server.metric(VERIFIED, guesser="model")
        assert answers(server) == plain and server.metric(VERIFIED, guesser="model") > verified
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(("write", "topology"), [(write_eagle3, "default"), (write_dflash, "split")])
def test_a_head_and_suffix_decoding_take_turns_and_change_no_bit(target, plain, tmp_path, write, topology):
    write(head := tmp_path / "head", target[1])
    with serving(target, tmp_path, "--draft-model", head, "--topology", topology) as server:
        for _ in range(3):  # from the cache, and with past answers to draft from
            assert answers(server) == plain
        assert server.metric(VERIFIED, guesser="head") > 0 and server.metric(ACCEPTED, guesser="suffix") > 0
        assert "Traceback" not in server.log()
