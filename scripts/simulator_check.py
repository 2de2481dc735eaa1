#!/usr/bin/env python3
"""Checks the simulator against a real server with two engines of one core each. It takes about 4 minutes.

    .venv/bin/python scripts/simulator_check.py TRACE.jsonl

`greenroom simulate fit` measures the costs, and never sees the trace. Then `greenroom bench` and
`greenroom simulate run` get the same files: two stretches of a Mooncake trace, shrunk to suit a CPU.
One comes at a pace that the engines can keep. The other comes all at once, so that it tests throughput.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from launch import GREENROOM, SMOL, Json, Server, ServerError

from greenroom.actors.router.slack import WINDOW_S
from greenroom.actors.topologies import find_topology
from greenroom.cli.hub import find_checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import allowed_cpus
from greenroom.spec.text_files import read_text

TARGET = 0.15
LOADING = ("--quantization", "q8_0", "--threads", 1, "--kv-cache-size", "512MB")
LENGTH_SCALE = 1 / 32  # a hash id is then one block of 16 tokens
LONGER_ANSWERS = 4  # or they would shrink to about ten tokens, and decoding would hardly be tested


class Stretch(NamedTuple):
    name: str
    requests: int
    speed: float


STRETCHES = (Stretch("paced", 100, 0.5), Stretch("all at once", 80, 1e6))


def greenroom(*arguments: object) -> str:
    done = subprocess.run([*GREENROOM, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SetupError(f"greenroom {arguments[0]} failed:", done.stderr[-2000:])
    return done.stdout


def write_stretch(lines: list[str], path: Path) -> None:
    requests = [json.loads(line) for line in lines]
    longer = (each | {"output_length": each["output_length"] * LONGER_ANSWERS} for each in requests)
    path.write_text("".join(json.dumps(each) + "\n" for each in longer))


def write_topology(layout: str, path: Path) -> None:
    if len(cpus := sorted(allowed_cpus())) < 2:
        raise SetupError("This process may use only one core.", "Run it where it has one for each engine.")
    engines = zip(find_topology(layout).engines.items(), (cpus[0], cpus[-1]), strict=True)
    path.write_text(
        "".join(
            f'[engines.{name}]\nrole = "{engine.role}"\n[hosts.{name}]\ncores = [{core}]\n'
            for (name, engine), core in engines
        )
    )


def figures(summary: Json) -> dict[str, float]:
    """The first three are held to the target. Single percentiles of so few requests are much less steady."""
    latency = summary["latency_ms"]
    points = [(name, "mean") for name in ("ttft", "itl")]
    points += [(name, point) for name in ("ttft", "itl") for point in ("p50", "p90", "p99")]
    return {
        "Output tokens/s": summary["output_tokens_per_s"],
        **{f"{name.upper()} {point}, ms": latency[name][point] for name, point in points},
        "Cached tokens": summary["cached_tokens"],
    }


def compare(title: str, real: dict[str, float], simulated: dict[str, float]) -> list[float]:
    print(f"\n{title}\n\n| | Real | Simulated | Error |\n|---|--:|--:|--:|")
    errors = [simulated[name] / value - 1 if value else 0.0 for name, value in real.items()]
    for (name, value), error in zip(real.items(), errors, strict=True):
        print(f"| {name} | {value:,.1f} | {simulated[name]:,.1f} | {error:+.1%} |", flush=True)
    return errors[:3]


def check(args: argparse.Namespace, folder: Path) -> float:
    """Returns the largest error."""
    costs, topology, trace, result = (folder / name for name in ("c.toml", "t.toml", "trace.jsonl", "r.json"))
    lines = [line for line in read_text(args.trace).split("\n") if line.strip()][args.skip :]
    counts = [max(2, round(each.requests * args.share)) for each in STRETCHES]
    if len(lines) < sum(counts):
        raise SetupError(f"{args.trace} has too few requests.", f"It needs {args.skip + sum(counts)}.")
    write_topology(args.topology, topology)
    print(
        greenroom(
            "simulate",
            "fit",
            args.model,
            *LOADING,
            "--engines",
            2,
            "--seconds",
            60 * args.share,
            "--output",
            costs,
        )
    )
    print(costs.read_text(), flush=True)

    errors = []
    token_ids = ("--token-ids", 100, min(20_000, find_checkpoint(args.model).config.vocab_size))
    serve = ("serve", args.model, *LOADING, "--speculative", "off", "--topology", topology, "--port", 0)
    with Server(serve, folder / "server.log", folder) as server:
        server.wait_healthy()
        bench = ("bench", f"{server.url}/v1", *token_ids)
        greenroom(*bench, "--requests", 4, "--concurrency", 4, "--output-len", 8)  # to warm up
        for seed, (stretch, count) in enumerate(zip(STRETCHES, counts, strict=True), 1):
            write_stretch(lines[:count], trace)
            del lines[:count]
            shape = ("--length-scale", LENGTH_SCALE, "--speed", stretch.speed, "--json", result)
            # A simulation starts with no history, and the router weighs handoffs by recent latencies.
            time.sleep(WINDOW_S * min(1.0, args.share))
            before = server.metrics()["greenroom:model_seconds_total"]
            greenroom(*bench, "--workload", "mooncake", "--file", trace, "--seed", seed, *shape)
            real = figures(json.loads(result.read_text()))
            real["Engines busy, s"] = server.metrics()["greenroom:model_seconds_total"] - before
            greenroom("simulate", "run", trace, "--costs", costs, "--topology", topology, *shape)
            summary = json.loads(result.read_text())
            busy = sum(pool["count"] * pool["busy"] for pool in summary["engines"].values())
            simulated = figures(summary) | {"Engines busy, s": busy * summary["duration_s"]}
            errors += compare(f"{count} requests, {stretch.name}, on {args.topology}", real, simulated)
    return max(map(abs, errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path, metavar="TRACE")
    parser.add_argument("--model", default=SMOL, help="default: %(default)s")
    parser.add_argument("--topology", choices=("replicas", "pd"), default="replicas")
    parser.add_argument("--skip", type=int, default=0, metavar="N", help="the trace's first lines")
    parser.add_argument(
        "--share", type=float, default=1.0, metavar="X", help="of the usual time and requests"
    )
    args = parser.parse_args()
    if args.skip < 0 or not 0 < args.share < 100:
        parser.error("--skip must be 0 or more, and --share between 0 and 100")
    try:
        with tempfile.TemporaryDirectory(prefix="sim-") as folder:
            worst = check(args, Path(folder))
    except (SetupError, ServerError) as error:
        sys.exit(f"error: {error}")
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: cannot use {args.trace} as a trace: {error!r}")
    outcome = "within" if worst <= TARGET else "NOT within"
    print(f"\nThe largest error in throughput, mean TTFT or mean ITL is {worst:.1%}: {outcome} {TARGET:.0%}.")


if __name__ == "__main__":
    main()
