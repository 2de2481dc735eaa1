"""Adapters that load and unload on a real server whose model is spread over ranks."""

import numpy as np
import torch

from support.adapters import write_adapter
from support.checkpoints import write_checkpoint
from support.engine import oracle_logits
from support.lora import peft_adapter
from support.server import Server

PROMPT = list(range(3, 43))
ADMIN = {"Authorization": "Bearer admin"}


def test_every_rank_takes_an_adapter(tmp_path):
    model = peft_adapter(tmp_path / "peft", write_checkpoint(tmp_path))
    first = write_adapter(tmp_path / "first", tmp_path)
    flags = ["--enable-lora", "--max-loras", 1, "--lora-modules", f"first={first}", "--admin-key", "admin"]

    def order(route, **body):
        with server.open(f"/v1/{route}_lora_adapter", body, ADMIN) as response:
            return response.status

    def error(name):
        answer = server.client.completions.create(
            model=name,
            prompt=PROMPT,
            max_tokens=8,
            logprobs=0,
            seed=1,
            extra_body={"return_token_ids": True, "ignore_eos": True},
        )
        tokens = answer.choices[0].token_ids
        expected = torch.tensor(oracle_logits(model, PROMPT + tokens)).log_softmax(-1)[len(PROMPT) - 1 :]
        return np.abs(expected[range(8), tokens].numpy() - answer.choices[0].logprobs.token_logprobs).max()

    with Server(tmp_path, "--tensor-parallel-size", 2, *flags) as server:
        assert min(error(server.model), error("first")) > 0.1
        assert order("unload", lora_name="first") == 200
        server.wait_until(lambda: order("load", lora_name="first", lora_path=str(tmp_path / "peft")) == 200)
        assert error("first") < 1e-3
