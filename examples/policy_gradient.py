"""Teaches a model to answer with digits, by REINFORCE. A server makes the rollouts, and this process learns.

    python examples/policy_gradient.py --check

Each step samples a group of answers to each prompt, moves towards those that beat their group's mean
reward, and hands the new weights to the server.
"""

import argparse
import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from greenroom.workers.broadcast.sender import WeightSender

SERVED_TYPE = torch.bfloat16  # of SmolLM2's checkpoint, and most others
PROMPTS = ["What is 12 + 30?", "What is 7 times 8?", "In which year did the Second World War end?"]


def reward(text: str) -> float:
    """The share of the answer that is digits."""
    return sum(map(str.isdigit, text)) / max(1, len(text))


@contextlib.contextmanager
def serve(model: str) -> Iterator[WeightSender]:
    key = secrets.token_hex(16)
    command = [sys.executable, "-m", "greenroom.cli", "serve", model, "--port", "0", "--no-access-log"]
    command += ["--max-model-len", "256", "--kv-cache-size", "256MB", "--weight-cache", "off"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, env=os.environ | {"GREENROOM_ADMIN_KEY": key}, stderr=log)
        try:
            while not (ready := re.search(rb"Serving .* at (http://\S+),", Path(log.name).read_bytes())):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            yield WeightSender(ready[1].decode(), key)
        finally:
            process.terminate()
            process.wait()


def roll_out(server: WeightSender, prompt: str, seed: int, arguments: argparse.Namespace) -> Any:
    request = {"messages": [{"role": "user", "content": prompt}], "n": arguments.group, "seed": seed}
    request |= {"max_tokens": arguments.tokens, "temperature": 1, "top_k": 0, "top_p": 1}
    return server.post("/v1/chat/completions", request | {"logprobs": True, "return_token_ids": True})


def rewards_of(rollout: Any) -> torch.Tensor:
    return torch.tensor([reward(choice["message"]["content"] or "") for choice in rollout["choices"]])


def loss_of(model: Any, rollout: Any) -> torch.Tensor:
    prompt, rewards = rollout["prompt_token_ids"], rewards_of(rollout)
    answers = [torch.tensor(choice["token_ids"]) for choice in rollout["choices"]]
    padded = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=-1)
    tokens = torch.cat([torch.tensor(prompt).expand(len(answers), -1), padded.clamp(min=0)], dim=1)
    logits = model(tokens[:, :-1], logits_to_keep=padded.shape[1]).logits
    surprise = torch.nn.functional.cross_entropy(logits.mT, padded, ignore_index=-1, reduction="none")
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    return (advantages * surprise.sum(dim=1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--group", type=int, default=8, help="answers to each prompt; at least 2")
    parser.add_argument("--tokens", type=int, default=12, help="in an answer")
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--via", choices=("broadcast", "folder"), default="broadcast")
    parser.add_argument("--check", action="store_true", help="compare each update with a fresh server")
    arguments = parser.parse_args()
    if arguments.group < 2:
        parser.error("--group must be at least 2")

    transformers.logging.disable_progress_bar()
    with serve(arguments.model) as server, tempfile.TemporaryDirectory() as folder:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        transformers.AutoTokenizer.from_pretrained(arguments.model).save_pretrained(folder)
        optimizer = torch.optim.Adam(model.parameters(), arguments.learning_rate)
        for step in range(arguments.steps + 1):
            rollouts = [roll_out(server, prompt, step, arguments) for prompt in PROMPTS]
            mean = torch.cat([rewards_of(rollout) for rollout in rollouts]).mean()
            sample = rollouts[0]["choices"][0]["message"]["content"]
            print(f"version {rollouts[0]['weight_version']}: reward {mean:.3f}, as in {sample!r}", flush=True)
            if arguments.check and step:
                with serve(folder) as fresh:
                    again = [roll_out(fresh, prompt, step, arguments)["choices"] for prompt in PROMPTS]
                if again != [rollout["choices"] for rollout in rollouts]:
                    sys.exit("A fresh server on these weights answers otherwise.")
                print("  a fresh server gives the same tokens and log-probabilities", flush=True)
            if step == arguments.steps:
                break

            optimizer.zero_grad()
            for rollout in rollouts:
                torch.autograd.backward(loss_of(model, rollout))
            optimizer.step()

            # A broadcast is rounded to the type of the server's checkpoint, so the folder is too.
            weights = {name: each.detach().to(SERVED_TYPE) for name, each in model.named_parameters()}
            if arguments.via == "folder" or arguments.check:
                model.save_pretrained(folder, state_dict=dict(weights))
            version = f"step-{step + 1}"
            if arguments.via == "folder":
                server.post("/update_weights_from_disk", {"model_path": folder, "weight_version": version})
            else:
                server.send(weights, version)


if __name__ == "__main__":
    main()
