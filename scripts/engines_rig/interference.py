"""Long prompts that arrive among running streams: `pd` against `replicas`."""

import argparse
import asyncio
import random
from functools import partial
from statistics import mean

from engines_rig.arena import (
    Arena,
    Run,
    Workload,
    compare,
    percentile,
    pooled_ms,
    print_table,
    tokens_per_s,
    total,
)
from greenroom.cli.flags import integer, number

SHORT_PROMPT, SHORT_ANSWER = 32, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--streams", type=integer(1), default=4, help="that run throughout")
    add("--prompts", type=integer(1), default=4, help="long ones, in each round")
    add("--prompt-tokens", type=integer(1), default=1024, help="in a long prompt")
    add(
        "--load",
        type=number(lambda share: 0 < share <= 2, "above 0 and at most 2"),
        default=0.7,
        help="the share of one core's time that the long prompts need",
    )
    add(
        "--budgets", type=integer(1), nargs="*", default=[64, 32, 16], help="more step budgets for `replicas`"
    )
    add("--decode-tokens", type=integer(2), default=96, help="in each answer, when all is decode")


class Traffic:
    """One round's requests, which are new to every cache and the same for every contender."""

    def __init__(self, arena: Arena, sizes: argparse.Namespace, window_s: float, round_number: int) -> None:
        self._arena, self._sizes, self._round = arena, sizes, round_number
        # A Poisson process, given how many arrivals it has in the window.
        rng = random.Random(f"{arena.seed}/{round_number}")
        self._arrivals = sorted(rng.uniform(0, window_s) for _ in range(sizes.prompts))
        self._window_s = window_s

    def workloads(self) -> dict[str, Workload]:
        return {"mixed": self._mixed, "prompts": self._all_prompts, "decode": self._all_decode}

    def _prompts(self, name: str, count: int, length: int) -> list[list[int]]:
        return [self._arena.tokens(f"{self._round}/{name}/{index}", length) for index in range(count)]

    async def _mixed(self, run: Run) -> None:
        async def keep_streaming(prompt: list[int]) -> None:
            while True:
                await run.complete("stream", prompt, 2048)

        async def arrive(at: float, prompt: list[int]) -> None:
            await asyncio.sleep(at)
            await run.complete("long", prompt, SHORT_ANSWER)

        sizes = self._sizes
        async with asyncio.TaskGroup() as group:
            prompts = self._prompts("stream", sizes.streams, SHORT_PROMPT)
            streams = [group.create_task(keep_streaming(prompt)) for prompt in prompts]
            while sum(bool(each.arrivals) for each in run.outcomes.get("stream", ())) < sizes.streams:
                await asyncio.sleep(0.01)
            prompts = self._prompts("long", sizes.prompts, sizes.prompt_tokens)
            await asyncio.gather(asyncio.sleep(self._window_s), *map(arrive, self._arrivals, prompts))
            for task in streams:
                task.cancel()
        run.outcomes["stream"] = [each for each in run.outcomes["stream"] if each.arrivals]

    async def _all_prompts(self, run: Run) -> None:
        prompts = self._prompts("prompts", self._sizes.prompts, self._sizes.prompt_tokens)
        await asyncio.gather(*(run.complete("long", prompt, SHORT_ANSWER) for prompt in prompts))

    async def _all_decode(self, run: Run) -> None:
        prompts = self._prompts("decode", 2 * self._sizes.streams, SHORT_PROMPT)
        await asyncio.gather(
            *(run.complete("stream", prompt, self._sizes.decode_tokens) for prompt in prompts)
        )


def _row(runs: list[Run], gaps_of: str, waits_of: str) -> dict[str, float]:
    gaps, waits = pooled_ms(runs, "itl", gaps_of), pooled_ms(runs, "ttft", waits_of)
    return {
        "ITL p50, ms": percentile(gaps, 50),
        "ITL p99, ms": percentile(gaps, 99),
        "ITL max, ms": max(gaps),
        "TTFT mean, ms": mean(waits),
        "TTFT max, ms": max(waits),
        "Prompt tokens/s": tokens_per_s(runs, "prompt_tokens"),
        "Output tokens/s": tokens_per_s(runs, "output_tokens"),
        "Handed over": total(runs, "disaggregated"),
    }


def _p99_gap(run: Run) -> float:
    return percentile(run.latencies_ms("itl", "stream"), 99)


def at_equal_ttft(rows: dict[str, dict[str, float]]) -> str:
    """`replicas` at its best: the budget with the lowest ITL among those whose TTFT is no worse."""
    ours, itl, ttft = rows["pd"], "ITL p99, ms", "TTFT mean, ms"
    as_quick = [name for name, row in rows.items() if name != "pd" and row[ttft] <= ours[ttft]]
    if not as_quick:
        return "At equal TTFT: no step budget tried gives `replicas` a mean TTFT as low as `pd` has."
    best = min(as_quick, key=lambda name: rows[name][itl])
    return (
        f"At equal TTFT: of the servers whose mean TTFT is no worse than `pd` has, {best} has the lowest "
        f"p99 ITL: {rows[best][itl]:,.0f} ms against {ours[itl]:,.0f} ms."
    )


def measure(arena: Arena, sizes: argparse.Namespace) -> None:
    both = ["pd", "replicas"]
    smaller = {f"replicas, budget {budget}": budget for budget in sizes.budgets}
    for name in both:
        arena.enter(name, name)
    for name, budget in smaller.items():
        arena.enter(name, "replicas", "--max-num-batched-tokens", budget)

    # Arrivals follow the machine's speed, so that the load means the same everywhere.
    alone = partial(Run.complete, kind="", prompt=arena.tokens("alone", sizes.prompt_tokens), max_tokens=1)
    alone_s = arena.run("replicas", alone).seconds
    window_s = sizes.prompts * alone_s / sizes.load
    entries = [("mixed", name) for name in (*both, *smaller)]
    entries += [(workload, name) for workload in ("prompts", "decode") for name in both]
    runs = arena.contest(entries, lambda number: Traffic(arena, sizes, window_s, number).workloads())

    long_prompts = f"{sizes.prompts} prompts of {sizes.prompt_tokens:,} tokens"
    rows = {name: _row(runs["mixed", name], "stream", "long") for name in (*both, *smaller)}
    print_table(
        f"{sizes.streams} streams, and {long_prompts} within {window_s:.1f} s (one alone takes "
        f"{alone_s:.1f} s). ITL is the streams', and TTFT the prompts'. Rounds: {len(runs['mixed', 'pd'])}.",
        rows,
    )
    print("p99 ITL of `replicas`:", compare(runs["mixed", "replicas"], runs["mixed", "pd"], _p99_gap, "`pd`"))
    print(at_equal_ttft(rows))
    print_table(
        f"Only long prompts: {long_prompts} at once.",
        {name: _row(runs["prompts", name], "long", "long") for name in both},
    )
    print_table(
        f"Only decode: {2 * sizes.streams} answers of {sizes.decode_tokens} tokens at once.",
        {name: _row(runs["decode", name], "stream", "stream") for name in both},
    )
