"""A real server of an architecture that is not built in."""

import random
import re

import psutil
import pytest
import torch

from support.checkpoints import VOCAB_SIZE
from support.engine import oracle_logits
from support.server import Server, wait_until
from support.tiny_fallback import TINY

BLOCK_BYTES = 16 * 2 * 2 * 96 * 4  # tokens, layers, K and V, channels, bytes


def written_bytes(server):
    name = "greenroom:kv_tier_written_bytes_total"
    return server.metric(name) if f"{name}{{" in server.get("/metrics")[1] else 0


def test_gpt2_is_served_with_tiers_and_grammars_and_only_the_worker_holds_torch(tmp_path):
    model = TINY["gpt2"](tmp_path)
    tiers = ["--kv-cache-size", 8 * BLOCK_BYTES, "--kv-ram-size", "4MB", "--kv-read-timeout", 60]
    with Server(tmp_path, "--threads", 1, *tiers) as server:

        def complete(**fields):
            status, reply = server.post("/v1/completions", {"model": server.model, "temperature": 0} | fields)
            assert status == 200, reply
            return reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert "runs through transformers" in server.log()
        hits = []
        for seed in (0, 1, 0):  # the second prompt evicts the first from the pool
            prompt = random.Random(seed).choices(range(3, VOCAB_SIZE), k=115)
            choice, cached = complete(prompt=prompt, max_tokens=1, logprobs=1)
            expected = float(torch.from_numpy(oracle_logits(model, prompt)[-1]).log_softmax(0).max())
            assert choice["logprobs"]["token_logprobs"] == pytest.approx([expected], abs=1e-3)
            hits.append(cached)
            wait_until(lambda: written_bytes(server) >= 7 * BLOCK_BYTES)  # blocks are saved behind the steps
        assert hits == [0, 0, 112]

        choice, _ = complete(prompt="A", max_tokens=20, structured_outputs={"regex": "[a-z]{3} [0-9]{2}"})
        assert re.fullmatch("[a-z]{3} [0-9]{2}", choice["text"])

        def holds_torch(pid):
            return any("libtorch" in region.path for region in psutil.Process(pid).memory_maps())

        assert list(filter(holds_torch, server.processes())) == [server.actor("worker")["pid"]]
