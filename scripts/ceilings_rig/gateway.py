"""The real front under streaming chat requests, with a real tokenizer and a model of next to no size."""

import asyncio
import json
import re
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
import psutil
import uvloop
from launch import SMOL, Server, ServerError
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from greenroom.cli.bench.workloads import Synthetic
from greenroom.cli.hub import find_checkpoint
from greenroom.spec.machine import allowed_cpus

CLIENTS, PROMPT_WORDS = 64, 100
ANSWERS = (1, 256)
TITLE = (
    f"The gateway, tokenizer and router under {CLIENTS} streaming chats of {PROMPT_WORDS} words.\n"
    "The engine and the client share the last core. One gateway has the first, and several may use any."
)
_WIDTH = 32
_VOCAB_SIZE = 2048  # logits for all 49,152 tokens would cost more than the whole front
_SYSTEM = "You are a helpful assistant."
_FRONT_KINDS = ("gateway", "tokenizer", "router")
_CHUNK_END = b"\n\n\r\n"  # a front that is behind writes several tokens at once, and so spends less on each
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_FLAGS = ("--speculative", "off", "--threads", 1, "--kv-cache-size", "16MB", "--no-access-log", "--port", 0)


class Load(NamedTuple):
    seconds: float
    counts: Counter[str]


def prompt(client: int) -> str:
    return Synthetic(((f"client {client}", PROMPT_WORDS),)).text(0)


def write_tokenizer(folder: Path) -> None:
    """SmolLM2's, whole, but renumbered so that the prompts need only the ids that the model has."""
    source = Path(find_checkpoint(SMOL).path)
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    text = (source / "tokenizer.json").read_text(encoding="utf-8")
    tokenizer, table = Tokenizer.from_str(text), json.loads(text)
    texts = ["system", "user", "assistant", _SYSTEM, *map(prompt, range(CLIENTS))]
    needed = {id for each in texts for id in tokenizer.encode(each).ids}
    spare, ids = (id for id in reversed(range(_VOCAB_SIZE)) if id not in needed), table["model"]["vocab"]
    for high, low in zip(sorted(id for id in needed if id >= _VOCAB_SIZE), spare, strict=False):
        ids[tokenizer.id_to_token(high)], ids[tokenizer.id_to_token(low)] = low, high
    (folder / "tokenizer.json").write_text(json.dumps(table))


def write_model(folder: Path) -> None:
    """One narrow layer of random weights."""
    folder.mkdir()
    write_tokenizer(folder)
    generator, layer = np.random.default_rng(0), "model.layers.0"
    config = {"model_type": "llama", "vocab_size": _VOCAB_SIZE, "max_position_embeddings": 2048}
    config |= dict.fromkeys(("hidden_size", "intermediate_size"), _WIDTH)
    config |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    (folder / "config.json").write_text(json.dumps(config))
    squares = [f"self_attn.{name}_proj" for name in "qkvo"] + [
        f"mlp.{name}_proj" for name in ("gate", "up", "down")
    ]
    norms = ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        ("model.embed_tokens", "lm_head"), (_VOCAB_SIZE, _WIDTH)
    )
    shapes |= {f"{layer}.{name}": (_WIDTH, _WIDTH) for name in squares} | dict.fromkeys(norms, (_WIDTH,))
    weights = {
        f"{name}.weight": generator.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()
    }
    save_file(weights, str(folder / "model.safetensors"))


def topology(gateways: int) -> str:
    """With more than one gateway, the front may use any core."""
    first, last = min(allowed_cpus()), max(allowed_cpus())
    lines = [f"hosts.front = {{ {f'cores = [{first}]' if gateways == 1 else ''} }}"]
    lines += [f"hosts.engine.cores = [{last}]"]
    lines += [f'actors.{kind}.host = "front"' for kind in _FRONT_KINDS]
    lines += [f'actors.{kind}.host = "engine"' for kind in ("scheduler", "worker")]
    for name in (f"api{number}" for number in range(2, gateways + 1)):
        lines += [f"hosts.{name} = {{}}", f'actors.{name} = {{ kind = "gateway", host = "{name}" }}']
    return "\n".join(lines) + "\n"


async def _client(url: str, number: int, answer: int, until: float, counts: Counter[str]) -> None:
    """It reads whole replies and parses little of them, so that it leaves the cores to the server."""
    address = urlsplit(url)
    messages = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": prompt(number)}]
    fields = {"max_tokens": answer, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps({"messages": messages, "stream_options": {"include_usage": True}} | fields).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
    )
    request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    reader, writer = await asyncio.open_connection(address.hostname, address.port, limit=1 << 22)
    while not counts or time.monotonic() < until:  # a stall must not leave nothing to measure
        writer.write(request)
        if not (status := await reader.readline()).startswith(b"HTTP/1.1 200"):
            raise ServerError(f"A request failed: {status + await reader.read(2000)!r}")
        reply = await reader.readuntil(_LAST_CHUNK)
        if not (usage := re.search(rb'"completion_tokens": ?(\d+)', reply[-1000:])):
            raise ServerError(f"A stream did not end well: {reply[-500:]!r}")
        counts.update(requests=1, tokens=int(usage[1]), chunks=reply.count(_CHUNK_END))
    writer.close()


async def _load(url: str, answer: int, seconds: float) -> Load:
    began, counts = time.monotonic(), Counter[str]()
    await asyncio.gather(
        *(_client(url, number, answer, began + seconds, counts) for number in range(CLIENTS))
    )
    return Load(time.monotonic() - began, counts)


def _cpu_s(pids: set[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def _rows(server: Server, gateways: int, seconds: float) -> list[dict[str, object]]:
    actors, rows = server.get("/admin/actors"), list[dict[str, object]]()
    front = {actor["pid"] for actor in actors if actor["kind"] in _FRONT_KINDS}
    uvloop.run(_load(server.url, 8, seconds / 8))  # to warm up, and so that every prompt is cached
    for answer in ANSWERS:
        before = _cpu_s(front)
        wall_s, counts = uvloop.run(_load(server.url, answer, seconds))
        front_s = max(0.01, _cpu_s(front) - before)  # which is counted in hundredths
        rows.append(
            {
                "Gateways": gateways,
                "Answer": answer,
                "Requests/s": counts["requests"] / wall_s,
                "Tokens/s": counts["tokens"] / wall_s,
                "Tokens a write": f"{counts['tokens'] / counts['chunks']:.1f}",
                "Front's cores": f"{front_s / wall_s:.2f}",
                "Requests a front CPU s": counts["requests"] / front_s,
                "Tokens a front CPU s": counts["tokens"] / front_s,
            }
        )
    return rows


def measure(sizes: list[int], seconds: float) -> list[dict[str, object]]:
    rows, process, cpus = [], psutil.Process(), sorted(allowed_cpus())
    with tempfile.TemporaryDirectory(prefix="ceil-") as name:
        write_model(model := (folder := Path(name)) / "model")
        for gateways in sizes:
            (file := folder / "topology.toml").write_text(topology(gateways))
            flags = ("--topology", file, "--quantization", "q8_0", "--weight-cache", "off", *_FLAGS)
            with Server(["serve", model, *flags], folder / "server.log", folder) as server:
                server.wait_healthy()
                process.cpu_affinity(cpus[-1:])
                try:
                    rows += _rows(server, gateways, seconds)
                finally:
                    process.cpu_affinity(cpus)
    return rows
