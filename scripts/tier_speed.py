#!/usr/bin/env python3
"""Measures what the KV tiers gain and cost, in real servers over HTTP.

.venv/bin/python scripts/tier_speed.py restart|remote|turns|overhead MODEL [options] [serve's flags]
"""

import argparse
import contextlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ratios import describe

from greenroom.cli.hub import find_checkpoint
from greenroom.kv.sizing import kv_bytes_per_token

PROMPT, ROUNDS = 2000, 3
CONVERSATIONS, TURNS, OPENING, RESULT, ANSWER = (
    6,
    8,
    1000,
    64,
    16,
)  # agents, whose turns bring a tool's result
PAIRS, FRESH_PROMPT = 16, 400
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def tokens(count: int) -> list[int]:
    return random.choices(range(100, 20_000), k=count)


@contextlib.contextmanager
def serving(*arguments: object) -> Iterator[str]:
    command = [sys.executable, "-P", "-m", "greenroom.cli", "serve", *map(str, arguments), "--port", "0"]
    with tempfile.NamedTemporaryFile("r") as log, Path(log.name).open("w") as writer:
        server = subprocess.Popen(command, stderr=writer)
        try:
            while not (found := re.search(r"Serving .* at (http://\S+:\d+)", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(log.read())
                time.sleep(0.05)
            time.sleep(1)
            yield found[1]
        finally:
            server.terminate()
            server.wait()


def complete(url: str, prompt: list[int], max_tokens: int) -> tuple[float, int, dict[str, Any]]:
    """Seconds, cached tokens, and the answer."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "seed": 0, "ignore_eos": True}
    data = json.dumps(body | {"logprobs": 5, "return_token_ids": True}).encode()
    began = time.perf_counter()
    with _HTTP.open(
        urllib.request.Request(f"{url}/v1/completions", data, {"Content-Type": "application/json"})
    ) as response:
        reply = json.load(response)
    return (
        time.perf_counter() - began,
        reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        reply["choices"][0],
    )


def forget_pages(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(flags: list[str], tier: list[object], uncached: Path | None = None) -> None:
    """Each request is the very first of a new server."""
    ratios: dict[str, list[float]] = {}
    for _ in range(ROUNDS):
        prompt = tokens(PROMPT)
        with serving(*flags, *tier) as url:
            cold_s, _, first = complete(url, prompt, 1)
            longer = complete(url, prompt, ANSWER)[2]
        for case in ("a new server", *(["a new server, empty page cache"] if uncached else [])):
            if uncached and case != "a new server":
                forget_pages(uncached)
            with serving(*flags, *tier) as url:
                warm_s, cached, again = complete(url, prompt, 1)
                same = again == first and complete(url, prompt, ANSWER)[2] == longer
            ratios.setdefault(case, []).append(cold_s / warm_s)
            print(f"cold {cold_s:.2f} s; {case} {warm_s:.3f} s, {cached} tokens cached, identical: {same}")
    for case, own in ratios.items():
        print(f"{case}: {statistics.median(own):.0f}x sooner ({min(own):.0f} to {max(own):.0f})")


def turns(flags: list[str], tier: list[object]) -> None:
    working_set = CONVERSATIONS * (OPENING + TURNS * (RESULT + ANSWER))
    pool = working_set // 4 * kv_bytes_per_token(find_checkpoint(flags[0]).config, "float16")
    scripts = [
        [tokens(OPENING + RESULT), *(tokens(RESULT) for _ in range(TURNS - 1))] for _ in range(CONVERSATIONS)
    ]
    runs = []
    for name, more in (("off", []), ("on", tier)):
        histories: list[list[int]] = [[] for _ in scripts]
        with serving(*flags, *more, "--kv-cache-size", pool) as url:
            began, cached, asked = time.perf_counter(), 0, 0
            for turn in range(TURNS):
                for history, script in zip(histories, scripts, strict=True):
                    history += script[turn]
                    _, hits, answer = complete(url, history, ANSWER)
                    cached, asked = cached + hits, asked + len(history)
                    history += answer["token_ids"]
            runs.append((time.perf_counter() - began, histories))
        print(f"tiers {name}: {runs[-1][0]:.1f} s, {cached / asked:.0%} of prompt tokens cached")
    print(f"{runs[0][0] / runs[1][0]:.1f}x as fast, identical: {runs[0][1] == runs[1][1]}")


def overhead(flags: list[str], tier: list[object], answer: int) -> None:
    """Two servers take turns at the same new prompts, from two clients. Writes end within the pauses."""
    small_pool = ["--kv-cache-size", "200MB", "--speculative", "off"]  # drafts would only add noise
    with (
        serving(*flags, *small_pool) as off,
        serving(*flags, *small_pool, *tier) as on,
        ThreadPoolExecutor(2) as clients,
    ):
        ratios = []
        for pair in range(-1, PAIRS):
            prompts, seconds = [tokens(FRESH_PROMPT) for _ in range(4)], {}
            for url in (off, on)[:: 1 if pair % 2 else -1]:
                began = time.perf_counter()
                list(clients.map(complete, [url] * len(prompts), prompts, [answer] * len(prompts)))
                seconds[url] = time.perf_counter() - began
                time.sleep(0.2)
            ratios.append(seconds[off] / seconds[on])
    print(describe(ratios[1:], "the speed without tiers"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("measure", choices=["restart", "remote", "turns", "overhead"])
    parser.add_argument("model")
    parser.add_argument("--url", help="of a Valkey server, for `remote`")
    parser.add_argument("--answer", type=int, default=ANSWER, help="its tokens, for `overhead`")
    arguments, more = parser.parse_known_args()
    if (arguments.measure == "remote") != bool(arguments.url):
        parser.error("--url goes with `remote`")
    flags = [arguments.model, *more]
    with tempfile.TemporaryDirectory() as folder:
        disk: list[object] = ["--kv-disk-dir", folder]
        if arguments.measure == "restart":
            first_token(flags, disk, uncached=Path(folder))
        elif arguments.measure == "remote":
            first_token(flags, ["--kv-remote", arguments.url])
        elif arguments.measure == "turns":
            turns(flags, [*disk, "--kv-ram-size", "1GB"])
        else:
            overhead(flags, [*disk, "--kv-ram-size", "1GB"], arguments.answer)


if __name__ == "__main__":
    main()
