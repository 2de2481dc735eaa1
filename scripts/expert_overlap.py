#!/usr/bin/env python3
"""Measures what two micro-batches gain over one, with attention on one core and the experts on another.

.venv/bin/python scripts/expert_overlap.py MODEL [--pairs 8] [--context 1] [-- FLAGS...]
"""

import argparse
import asyncio
import random
import statistics
import time

from launch import Server
from layouts import post, serving
from ratios import describe

STREAMS = (4, 16, 64)
DECODED = 8  # tokens of each stream
PROMPTS = (32, 128, 512)


def seconds(server: Server, prompts: list[list[int]], count: int, seed: int) -> float:
    body = {"prompt": prompts, "max_tokens": count, "ignore_eos": True, "seed": seed}
    began = time.perf_counter()
    asyncio.run(post(server, "/v1/completions", body))
    return time.perf_counter() - began


def compare(name: str, servers: list[Server], loads: list[list[list[int]]], count: int, tokens: int) -> None:
    times: dict[Server, list[float]] = {server: [] for server in servers}
    for pair, prompts in enumerate(loads):
        for server in servers[:: 1 if pair % 2 else -1]:
            times[server].append(seconds(server, prompts, count, pair))
    whole, halved = (own[1:] for own in times.values())  # the first pair warms up
    ratios = [one / two for one, two in zip(whole, halved, strict=True)]
    baseline = f"{tokens / statistics.median(whole):.0f} tokens/s"
    print(f"{name}: {describe(ratios, baseline)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for both servers, after --")
    parser.add_argument("--pairs", type=int, default=8, help="at least 2")
    parser.add_argument("--context", type=int, default=1, help="tokens of the prompt that streams share")
    arguments = parser.parse_intermixed_args()
    rng, rounds, flags = random.Random(0), range(1 + arguments.pairs), ["--threads", "1", *arguments.flags]

    def tokens(count: int) -> list[int]:
        return rng.choices(range(100, 20_000), k=count)

    with (
        serving(arguments.model, "ep1", [*flags, "--expert-overlap-rows", "0"]) as whole,
        serving(arguments.model, "ep1", [*flags, "--expert-overlap-rows", "2"]) as halved,
    ):
        shared = tokens(arguments.context - 1)
        for streams in STREAMS:
            loads = [[shared + tokens(1) for _ in range(streams)] for _ in rounds]
            compare(f"{streams} streams", [whole, halved], loads, DECODED, streams * DECODED)
        for length in PROMPTS:
            compare(f"A prompt of {length}", [whole, halved], [[tokens(length)] for _ in rounds], 1, length)


if __name__ == "__main__":
    main()
