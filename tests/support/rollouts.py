"""Other weights for a tiny model, and a server's answers to compare between them."""

import contextlib
import json
import shutil

from safetensors.torch import load_file, save_file

from support.server import Server
from support.serving import with_worker

ADMIN_KEY = "admin-key-for-tests-0123456789"
PROMPT = list(range(5, 75))  # several blocks long
STREAM_TOKENS = 100
# While the file `brake` exists, it puts off a step some way into an answer, and all that follows. While
# the file `broken` does, it cannot start on any weights but those that are named there.
_BRAKED_WORKER = """
    import pathlib
    from greenroom.spec.errors import SetupError

    BRAKE = pathlib.Path({brake!r})

    class Odd(Worker):
        put_off = ()

        def __init__(self, runtime, deployment):
            broken, path = BRAKE.with_name("broken"), deployment.model_of(runtime.name).checkpoint.path
            if broken.exists() and broken.read_text() != path:
                raise SetupError("These weights do not load.")
            super().__init__(runtime, deployment)

        def handle(self, message):
            if message == "look" and BRAKE.exists():
                self.post("look", 0.01)
            elif message == "look":
                messages, self.put_off = self.put_off, ()
                for each in messages:
                    super().handle(each)
            elif self.put_off:
                self.put_off += (message,)
            elif isinstance(message, Step) and any(s[1] >= {at} for s in message.spans) and BRAKE.exists():
                self.put_off = (message,)
                self.post("look", 0.01)
            else:
                super().handle(message)
"""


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
    """A server with an admin key, and with the files `brake` and `broken` in this folder."""
    source = _BRAKED_WORKER.format(brake=str(folder / "brake"), at=len(PROMPT) + 8)
    server = Server(model, *flags, "--admin-key", ADMIN_KEY, env=with_worker(folder, source))
    server.brake, server.broken = folder / "brake", folder / "broken"
    return server


@contextlib.contextmanager
def midway(server, **fields):
    """A stream that has begun, and cannot end within the block, however quick or slow the machine."""
    server.brake.touch()
    try:
        yield Stream(server, **fields)
    finally:
        server.brake.unlink()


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
