"""Each kind of cache in real servers: handoff, failover and the tiers change no bit of an answer."""

import os
import random
import signal

import pytest

from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Submit
from support.checkpoints import VOCAB_SIZE
from support.engine import Engine
from support.family_checks import ALONE
from support.server import Server, wait_until
from support.serving import body, supervised, with_dying_worker
from support.tiny_families import EVERY_FAMILY, TINY

# Between them, these two keep windows, latents, unfinished groups and states.
FAMILIES = TINY if EVERY_FAMILY else ["deepseek_v4", "kimi_linear"]
NEW_TOKENS = 40


def plain_answer(engine, prompt):
    submit = Submit(0, prompt, SamplingParams(seed=5, temperature=0.8, logprobs=0), NEW_TOKENS)
    tokens, scores, _ = engine.generate([submit])[0]
    return tokens, [score.logprob for score in scores]


def served_answer(server, prompt):
    """And how many tokens were cached."""
    request = body(prompt=prompt, max_tokens=NEW_TOKENS, temperature=0.8, return_token_ids=True)
    status, reply = server.post("/v1/completions", request)
    assert status == 200, reply
    [choice] = reply["choices"]
    answer = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    return answer, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def saved_blocks(server):
    return server.get("/admin/engines")[1]["engines"][0]["known_blocks"].get("ram", 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_handoff_failover_and_tiers(family, tmp_path):
    folder, orders = tmp_path / "model", tmp_path / "orders"
    orders.mkdir()
    TINY[family](folder)
    engine = Engine(folder, ALONE, threads=1)
    shared = max(2, 256 // engine.cache.block_size) * engine.cache.block_size
    first, second = (random.Random(seed).choices(range(20, VOCAB_SIZE), k=shared + 7) for seed in (0, 1))
    expected = plain_answer(engine, first)

    flags = (*supervised(tmp_path, "pcd", max_restarts=100), "--disaggregate", "always", "--threads", 1)
    sizes = ("--kv-cache-size", "64MB", "--kv-ram-size", "64MB", "--kv-read-timeout", 60)
    with Server(folder, *flags, *sizes, env=with_dying_worker(tmp_path, orders)) as server:
        server.wait_engines(2)
        assert served_answer(server, first) == (expected, 0)
        assert server.metric("greenroom:transferred_tokens_total") == shared
        blocks = shared // engine.cache.block_size
        blocks += len(list(engine.cache.tails.places(blocks)))
        wait_until(lambda: saved_blocks(server) >= blocks)  # which happens behind the steps

        (orders / "21").touch()
        assert served_answer(server, second)[0] == plain_answer(engine, second)
        assert not list(orders.iterdir()) and server.metric("greenroom:replays_total") == 1

        server.wait_engines(2)
        workers = {row["pid"] for row in server.actors() if row["kind"] == "worker"}
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not workers & {row["pid"] for row in server.actors()})
        server.wait_healthy()
        assert served_answer(server, first) == (expected, shared)
        assert "Traceback" not in server.log()
