#!/usr/bin/env python3
"""Measures what a server costs besides its model: start-up, idling, and the time between steps.

.venv/bin/python scripts/overhead.py MODEL [serve's flags]
"""

import asyncio
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

BATCH = 16
ROUNDS = 5
IDLE_S = 10


async def stream(http: aiohttp.ClientSession, prompt: str, tokens: int) -> None:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": True,
    }
    async with http.post("/v1/chat/completions", json=body) as response:
        async for _ in response.content.iter_any():
            pass


async def read_metrics(http: aiohttp.ClientSession) -> dict[str, float]:
    async with http.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {sample.name: sample.value for family in families for sample in family.samples}


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """From the kernel's nanosecond count for each thread: the usual count is too coarse for this."""
    stats = (path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in stats) / 1e9


async def wait_for_first_token(http: aiohttp.ClientSession, server: psutil.Popen) -> None:
    while server.poll() is None:
        try:
            return await stream(http, "Hello", 1)
        except aiohttp.ClientError:
            await asyncio.sleep(0.02)
    sys.exit("The server did not start.")


async def measure_steps(http: aiohttp.ClientSession, front: list[psutil.Process]) -> list[float]:
    """Milliseconds a step, over a window in which all the streams are decoding."""
    streams = [asyncio.create_task(stream(http, f"Tell story {n}.", 1000)) for n in range(BATCH)]

    async def sample() -> tuple[float, float, float, float]:
        metrics = await read_metrics(http)
        assert metrics["vllm:num_requests_running"] == BATCH, "the window must lie inside the streams"
        counts = (
            metrics[f"greenroom:{name}_total"] for name in ("steps", "model_seconds", "between_steps_seconds")
        )
        return next(counts), next(counts), next(counts), cpu_seconds(front)

    begun = (await read_metrics(http))["vllm:generation_tokens_total"]
    while (await read_metrics(http))["vllm:generation_tokens_total"] < begun + 10 * BATCH:
        await asyncio.sleep(0.2)
    before = await sample()
    await asyncio.sleep(5)
    steps, *seconds = (late - early for late, early in zip(await sample(), before, strict=True))
    for task in streams:
        task.cancel()
    await asyncio.wait(streams)
    return [1000 * value / steps for value in seconds]


async def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run = str(Path(__file__).with_name("run"))
    subprocess.run([run, "--version"], check=True)  # any rebuild happens here, untimed
    command = [run, "serve", *sys.argv[1:], "--port", str(port)]
    began = time.perf_counter()
    server = psutil.Popen(command, stderr=subprocess.DEVNULL)
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as http:
            await wait_for_first_token(http, server)
            print(f"first token: {time.perf_counter() - began:.2f} s after the command")

            processes = [server, *server.children(recursive=True)]
            async with http.get("/admin/actors") as response:
                worker = next(actor["pid"] for actor in await response.json() if actor["kind"] == "worker")
            front = [process for process in processes if process.pid != worker]
            rounds = [await measure_steps(http, front) for _ in range(ROUNDS)]
            names = ("model step", "between model steps", "CPU of the other processes, beside the step")
            for name, values in zip(names, zip(*rounds, strict=True), strict=True):
                spread = f"{min(values):.3f} to {max(values):.3f}"
                print(f"{name}: {statistics.median(values):.3f} ms a step at batch {BATCH} ({spread})")

            await asyncio.sleep(1)
            before = cpu_seconds(processes)
            await asyncio.sleep(IDLE_S)
            print(f"idle: {(cpu_seconds(processes) - before) / IDLE_S:.2%} of a core")
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    asyncio.run(main())
