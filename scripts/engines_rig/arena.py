"""The servers that contend, the rounds in which they take turns, and the tables of what was seen."""

import asyncio
import contextlib
import itertools
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from launch import PATIENCE_S, Server, stream
from ratios import describe

from greenroom.actors.topologies import SHIPPED
from greenroom.cli.bench.client import open_session
from greenroom.cli.bench.report import Outcome
from greenroom.cli.bench.workloads import Synthetic
from greenroom.cli.hub import find_checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import allowed_cpus

# Answers to random prompts repeat themselves, so drafts would be right far more often than in real use.
_FLAGS = ("--speculative", "off", "--threads", 1, "--kv-cache-size", "512MB", "--no-access-log", "--port", 0)
_COUNTERS = ("computed_tokens", "transferred_tokens", "disaggregated")
_REPORT_LAG_S = 0.3  # an engine's last counts may follow its last token


@dataclass
class Run:
    """One contender's turn at one workload."""

    session: aiohttp.ClientSession
    url: str
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)  # by kind of request
    counts: dict[str, float] = field(default_factory=dict)
    began: float = field(default_factory=time.perf_counter)
    seconds: float = 0.0

    def now(self) -> float:
        return time.perf_counter() - self.began

    async def complete(self, kind: str, prompt: list[int], max_tokens: int) -> list[int]:
        """Returns the answer. If it is cancelled, what had arrived still counts."""
        outcome = Outcome(sent=self.now(), prompt_tokens=len(prompt))
        self.outcomes.setdefault(kind, []).append(outcome)
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        answer: list[int] = []
        async for chunk in stream(self.session, f"{self.url}/v1/completions", body):
            for choice in chunk["choices"]:
                answer += choice["token_ids"]
                outcome.ended, outcome.completion_tokens = self.now(), len(answer)
                outcome.arrivals.append(outcome.ended)
        return answer

    def latencies_ms(self, name: str, *kinds: str) -> list[float]:
        """Of these kinds of request, or of all."""
        chosen = [each for kind in kinds or self.outcomes for each in self.outcomes[kind]]
        return [value for each in chosen for value in each.latencies()[name]]


Workload = Callable[[Run], Coroutine[Any, Any, object]]


class Arena:
    """All the contenders are up at once. Idle ones sleep, so they cost the one that runs nothing."""

    def __init__(
        self, stack: contextlib.ExitStack, model: str, flags: list[str], seed: int, seconds: int
    ) -> None:
        self.seed = seed
        self._deadline = time.monotonic() + seconds
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="engines-")))
        self._arguments = ["serve", model, *_FLAGS, *flags]
        self._token_ids = range(100, min(20_000, find_checkpoint(model).config.vocab_size))
        self._servers: dict[str, Server] = {}

    def tokens(self, name: str, count: int) -> list[int]:
        return Synthetic(((name, count),)).token_ids(self.seed, self._token_ids)

    def enter(self, name: str, topology: str, *flags: object) -> None:
        """Starts a contender on a shipped topology, and shows each of its engines some work."""
        shipped = SHIPPED[topology].read_text()
        pins = zip(tomllib.loads(shipped)["engines"], _two_cores(), strict=True)
        path = self._folder / f"{len(self._servers)}.toml"
        path.write_text(shipped + "".join(f"\n[hosts.{host}]\ncores = [{core}]\n" for host, core in pins))
        server = Server(
            [*self._arguments, "--topology", path, *flags], path.with_suffix(".log"), self._folder
        )
        self._servers[name] = self._stack.enter_context(server)
        server.wait_healthy()

        async def warm_up(run: Run) -> None:
            await asyncio.gather(*(run.complete("", self.tokens(f"warm {i}", 128), 8) for i in range(2)))

        self.run(name, warm_up)

    def run(self, name: str, workload: Workload) -> Run:
        server = self._servers[name]

        async def timed() -> Run:
            async with open_session({}, PATIENCE_S) as session:
                await workload(run := Run(session, server.url))
                run.seconds = run.now()
            return run

        before, run = server.metrics(), asyncio.run(timed())
        time.sleep(_REPORT_LAG_S)
        after = server.metrics()
        for counter in _COUNTERS:
            run.counts[counter] = after[f"greenroom:{counter}_total"] - before[f"greenroom:{counter}_total"]
        return run

    def contest(
        self, entries: Sequence[tuple[str, str]], workloads: Callable[[int], dict[str, Workload]]
    ) -> dict[tuple[str, str], list[Run]]:
        """Runs each (workload, contender) once a round, in an order that reverses, while time allows."""
        runs: dict[tuple[str, str], list[Run]] = {entry: [] for entry in entries}
        began = time.monotonic()
        for number in itertools.count():
            current = workloads(number)
            for workload, name in entries[:: -1 if number % 2 else 1]:
                runs[workload, name].append(run := self.run(name, current[workload]))
                print(f"round {number + 1}, {workload}, {name}: {run.seconds:.1f} s", file=sys.stderr)
            if (now := time.monotonic()) + 1.1 * (now - began) / (number + 1) > self._deadline:
                break
        return runs


@contextlib.contextmanager
def open_arena(model: str, flags: list[str], seed: int, seconds: int) -> Iterator[Arena]:
    with contextlib.ExitStack() as stack:
        yield Arena(stack, model, flags, seed, seconds)


def _two_cores() -> tuple[int, int]:
    """The first and the last, which are threads of one physical core only if it is the sole one."""
    if len(cpus := sorted(allowed_cpus())) < 2:
        raise SetupError("This process may use only one core.", "Run it where it has one for each engine.")
    return cpus[0], cpus[-1]


def pooled_ms(runs: list[Run], name: str, *kinds: str) -> list[float]:
    return [value for run in runs for value in run.latencies_ms(name, *kinds)]


def percentile(values: list[float], point: int) -> float:
    return float(np.percentile(values, point))


def tokens_per_s(runs: list[Run], field: str) -> float:
    outcomes = [each for run in runs for own in run.outcomes.values() for each in own]
    return float(sum(getattr(each, field) for each in outcomes) / sum(run.seconds for run in runs))


def total(runs: list[Run], counter: str) -> float:
    return sum(run.counts[counter] for run in runs)


def compare(ours: list[Run], theirs: list[Run], figure: Callable[[Run], float], baseline: str) -> str:
    """Round by round, since both had the same requests in each."""
    ratios = [figure(one) / figure(other) for one, other in zip(ours, theirs, strict=True)]
    return describe(ratios, baseline) if len(ratios) > 1 else f"{ratios[0]:.3f} of {baseline} (one pair)"


def print_table(title: str, rows: dict[str, dict[str, float]]) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n{title}\n\n| Server | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{value:,.0f}' for value in row.values())} |")
    print()
