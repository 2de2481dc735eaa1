"""Measures what a real server adds: on a request's way in, between the model's steps, and beside them."""

import asyncio
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from greenroom.cli.bench.client import Target, open_session, send_all
from greenroom.cli.bench.workloads import Request, Synthetic
from greenroom.cli.simulate.costs import Front
from greenroom.spec.errors import SetupError

_PATIENCE_S = 600
_MANY_STREAMS = 16
_NAME = "model"


class Limits(NamedTuple):
    vocab_size: int
    context: int
    slots: int
    step_s: float  # of one stream
    seconds: float  # for each of the four loads, roughly


class Overheads(NamedTuple):
    front: Front
    gap_s: float
    gap_sequence_s: float


class _Totals(NamedTuple):
    wall_s: float
    cpu_s: float  # of the front host and this client
    steps: float
    tokens: float
    model_s: float
    between_s: float


def measure_overheads(arguments: list[str], limits: Limits) -> Overheads:
    """`arguments` are those of `greenroom serve`. It has one engine, and listens on loopback."""
    with _serving(arguments) as url:
        return uvloop.run(_measure(url, limits))


@contextlib.contextmanager
def _serving(arguments: list[str]) -> Iterator[str]:
    own = ["--port", "0", "--speculative", "off", "--served-model-name", _NAME]
    command = [sys.executable, "-P", "-m", "greenroom.cli", "serve", *own, *arguments]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:  # it has its own deadline for starting
                if found := re.search(rb"Serving .* at (http://[^\s,]+:\d+)", Path(log.name).read_bytes()):
                    yield found[1].decode()
                    return
                time.sleep(0.05)
            tail = Path(log.name).read_text(errors="replace")[-1000:]
            raise SetupError("The server that was to be measured did not start.", tail)
        finally:
            server.terminate()


async def _measure(url: str, limits: Limits) -> Overheads:
    target = Target(
        base_url=f"{url}/v1",
        model=_NAME,
        headers={},
        timeout=_PATIENCE_S,
        chat=False,
        seed=0,
        token_ids=range(limits.vocab_size),
        extra_body={},
    )
    async with open_session({}, _PATIENCE_S) as session:
        async with session.get(f"{url}/admin/actors") as response:
            pids = {actor["pid"] for actor in await response.json() if actor["kind"] == "gateway"}

        async def load(length: int, answer: int, count: int, at_once: int) -> _Totals:
            """Its prompts are all alike, so that little but the server's own time is in them."""
            requests = [Request(Synthetic((("probe", length),)), answer)] * count
            before = await _totals(session, url, pids)
            outcomes = await send_all(target, requests, at_once)
            if error := next((each.error for each in outcomes if each.error), None):
                raise SetupError("A request to the server that was being measured failed.", error)
            after = await _totals(session, url, pids)
            change = _Totals(*(late - early for late, early in zip(after, before, strict=True)))
            return change._replace(wall_s=sum(each.arrivals[0] - each.sent for each in outcomes))

        steps = max(4, min(1000, round(limits.seconds / limits.step_s)))
        long, count, streams = (
            max(2, limits.context // 4),
            max(2, steps // 4),
            min(_MANY_STREAMS, limits.slots),
        )
        await load(long, 1, 1, 1)
        short_s, long_s = [
            (each.wall_s - each.model_s) / count
            for each in (await load(1, 1, count, 1), await load(long, 1, count, 1))
        ]
        answer = min(steps, limits.context - 1)
        one, many = await load(1, answer, 1, 1), await load(1, max(2, answer // 2), streams, streams)

    def line(field: str) -> tuple[float, float]:
        """For a step, and for each of its tokens."""
        few_s, many_s = (getattr(each, field) / each.steps for each in (one, many))
        slope = max(0.0, many_s - few_s) / max(1.0, many.tokens / many.steps - 1)
        return max(0.0, few_s - slope), slope

    way_in = max(0.0, short_s), max(0.0, long_s - short_s) / long
    return Overheads(Front(*way_in, *line("cpu_s")), *line("between_s"))


async def _totals(session: aiohttp.ClientSession, url: str, pids: set[int]) -> _Totals:
    await asyncio.sleep(0.02)  # an engine's last counts may follow its last token
    cpu_s = time.process_time() + sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
    async with session.get(f"{url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    names = (
        "greenroom:steps",
        "vllm:generation_tokens",
        "greenroom:model_seconds",
        "greenroom:between_steps_seconds",
    )
    return _Totals(0.0, cpu_s, *(values.get(f"{name}_total", 0.0) for name in names))
