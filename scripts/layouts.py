#!/usr/bin/env python3
"""Serves one model in each parallel layout, and compares its answers, memory and speed with one worker's.

.venv/bin/python scripts/layouts.py MODEL --file TEXT [--layouts tp2 ep2 dcp2,pp2] [--elastic] [-- FLAGS...]

A process's memory is its resident anonymous memory. Its KV is given as what it allocated for each token,
and as how much it grew with a second prompt.
"""

import argparse
import asyncio
import re
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
from launch import Json, Server, stream

_FLAGS = {
    "tp": "--tensor-parallel-size",
    "pp": "--pipeline-parallel-size",
    "dcp": "--decode-context-parallel-size",
    "ep": "--expert-parallel-size",
}
_ADMIN_KEY = secrets.token_hex()
_PLAIN = ("--port", "0", "--weight-cache", "off", "--speculative", "off", "--kv-cache-size", "1GB")
_ELASTIC_SIZES = (2, 3, 1)


@contextmanager
def serving(model: str, layout: str, flags: list[str]) -> Iterator[Server]:
    sizes = [word for name, size in re.findall(r"([a-z]+)(\d+)", layout) for word in (_FLAGS[name], size)]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        Server(
            ["serve", model, *_PLAIN, "--admin-key", _ADMIN_KEY, *sizes, *flags],
            Path(folder, "log"),
            Path(folder),
        ) as server,
    ):
        server.wait_healthy()
        yield server


def memory(server: Server) -> dict[str, float]:
    """In MB, for each process that computes."""
    rows = [
        row
        for row in server.get("/admin/actors")
        if row["kind"] in ("worker", "rank", "experts") and row["pid"]
    ]
    statuses = {row["host"]: Path(f"/proc/{row['pid']}/status").read_text() for row in rows}
    return {name: int(re.findall(r"RssAnon:\s+(\d+)", text)[0]) * 1.024e-3 for name, text in statuses.items()}


async def post(server: Server, path: str, body: Json) -> Json:
    headers = {"Authorization": f"Bearer {_ADMIN_KEY}"}
    async with (
        aiohttp.ClientSession(headers=headers) as session,
        session.post(server.url + path, json=body) as response,
    ):
        response.raise_for_status()
        reply: Json = await response.json()
        return reply


async def generate(
    server: Server,
    prompt: str,
    count: int,
    meanwhile: Callable[[int], Awaitable[None]] | None = None,
    **fields: object,
) -> tuple[list[int], list[float]]:
    body = {
        "prompt": prompt,
        "max_tokens": count,
        "ignore_eos": True,
        "temperature": 0,
        "logprobs": 0,
        "seed": 1,
    }
    tokens: list[int] = []
    scores: list[float] = []
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        async for chunk in stream(session, f"{server.url}/v1/completions", body | fields):
            for choice in chunk["choices"]:
                tokens += choice["token_ids"]
                scores += choice["logprobs"]["token_logprobs"]
            if meanwhile:
                await meanwhile(len(tokens))
    return tokens, scores


async def speed(server: Server, streams: int, count: int) -> float:
    began = time.perf_counter()
    await asyncio.gather(*(generate(server, str(number), count) for number in range(streams)))
    return streams * count / (time.perf_counter() - began)


async def measure(server: Server, text: str, arguments: argparse.Namespace) -> Json:
    size, loaded = arguments.characters, memory(server)
    request = {"prompt": text[:size], "max_tokens": 0, "echo": True, "logprobs": 0}
    scored = (await post(server, "/v1/completions", request))["choices"][0]["logprobs"]["token_logprobs"][1:]
    answers = await asyncio.gather(
        *(generate(server, text[n * 300 :][:200], arguments.tokens) for n in range(4))
    )
    before, began = memory(server), time.perf_counter()
    usage = (await post(server, "/v1/completions", {"prompt": text[size : 3 * size], "max_tokens": 1}))[
        "usage"
    ]
    prefill = usage["prompt_tokens"] / (time.perf_counter() - began)
    kv = {name: 1e3 * (now - before[name]) / usage["prompt_tokens"] for name, now in memory(server).items()}
    allocated = re.findall(r"\[(\S+)\] KV cache: .*: ([\d,]+) tokens", server.log.read_text())
    each = {host: 1e6 / int(tokens.replace(",", "")) for host, tokens in allocated}  # kB, of the 1 GB
    speeds = [prefill, *[await speed(server, streams, arguments.tokens) for streams in (1, 16)]]
    return {
        "scored": scored,
        "answers": answers,
        "loaded": loaded,
        "kv": kv,
        "allocated": each,
        "speeds": speeds,
    }


def report(layout: str, own: Json, single: Json) -> None:
    errors = np.abs(np.subtract(own["scored"], single["scored"]))
    same = sum(ours[0] == theirs[0] for ours, theirs in zip(own["answers"], single["answers"], strict=True))
    is_exact = (own["scored"], own["answers"]) == (single["scored"], single["answers"])
    print(f"{layout}: {'bit for bit' if is_exact else 'not bit for bit'}; {same} of 4 answers are the same")
    print(f"  error in {len(errors)} log-probabilities: mean {errors.mean():.1e}, most {errors.max():.1e}")
    for name, size in own["loaded"].items():
        allocated, grown = own["allocated"].get(name, 0), own["kv"][name]
        print(f"  {name}: {size:,.0f} MB loaded; {allocated:.1f} kB a token allocated, and {grown:.0f} grown")
    print("  tokens/s: prefill {:.0f}, 1 stream {:.1f}, 16 streams {:.1f}".format(*own["speeds"]), flush=True)


async def resize_mid_stream(server: Server, prompt: str, count: int) -> tuple[list[int], list[float]]:
    sizes, wanted = iter(_ELASTIC_SIZES), 1

    async def go_on(num_tokens: int) -> None:
        nonlocal wanted
        rows = server.get("/admin/experts")["workers"]
        if wanted and sorted(row["state"] for row in rows) == ["serving"] * wanted + ["standby"] * (
            3 - wanted
        ):
            held = ", ".join(f"{size:,.0f}" for name, size in memory(server).items() if "experts" in name)
            print(f"  token {num_tokens}: {[row['experts'] for row in rows]} experts in {held} MB")
            if wanted := next(sizes, 0):
                await post(server, "/scale_elastic_ep", {"expert_parallel_size": wanted})

    answer = await generate(server, prompt, count, go_on, temperature=0.8)
    if wanted:
        raise SystemExit("The stream ended before the last move. Raise --elastic-tokens.")
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for every server, after --")
    parser.add_argument("--file", type=Path, required=True, help="a text to take prompts from")
    parser.add_argument("--layouts", nargs="*", default=["pp2", "tp2", "dcp2"])
    parser.add_argument("--characters", type=int, default=1000, help="of the scored prompt")
    parser.add_argument("--tokens", type=int, default=24, help="of each answer")
    parser.add_argument("--elastic", action="store_true", help="also go from 1 to 2, 3 and 1 expert workers")
    parser.add_argument("--elastic-tokens", type=int, default=400)
    arguments = parser.parse_intermixed_args()
    model, flags, text = arguments.model, arguments.flags, arguments.file.read_text()

    with serving(model, "", flags) as server:
        report("single", single := asyncio.run(measure(server, text, arguments)), single)
        if arguments.elastic:
            expected = asyncio.run(generate(server, text[:200], arguments.elastic_tokens, temperature=0.8))
    for layout in arguments.layouts:
        with serving(model, layout, flags) as server:
            report(layout, asyncio.run(measure(server, text, arguments)), single)
    if arguments.elastic:
        print("elastic:")
        with serving(model, "ep1", [*flags, "--max-expert-parallel-size", "3"]) as server:
            answer = asyncio.run(resize_mid_stream(server, text[:200], arguments.elastic_tokens))
        print(f"  {len(answer[0])} tokens: {'bit for bit' if answer == expected else 'DIFFERENT'}")


if __name__ == "__main__":
    main()
