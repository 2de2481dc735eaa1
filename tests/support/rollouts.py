"""Other weights for a tiny model, and a server's answers to compare between them."""

import contextlib
import json
import shutil

from safetensors.torch import load_file, save_file

from support.brake import POSITION, Brake
from support.server import Server

ADMIN_KEY = "admin-key-for-tests-0123456789"
PROMPT = list(range(5, POSITION - 3))  # several blocks long, and 8 tokens short of the brake
STREAM_TOKENS = 100


def trained(source, seed):
    """The tensors after a step that moved them all."""
    import torch

    noise = torch.Generator().manual_seed(seed)
    tensors = load_file(source / "model.safetensors")
    return {n: (t + 0.05 * torch.randn(t.shape, generator=noise)).to(t.dtype) for n, t in tensors.items()}


def save(source, folder, tensors, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if config:
        (folder / "config.json").write_text(
            json.dumps(json.loads((source / "config.json").read_text()) | config)
        )
    return folder


def order(server, path, body=b"", method="POST"):
    """With the admin key. The status, and the JSON or text that came back."""
    with server.open(
        path, body if method == "POST" else None, {"Authorization": f"Bearer {ADMIN_KEY}"}
    ) as reply:
        text = reply.read().decode()
        return reply.status, json.loads(text) if reply.headers.get_content_subtype() == "json" else text


def update(server, folder, **fields):
    return order(server, "/update_weights_from_disk", {"model_path": str(folder), **fields})


def body(prompt=PROMPT, **fields):
    asked = {"max_tokens": 12, "seed": 1, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt, **asked, **fields}


def complete(server, prompt=PROMPT, **fields):
    status, reply = server.post("/v1/completions", body(prompt, **fields))
    assert status == 200, reply
    return reply


def bits(reply):
    choice = reply["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def steerable(folder, model, *flags):
    """A server with an admin key, and a `brake` in this folder."""
    brake = Brake(folder)
    server = Server(model, *flags, "--admin-key", ADMIN_KEY, env=brake.env)
    server.brake = brake
    return server


@contextlib.contextmanager
def midway(server, **fields):
    """A stream that has begun, and cannot end within the block, however quick or slow the machine."""
    with server.brake.on_answers():
        yield Stream(server, **fields)


class Stream:
    """An answer of which the first chunk has come."""

    def __init__(self, server, **fields):
        self.response = server.open("/v1/completions", body(max_tokens=STREAM_TOKENS, stream=True, **fields))
        self.chunks, self.token_ids = [], []
        self._lines = (line[6:] for line in self.response if line.startswith(b"data: {"))
        self.read(until=lambda: True)

    def read(self, until=lambda: False):
        for line in self._lines:
            self.chunks.append(chunk := json.loads(line))
            self.token_ids += chunk["choices"][0]["token_ids"]
            if until():
                break
        return self.chunks[-1]
