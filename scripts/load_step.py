"""A load step on a real server with a planner. Prints a timeline.

Exits with status 1 unless an engine was added and later stopped, with no request failing.

    python scripts/load_step.py [MODEL]
"""

import argparse
import asyncio
import itertools
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
from launch import SMOL, Json, Server, stream

from greenroom.cli.bench.client import ReplyError

_TOPOLOGY = """
[engines.e]
max_replicas = 2

[planner]
interval_s = 2
scale_down_after_s = 6
"""
_ROW_S = 2.0


@dataclass
class Load:
    clients: int = 0
    tokens: int = 0
    answered: int = 0
    failures: list[str] = field(default_factory=list)


async def client(number: int, session: aiohttp.ClientSession, url: str, load: Load, most: int) -> None:
    """Sends one request after another while it is among the `load.clients`, and ends when there are none."""
    for turn in itertools.count():
        while number >= load.clients > 0:
            await asyncio.sleep(0.05)
        if not load.clients:
            return
        seed = turn * most + number
        body = {
            "prompt": f"Story {seed}. Once upon a time",
            "max_tokens": 48,
            "ignore_eos": True,
            "seed": seed,
        }
        try:
            async for chunk in stream(session, f"{url}/v1/completions", body):
                load.tokens += sum(len(choice.get("token_ids") or ()) for choice in chunk["choices"])
            load.answered += 1
        except (ReplyError, aiohttp.ClientError) as error:
            load.failures.append(str(error))
            await asyncio.sleep(0.5)


async def run(server: Server, arguments: argparse.Namespace) -> bool:
    load, began, changes = Load(clients=1), time.monotonic(), [""]

    async def row() -> Json:
        tokens, since = load.tokens, time.monotonic()
        await asyncio.sleep(_ROW_S)
        view: Json = await asyncio.to_thread(server.get, "/admin/engines")
        pool, now = (view.get("pools") or [{}])[0], time.monotonic()
        times = [f"{1000 * pool[key]:7.0f}" if pool.get(key) else f"{'-':>7}" for key in ("ttft_s", "itl_s")]
        engines = ", ".join(
            f"{each['name']} {each['state']} ({each['sequences']})" for each in view["engines"]
        )
        speed = (load.tokens - tokens) / (now - since)
        print(f"{now - began:4.0f} {load.clients:7} {speed:8.0f}", *times, "", engines)
        if pool.get("last_change", "") != changes[-1]:
            changes.append(pool.get("last_change", ""))
            print(f"     planner: {changes[-1]}")
        return {each["name"]: each for each in view["engines"]}

    print("   s clients tokens/s TTFT ms  ITL ms  engines (sequences)")
    async with aiohttp.ClientSession() as session:
        most = arguments.clients
        clients = asyncio.gather(*(client(number, session, server.url, load, most) for number in range(most)))
        for load.clients, seconds in ((1, 8.0), (most, arguments.seconds), (1, 30.0)):
            for _ in range(round(seconds / _ROW_S)):
                added = (await row()).get("e-2", {})
                if is_stopped := added.get("state") == "standby" and load.clients == 1:
                    break
        load.clients = 0
        await clients
    replays = server.metrics()["greenroom:replays_total"]
    print(f"{load.answered} requests answered, {added.get('placed', 0)} of them by the added engine.")
    print(f"{len(load.failures)} failed, and {replays:.0f} were replayed.", *load.failures[:3])
    return bool(is_stopped and added["placed"] and not load.failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--clients", type=int, default=24, help="during the step (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=24.0, help="of the step (default: %(default)s)")
    parser.add_argument("--itl-target", default="0.05", help="in seconds (default: %(default)s)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gr-") as name:
        (topology := Path(name) / "pool.toml").write_text(_TOPOLOGY)
        flags = ["--topology", topology, "--itl-target", arguments.itl_target, "--kv-cache-size", "512MB"]
        with Server(
            ["serve", arguments.model, "--port", 0, *flags], Path(name) / "server.log", Path(name)
        ) as server:
            server.wait_healthy()
            sys.exit(0 if asyncio.run(run(server, arguments)) else 1)


if __name__ == "__main__":
    main()
