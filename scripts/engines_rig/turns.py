"""Conversations of several turns: when to disaggregate, and where to route."""

import argparse
import asyncio
import random
from dataclasses import dataclass
from functools import partial
from statistics import mean

from engines_rig.arena import Arena, Run, compare, percentile, pooled_ms, print_table, tokens_per_s, total
from greenroom.cli.flags import integer, number
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.options import DISAGGREGATION_MODES, ROUTING_POLICIES

FOLLOW_UP = (16, 64)  # tokens, at least and at most
TOOL_SHARE = 0.2  # of the later turns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", choices=["disaggregate", "routing"], help="one comparison, which then gets more rounds")
    add("--conversations", type=integer(1), default=4, help="at once")
    add("--turns", type=integer(1), default=6, help="in each")
    add("--opening-tokens", type=integer(1), default=768, help="in a first prompt")
    add("--tool-tokens", type=integer(1), default=512, help="in a tool's result")
    add("--answer-tokens", type=integer(2), default=32, help="in each answer")
    add(
        "--pause",
        type=number(lambda seconds: 0 < seconds <= 60, "of seconds above 0 and at most 60"),
        default=0.5,
        help="the mean time before each turn, in seconds",
    )


@dataclass(frozen=True)
class Turn:
    pause_s: float
    token_ids: list[int]  # that it adds


def conversation(arena: Arena, sizes: argparse.Namespace, name: str) -> list[Turn]:
    rng = random.Random(f"{arena.seed}/{name}")
    lengths = [sizes.opening_tokens] + [
        sizes.tool_tokens if rng.random() < TOOL_SHARE else rng.randint(*FOLLOW_UP)
        for _ in range(sizes.turns - 1)
    ]
    return [
        Turn(rng.expovariate(1 / sizes.pause), arena.tokens(f"{name}/{index}", length))
        for index, length in enumerate(lengths)
    ]


def ideal_tokens(added: list[int], answer: int) -> int:
    """What one engine would compute of a conversation's prompts, if it never evicted a block."""
    computed = history = 0
    for length in added:
        # It keeps whole blocks, and an answer's last token was never an input.
        cached = max(0, history - 1) // PAGE_TOKENS * PAGE_TOKENS
        computed += history + length - cached
        history += length + answer
    return computed


async def _converse(conversations: list[list[Turn]], answer: int, run: Run) -> None:
    async def talk(turns: list[Turn]) -> None:
        history: list[int] = []
        for turn in turns:
            await asyncio.sleep(turn.pause_s)
            history += turn.token_ids
            history += await run.complete("turn", history, answer)

    await asyncio.gather(*map(talk, conversations))
    run.counts["ideal_tokens"] = sum(
        ideal_tokens([len(turn.token_ids) for turn in turns], answer) for turns in conversations
    )


def _row(runs: list[Run]) -> dict[str, float]:
    return {
        "Turn mean, ms": mean(pooled_ms(runs, "e2e")),
        "TTFT mean, ms": mean(pooled_ms(runs, "ttft")),
        "ITL p99, ms": percentile(pooled_ms(runs, "itl"), 99),
        "Output tokens/s": tokens_per_s(runs, "output_tokens"),
        "Tokens computed": total(runs, "computed_tokens"),
        "Recomputed": total(runs, "computed_tokens") - total(runs, "ideal_tokens"),
        "Transferred": total(runs, "transferred_tokens"),
        "Handed over": total(runs, "disaggregated"),
    }


def _mean_turn(run: Run) -> float:
    return mean(run.latencies_ms("e2e"))


def measure(arena: Arena, sizes: argparse.Namespace) -> None:
    comparisons = {"disaggregate": ("pd", DISAGGREGATION_MODES), "routing": ("replicas", ROUTING_POLICIES)}
    chosen = {flag: each for flag, each in comparisons.items() if sizes.only in (None, flag)}
    for flag, (topology, names) in chosen.items():
        for name in names:
            arena.enter(name, topology, f"--{flag}", name)

    def traffic(round_number: int) -> list[list[Turn]]:
        return [conversation(arena, sizes, f"{round_number}/{index}") for index in range(sizes.conversations)]

    entries = [("turns", name) for _, names in chosen.values() for name in names]
    results = arena.contest(entries, lambda n: {"turns": partial(_converse, traffic(n), sizes.answer_tokens)})
    runs = {name: own for (_, name), own in results.items()}
    print(
        f"{sizes.conversations} conversations at once, of {sizes.turns} turns: "
        f"{sizes.opening_tokens:,} tokens, then {FOLLOW_UP[0]} to {FOLLOW_UP[1]} "
        f"or, in {TOOL_SHARE:.0%} of turns, {sizes.tool_tokens:,}. "
        f"Answers have {sizes.answer_tokens}. Counts are sums over the rounds: {len(results[entries[0]])}."
    )
    for flag, (topology, names) in chosen.items():
        print_table(f"`--{flag}` on `{topology}`.", {name: _row(runs[name]) for name in names})
        for other in names[1:]:
            print(
                f"Mean turn of `{names[0]}`:", compare(runs[names[0]], runs[other], _mean_turn, f"`{other}`")
            )
