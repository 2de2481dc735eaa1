#!/usr/bin/env python3
"""Serves prompts of growing length with a tiny random DeepSeek V4, and plots time and memory against length.

.venv/bin/python scripts/long_context.py [--longest TOKENS] [--plot FILE.svg] [--threads N]

The model has the real windows and group sizes. Each length gets a new server, so its memory is its own.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
from launch import Server, ServerError, stream
from matplotlib.figure import Figure

from greenroom.cli.bench.client import ReplyError
from greenroom.spec.cache_shape import CacheShape, shape_cache
from greenroom.spec.checkpoint import read_model_config

SHORTEST, NEW_TOKENS, VOCAB_SIZE = 4096, 64, 256
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 8,
    "compress_ratios": [128, 4] * 4,
    "num_attention_heads": 16,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 128,
    "index_n_heads": 4,
    "index_head_dim": 32,
    "index_topk": 128,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "num_hash_layers": 1,
}
# A block must also fit one layer's unfinished groups, which are float32. With fewer layers than these, or a
# narrower cache, those would set its size and leave most of it empty.
KV_DTYPE, BLOCK_SIZE = "float32", 128
_MB = 1e6


class Measured(NamedTuple):
    length: int
    prefill_s: float
    decode_ms: float  # for each token
    cache_mb: float  # that the allocator reckons the sequence needs
    growth_mb: float  # the most that the server's resident memory grew


def write_model(folder: Path, length: int) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("deepseek_v4", max_position_embeddings=length, **SHAPE)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):
            buffer.copy_(torch.rand(VOCAB_SIZE, config.n_routed_experts).argsort()[:, : buffer.shape[1]])
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


async def measure(server: Server, length: int, shape: CacheShape) -> Measured:
    processes = server.processes()

    def resident() -> int:
        return sum(process.memory_info().rss for process in processes)

    idle = most = resident()
    arrivals: list[float] = []

    async def watch() -> None:
        nonlocal most
        while True:
            await asyncio.sleep(0.1)
            with contextlib.suppress(psutil.Error, OSError):  # the stream tells of a server that fails
                most = max(most, resident())

    prompt = random.Random(length).choices(range(VOCAB_SIZE), k=length)
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 1.0, "seed": 0}
    watcher, began = asyncio.create_task(watch()), time.perf_counter()
    longest_line = (1 << 16) + 8 * length  # the first event repeats the prompt's ids
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), read_bufsize=longest_line) as session:
        async for chunk in stream(session, f"{server.url}/v1/completions", body):
            for choice in chunk["choices"]:
                arrivals += [time.perf_counter()] * len(choice.get("token_ids") or ())
    watcher.cancel()
    if len(arrivals) != NEW_TOKENS:
        raise ReplyError(f"The reply has {len(arrivals)} tokens, not {NEW_TOKENS}")
    decode_ms = 1000 * (arrivals[-1] - arrivals[0]) / (NEW_TOKENS - 1)
    cache_mb = shape.blocks_for(length + NEW_TOKENS) * shape.block_bytes / _MB
    return Measured(length, arrivals[0] - began, decode_ms, cache_mb, (max(most, resident()) - idle) / _MB)


def plot(path: Path, results: list[Measured]) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    lengths, prefill, decode, cache, growth = zip(*results, strict=True)
    thousands = [length / 1024 for length in lengths]
    panels = {
        "Time to the first token (s)": {"": prefill},
        "Time for each further token (ms)": {"": decode},
        "Memory (MB)": {"Growth of the server": growth, "Blocks of the sequence": cache},
    }
    for axes, (title, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for label, values in lines.items():
            axes.plot(thousands, values, marker="o", label=label)
        axes.set(title=title, xlabel="Prompt (1,024 tokens)", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        if len(lines) > 1:
            axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--longest", type=int, default=262144, help="tokens (default: %(default)s)")
    parser.add_argument("--plot", type=Path, default=Path("long-context.svg"), help="(default: %(default)s)")
    parser.add_argument("--threads", type=int, help="of the server")
    arguments = parser.parse_args()
    if arguments.longest < 1 or arguments.plot.suffix != ".svg" or not arguments.plot.parent.is_dir():
        parser.error("--longest must be positive, and --plot an .svg file in a folder that exists")
    lengths = [arguments.longest]
    while lengths[0] >= 2 * SHORTEST:
        lengths.insert(0, lengths[0] // 2)

    results = []
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), Path(name) / "tiny-v4"
        write_model(model, arguments.longest + NEW_TOKENS)
        shape = shape_cache(read_model_config(model).cache_stores, BLOCK_SIZE, KV_DTYPE)
        # Blocks that a prefix cache kept would count as the sequence's memory.
        flags = ["--port", 0, "--device", "cpu", "--no-enable-prefix-caching", "--kv-cache-dtype", KV_DTYPE]
        flags += [
            "--block-size",
            BLOCK_SIZE,
            *(["--threads", arguments.threads] if arguments.threads else []),
        ]
        print(f"{'Tokens':>8} {'Prefill s':>10} {'Decode ms':>10} {'Blocks MB':>10} {'Growth MB':>10}")
        for length in lengths:
            with Server(["serve", model, *flags], folder / "server.log", folder) as server:
                server.wait_healthy()
                results.append(asyncio.run(measure(server, length, shape)))
            print(f"{length:>8}", *(f"{value:>10.2f}" for value in results[-1][1:]), flush=True)
    plot(arguments.plot, results)


if __name__ == "__main__":
    try:
        main()
    except (ServerError, ReplyError, aiohttp.ClientError) as error:
        sys.exit(str(error))
