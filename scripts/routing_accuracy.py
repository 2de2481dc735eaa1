"""Measures how well a topology's `auto` tells maths, code and chat apart, and the latency that it adds.

    python scripts/routing_accuracy.py DATA

DATA has gsm8k/test.jsonl, humaneval/HumanEval.jsonl.gz and mt-bench/question.jsonl. The topology's decisions
must be named `maths` and `code`. All else counts as chat. Only its [auto] tables and its encoder are used as
they are: SmolLM2-135M stands in for each other model, since no answer is read.
"""

import argparse
import asyncio
import gzip
import json
import random
import statistics
import sys
import tempfile
import time
import tomllib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import aiohttp
from launch import SMOL, Json, Server, ServerError

KINDS = ("maths", "code", "chat")
_MT_BENCH_KINDS = {"math": "maths", "coding": "code"}


class Sample(NamedTuple):
    source: str
    kind: str
    text: str


def read_samples(data: Path) -> dict[str, list[Sample]]:
    def rows(name: str) -> list[Json]:
        raw = (data / name).read_bytes()
        return [
            json.loads(line) for line in (gzip.decompress(raw) if name.endswith(".gz") else raw).splitlines()
        ]

    samples = [Sample("GSM8K", "maths", row["question"]) for row in rows("gsm8k/test.jsonl")]
    samples += (Sample("HumanEval", "code", row["prompt"]) for row in rows("humaneval/HumanEval.jsonl.gz"))
    for row in rows("mt-bench/question.jsonl"):
        category = row["category"] if row["category"] in _MT_BENCH_KINDS else "other"
        samples.append(Sample(f"MT-bench {category}", _MT_BENCH_KINDS.get(category, "chat"), row["turns"][0]))
    return {
        source: [s for s in samples if s.source == source] for source in sorted({s.source for s in samples})
    }


def with_stand_ins(topology: Path) -> str:
    def toml(value: object) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {toml(each)}" for key, each in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)

    tables = tomllib.loads(topology.read_text())
    auto, models = tables.get("auto", {}), tables.get("models", {})
    if not auto.get("decisions", {}).keys() >= {"maths", "code"}:
        sys.exit(f"{topology} needs [auto.decisions.maths] and [auto.decisions.code].")
    encoders = {name: table for name, table in models.items() if name == auto.get("encoder")}
    names = list({auto["default"], *(decision["model"] for decision in auto["decisions"].values())})
    stand_in = {"path": SMOL, "quantization": "q8_0", "served_model_name": names}
    return f"models = {toml(encoders | {'stand-in': stand_in})}\nauto = {toml(auto)}\n"


async def post(session: aiohttp.ClientSession, path: str, body: Json) -> tuple[Json, float]:
    began = time.perf_counter()
    async with session.post(path, json=body) as response:
        reply = await response.json()
    if response.status != 200:
        raise ServerError(str(reply))
    return reply, 1000 * (time.perf_counter() - began)


async def measure(
    url: str, samples: list[Sample], num_timed: int
) -> tuple[list[Json], list[tuple[float, bool]]]:
    """Each sample's `routing`, and for some the added milliseconds and whether the encoder was asked."""
    routes: list[Json] = []
    added: list[tuple[float, bool]] = []
    timed = set(random.Random(0).sample(range(len(samples)), min(num_timed, len(samples))))
    async with aiohttp.ClientSession(url) as session:

        async def ask(model: str, text: str) -> tuple[Json, float]:
            body = {
                "model": model,
                "messages": [{"role": "user", "content": text}],
                "max_tokens": 1,
                "seed": 0,
            }
            return await post(session, "/v1/chat/completions", body)

        await ask("auto", "Hello")  # until the examples have been embedded
        for index, sample in enumerate(samples):
            routing = (await ask("auto", sample.text))[0]["routing"]
            if None in routing["signals"].values():
                raise ServerError("The encoder failed, or was too slow.")
            routes.append(routing)
            if index in timed:  # the prompt is cached by now, for both alike
                order = ["auto", routing["model"]][:: 1 if len(added) % 2 else -1]
                times = {model: (await ask(model, sample.text))[1] for model in order}
                embedded = any(isinstance(value, float) for value in routing["signals"].values())
                added.append((times["auto"] - times[routing["model"]], embedded))
    return routes, added


def report(samples: list[Sample], routes: list[Json], added: list[tuple[float, bool]]) -> None:
    picks = [route["decision"] if route["decision"] in KINDS else "chat" for route in routes]
    counts = Counter((sample.source, pick) for sample, pick in zip(samples, picks, strict=True))
    print("| Prompts | Wanted | To maths | To code | To chat | Right |\n|---|---|---|---|---|---|")
    for source, kind in dict.fromkeys(sample[:2] for sample in samples):
        row = [counts[source, each] for each in KINDS]
        print(f"| {source} | {kind} | {' | '.join(map(str, row))} | {counts[source, kind] / sum(row):.1%} |")
    right = [(sample.kind, sample.kind == pick) for sample, pick in zip(samples, picks, strict=True)]
    balanced = statistics.mean(statistics.mean(ok for kind, ok in right if kind == each) for each in KINDS)
    print(f"\nRight: {statistics.mean(ok for _, ok in right):.1%} of {len(right)} prompts.", end=" ")
    print(f"With the three kinds weighted alike: {balanced:.1%}.\n")
    print("| Added to naming the model | Pairs | Median, ms | 90th percentile, ms |\n|---|---|---|---|")
    for name, wanted in (("All", (True, False)), ("With the encoder", (True,)), ("Without it", (False,))):
        if times := sorted(ms for ms, embedded in added if embedded in wanted):
            median, high = statistics.median(times), times[len(times) * 9 // 10]
            print(f"| {name} | {len(times)} | {median:.1f} | {high:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--topology", type=Path, default=Path(__file__).parents[1] / "examples/auto.toml")
    parser.add_argument("--most", type=int, default=400, help="prompts of each source (default: %(default)s)")
    parser.add_argument("--timed", type=int, default=300, help="prompts to time (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.most < 1 or arguments.timed < 0:
        parser.error("--most must be at least 1, and --timed at least 0")
    try:
        sources = read_samples(arguments.data).values()
        samples = [
            s for each in sources for s in random.Random(0).sample(each, min(arguments.most, len(each)))
        ]
        with tempfile.TemporaryDirectory() as name:
            (topology := Path(name, "auto.toml")).write_text(with_stand_ins(arguments.topology))
            with Server(
                ["serve", "--topology", topology, "--port", 0], Path(name, "log"), Path(name)
            ) as server:
                server.wait_healthy()
                report(samples, *asyncio.run(measure(server.url, samples, arguments.timed)))
    except (OSError, ServerError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
