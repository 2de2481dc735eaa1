"""The drafter in a real server: it saves steps, changes no bit, and is never waited for."""

import os
import signal

import pytest

from support.server import PATIENCE_S, Server, wait_until
from support.serving import answer, body, frozen, read_events, supervised
from support.stand_ins import with_actors
from support.steady_drafts import SteadyScheduler, wait_drafter

REQUESTS = [
    {"temperature": 0, "max_tokens": 150},
    {"temperature": 0.8, "max_tokens": 150, "frequency_penalty": 0.2},
    {"temperature": 0, "max_tokens": 150, "ignore_eos": False, "stop": ["icen"], "min_tokens": 40},
]
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"


@pytest.fixture(scope="module")
def plain(tiny):
    with Server(tiny, "--speculative", "off") as server:
        answers = [answer(server, **fields) for fields in REQUESTS * 2]
        assert server.metric(DRAFTED) == 0
        return answers[: len(REQUESTS)]


@pytest.mark.parametrize("topology", ["default", "split"])
def test_repeated_answers_are_drafted_and_identical(tiny, plain, topology, tmp_path):
    # A drafter on the scheduler's own host has no deadline to miss.
    env = with_actors(tmp_path, scheduler=SteadyScheduler) if topology == "split" else None
    with Server(tiny, "--topology", topology, "--speculative", "suffix", env=env) as server:
        if env:
            wait_drafter(server)
        for _ in range(3):
            assert [answer(server, **fields) for fields in REQUESTS] == plain
        assert 0 < server.metric(ACCEPTED) <= server.metric(DRAFTED)
        assert server.metric("greenroom:steps_total") < server.metric("vllm:generation_tokens_total")


def test_streams_go_on_past_a_frozen_or_dead_drafter(tiny, plain, tmp_path):
    topology = supervised(tmp_path, "split", hang_timeout_s=10 * PATIENCE_S)  # so no restart ends a wait
    with Server(tiny, *topology, env=with_actors(tmp_path, scheduler=SteadyScheduler)) as server:
        wait_drafter(server)
        pid = server.actor("drafter")["pid"]
        with frozen(pid):
            assert [answer(server, **fields) for fields in REQUESTS] == plain
        fields = {"max_tokens": 3000, "temperature": 0}
        stream = server.open("/v1/completions", body(stream=True, **fields))
        os.kill(pid, signal.SIGKILL)
        text = "".join(event["choices"][0]["text"] for event in read_events(stream))
        wait_until(lambda: server.actor("drafter")["restarts"] == 1)
        server.wait_healthy()
        wait_drafter(server, times=2)
        drafted = server.metric(DRAFTED)
        assert [answer(server, **fields)[0]["text"] for _ in range(2)] == [text] * 2
        assert server.metric(DRAFTED) > drafted and "Traceback" not in server.log()
