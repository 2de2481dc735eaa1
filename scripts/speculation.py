#!/usr/bin/env python3
"""Times servers that speculate against one that does not, on chat prompts, in interleaved rounds.

.venv/bin/python scripts/speculation.py MODEL --prompts question.jsonl --server 'NAME=FLAGS' [--streams 1 8]

Each round has a cache salt of its own, so no prefix is cached and no earlier answer can serve as a draft.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import secrets
import shlex
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import aiohttp
from launch import Json, Server, ServerError, stream
from prometheus_client.parser import text_string_to_metric_families
from ratios import describe, interval

from greenroom.cli.bench.client import ReplyError
from greenroom.cli.flags import integer

PLAIN = "off"
WARM_UP = "Explain how a lock on a canal works."
ALLOWED_LOSS = 0.03


class Answer(NamedTuple):
    token_ids: list[int]  # none from a peer
    length: int
    first_at: float
    arrivals: list[tuple[float, int]]  # each chunk's time, and the tokens so far


class Timing(NamedTuple):
    tokens: int
    seconds: float
    decoded: int  # after every stream had its first token
    decode_s: float


async def ask(session: aiohttp.ClientSession, url: str, body: Json) -> Answer:
    ids: list[int] = []
    arrivals, count = [], 0
    async for chunk in stream(session, f"{url}/v1/chat/completions", body):
        count = (chunk.get("usage") or {}).get("completion_tokens", count)
        for choice in chunk["choices"]:
            ids += choice.get("token_ids") or []
            if choice.get("token_ids") or choice["delta"].get("content") or choice.get("finish_reason"):
                arrivals.append((time.perf_counter(), len(ids) or 1))
    return Answer(ids, count, arrivals[0][0], arrivals)


async def run_round(url: str, prompts: list[str], fields: Json) -> tuple[Timing, list[list[int]]]:
    bodies = [{"messages": [{"role": "user", "content": prompt}]} | fields for prompt in prompts]
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        began = time.perf_counter()
        answers = await asyncio.gather(*(ask(session, url, body) for body in bodies))
    decoding, ended = max(each.first_at for each in answers), max(each.arrivals[-1][0] for each in answers)
    tokens = sum(each.length for each in answers)
    early = sum(max(count for at, count in each.arrivals if at <= decoding) for each in answers)
    return Timing(tokens, ended - began, tokens - early, ended - decoding), [
        each.token_ids for each in answers
    ]


def guess_counts(server: Server) -> Counter[tuple[str, str, int]]:
    counts: Counter[tuple[str, str, int]] = Counter()
    for family in text_string_to_metric_families(server.get("/metrics")):
        for sample in family.samples if family.name.startswith("greenroom:guesses_") else ():
            kind = family.name.rpartition("_")[2]
            counts[kind, sample.labels["guesser"], int(sample.labels["position"])] = int(sample.value)
    return counts


def show_steps(now: dict[str, float], before: dict[str, float], tokens: int) -> None:
    """The machine's drift hardly touches these."""
    names = (f"greenroom:{name}_total" for name in ("steps", "model_seconds", "between_steps_seconds"))
    steps, inside, between = (now[name] - before[name] for name in names)
    print(f"    {tokens / steps:.2f} tokens a step; between steps: {between / (inside + between):.1%}")


def show_acceptance(counts: Counter[tuple[str, str, int]], tokens: int) -> None:
    for guesser in sorted({guesser for _, guesser, _ in counts}):
        right = sum(count for key, count in counts.items() if key[:2] == ("accepted", guesser))
        shares = [
            f"{counts['accepted', guesser, position] / verified:.0%} of {verified}"
            for position in range(6)
            if (verified := counts["verified", guesser, position])
        ]
        print(f"    {guesser}: {right / tokens:.0%} of all tokens. By position: {', '.join(shares)}")


def measure(
    servers: dict[str, Server], urls: dict[str, str], rounds: list[list[str]], fields: Json
) -> dict[str, list[float]]:
    """Prints a line for each contender, and returns its rounds' ratios of whole speed."""
    before = {name: guess_counts(server) for name, server in servers.items()}
    totals_before = {name: server.metrics() for name, server in servers.items()}
    timings: dict[str, list[Timing]] = {name: [] for name in urls}
    for number, prompts in enumerate(rounds):
        answers, shared = {}, fields | {"seed": number}
        for name in list(urls)[:: -1 if number % 2 else 1]:
            cold = {"cache_salt": secrets.token_hex(8)} if name in servers else {"cache_prompt": False}
            timing, answers[name] = asyncio.run(run_round(urls[name], prompts, shared | cold))
            timings[name].append(timing)
        if differing := [name for name in servers if answers[name] != answers[PLAIN]]:
            raise ServerError(f"The answers of {', '.join(differing)} differ from the plain server's.")
    ratios = {}
    for name, own in timings.items():
        pairs, total = list(zip(own, timings[PLAIN], strict=True)), Timing(*map(sum, zip(*own, strict=True)))
        print(f"  {name}: {total.tokens / total.seconds:.1f} tokens/s", end="")
        print(f", {total.decoded / total.decode_s:.1f} in decode" if total.decoded else "")
        if name != PLAIN:
            ratios[name] = [a.tokens / a.seconds * b.seconds / b.tokens for a, b in pairs]
            print(f"    whole:  {describe(ratios[name], PLAIN)}")
            decodes = [
                a.decoded / a.decode_s * b.decode_s / b.decoded for a, b in pairs if a.decoded and b.decoded
            ]
            if len(decodes) > 1:
                print(f"    decode: {describe(decodes, PLAIN)}")
        if name in servers:
            show_steps(servers[name].metrics(), totals_before[name], total.tokens)
            show_acceptance(guess_counts(servers[name]) - before[name], total.tokens)
    return ratios


def plot(path: Path, record: Path) -> None:
    from matplotlib.figure import Figure

    lines: dict[str, dict[int, list[float]]] = {}
    for row in map(json.loads, record.read_text().splitlines()):
        lines.setdefault(row["label"], {}).setdefault(row["streams"], []).extend(row["ratios"])
    axes = (figure := Figure(figsize=(8, 4.2), layout="constrained")).subplots()
    for label, points in lines.items():
        streams = sorted(points)
        low, middle, high = zip(*(interval(points[count]) for count in streams), strict=True)
        (line,) = axes.plot(streams, middle, marker="o", label=label)
        axes.fill_between(streams, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.axhline(1 - ALLOWED_LOSS, color="grey", linestyle=":", label=f"{ALLOWED_LOSS:.0%} below")
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks := sorted(set().union(*lines.values())), map(str, ticks))
    axes.set(xlabel="Concurrent streams", ylabel="Tokens a second, over those with --speculative off")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def named(text: str) -> tuple[str, str]:
    name, is_named, value = text.partition("=")
    if not is_named or name in ("", PLAIN):
        raise argparse.ArgumentTypeError(f"needs a name other than {PLAIN!r}, and then '='")
    return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model")
    add("--prompts", type=Path, required=True, help="JSONL with `turns`, as MT-Bench has. The first is used")
    add("--flags", default="", help="for every server")
    add("--server", type=named, action="append", default=[], metavar="NAME=FLAGS")
    add("--peer", type=named, action="append", default=[], metavar="NAME=URL", help="a running llama-server")
    add("--streams", type=integer(1), nargs="+", default=[1])
    add("--temperature", type=float, nargs="+", default=[0.0])
    add("--tokens", type=integer(2), default=128, help="the most in an answer (default: %(default)s)")
    add("--answers", type=integer(2), default=16, help="for each load (default: %(default)s)")
    add("--rounds", type=integer(2), default=4, help="the least for each load (default: %(default)s)")
    add("--record", type=Path, help="a JSONL file to add the ratios to")
    add("--plot", type=Path, help="an SVG file, of all that --record holds")
    arguments = parser.parse_args()
    if arguments.plot and not arguments.record:
        parser.error("--plot needs --record")
    return arguments


def shuffled_prompts(path: Path) -> list[str]:
    """Categories take turns, so that a short run has them all."""
    rows, seen = list(map(json.loads, path.read_text().splitlines())), Counter[str]()
    random.Random(0).shuffle(rows)
    ranked = []
    for row in rows:
        ranked.append((seen[category := row.get("category", "")], row["turns"][0]))
        seen[category] += 1
    return [prompt for _, prompt in sorted(ranked, key=lambda pair: pair[0])]


def main() -> None:
    arguments = parse_arguments()
    prompts, servers = shuffled_prompts(arguments.prompts), {}
    with tempfile.TemporaryDirectory(prefix="gr-", dir="/tmp") as folder, contextlib.ExitStack() as stack:
        for number, (name, flags) in enumerate([(PLAIN, "--speculative off"), *arguments.server]):
            command = ["serve", arguments.model, "--port", "0", *shlex.split(f"{arguments.flags} {flags}")]
            servers[name] = stack.enter_context(Server(command, Path(folder, f"{number}.log"), Path(folder)))
            servers[name].wait_healthy()
        urls = {name: server.url for name, server in servers.items()} | dict(arguments.peer)
        for url in urls.values():
            asyncio.run(run_round(url, [WARM_UP], {"max_tokens": 48, "temperature": 0}))
        for temperature, streams in itertools.product(arguments.temperature, arguments.streams):
            count, supply = max(arguments.rounds, arguments.answers // streams), itertools.cycle(prompts)
            rounds = [list(itertools.islice(supply, streams)) for _ in range(count)]
            print(f"{streams} at once, temperature {temperature:g}:")
            # A peer's defaults would cut the distribution short, which makes it easier to guess.
            fields = {
                "max_tokens": arguments.tokens,
                "temperature": temperature,
                "top_k": 0,
                "top_p": 1,
                "min_p": 0,
            }
            for name, ratios in measure(servers, urls, rounds, fields).items():
                if arguments.record:
                    with arguments.record.open("a") as record:
                        row = {
                            "label": f"{name}, temperature {temperature:g}",
                            "streams": streams,
                            "ratios": ratios,
                        }
                        print(json.dumps(row), file=record)
            sys.stdout.flush()
    if arguments.plot:
        plot(arguments.plot, arguments.record)


if __name__ == "__main__":
    try:
        main()
    except (ServerError, ReplyError, OSError, aiohttp.ClientError) as error:
        sys.exit(f"error: {error}")
