"""Replays Mooncake traces through the RAM tier at many sizes, and compares its eviction with LRU.

    .venv/bin/python scripts/replay_traces.py TRACE.jsonl... [--plot FILE]

Each hash id is one block of 512 tokens. Cost is the work of computing blocks, in which later ones weigh more.
"""

import argparse
import json
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from greenroom.kv.tiers.ram import RamTier
from greenroom.kv.tiers.tier import Block

BLOCK_TOKENS = 512
SMALLEST_SHARE = 0.005

Trace = list[list[int]]


class Saved(NamedTuple):
    blocks: int
    cost: float


class Row(NamedTuple):
    capacity: int
    ours: Saved
    lru: Saved


def block_cost(index: int, crossover: float) -> float:
    return 1 + index * BLOCK_TOKENS / crossover


def tally(lengths: Iterable[int], crossover: float) -> Saved:
    """What prefixes of these lengths amount to."""
    costs = [block_cost(index, crossover) for length in lengths for index in range(length)]
    return Saved(len(costs), sum(costs))


def tier_hits(trace: Trace, capacity: int, crossover: float) -> Iterator[int]:
    tier = RamTier(capacity)  # a block is one byte
    for ids in trace:
        chain = [each.to_bytes(8) for each in ids]
        held = tier.use(chain, 0)
        parents = [None, *chain]
        tier.write(
            [Block(chain[i], parents[i], b"x", block_cost(i, crossover)) for i in range(held, len(ids))]
        )
        tier.take_removed()
        yield held


def lru_hits(trace: Trace, capacity: int) -> Iterator[int]:
    cache: OrderedDict[int, None] = OrderedDict()
    for ids in trace:
        yield next((index for index, each in enumerate(ids) if each not in cache), len(ids))
        for each in reversed(ids):  # the tip first, so that children go before their parents
            cache[each] = None
            cache.move_to_end(each)
        while len(cache) > capacity:
            cache.popitem(last=False)


def compare(trace: Trace, sizes: int, crossover: float) -> list[Row]:
    """The last row has room for every block."""
    distinct = len({each for ids in trace for each in ids})
    shares = [SMALLEST_SHARE ** (1 - step / (sizes - 1)) for step in range(sizes)]
    return [
        Row(
            size, tally(tier_hits(trace, size, crossover), crossover), tally(lru_hits(trace, size), crossover)
        )
        for size in (max(1, round(share * distinct)) for share in shares)
    ]


def print_table(name: str, total: Saved, rows: list[Row]) -> None:
    print(f"{name}: with no limit, {rows[-1].ours.blocks:,} of {total.blocks:,} blocks hit\n")
    print("| Blocks held | Hits | LRU | Change | Cost saved | LRU | Change |\n" + "|--:" * 7 + "|")
    for capacity, ours, lru in rows:
        hits, cost = (f"{a / b - 1:+.2%}" if b else "" for a, b in zip(ours, lru, strict=True))
        print(
            f"| {capacity:,} | {ours.blocks:,} | {lru.blocks:,} | {hits} "
            f"| {ours.cost / total.cost:.2%} | {lru.cost / total.cost:.2%} | {cost} |"
        )
    print()


def save_plot(path: Path, results: list[tuple[str, Saved, list[Row]]]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(4.5 * len(results), 5.5), layout="constrained")
    grid = figure.subplots(2, len(results), squeeze=False, sharex="col")
    for column, (name, total, rows) in enumerate(results):
        sizes = [row.capacity for row in rows]
        for field, label in enumerate(("Blocks hit", "Recompute cost saved")):
            axes = grid[field, column]
            axes.plot(sizes, [row.ours[field] / total[field] for row in rows], "o-", ms=4, label="Greenroom")
            axes.plot(sizes, [row.lru[field] / total[field] for row in rows], "x--", ms=4, label="LRU")
            axes.set(xscale="log", ylabel=label, ylim=(0, None))
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.grid(alpha=0.3)
        grid[0, column].set_title(name, parse_math=False)
        grid[1, column].set_xlabel(f"Size of the tier (blocks of {BLOCK_TOKENS} tokens)")
    grid[0, 0].legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("traces", nargs="+", type=Path, metavar="TRACE")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    parser.add_argument("--sizes", type=int, default=10, help="how many, from 0.5%% of the blocks to all")
    parser.add_argument(
        "--crossover", type=float, default=5000, help="the position where attention is half of a token's cost"
    )
    args = parser.parse_args()
    if args.sizes < 2 or args.crossover <= 0:
        parser.error("--sizes must be at least 2, and --crossover above 0")
    results = []
    for path in args.traces:
        try:
            trace = [json.loads(line)["hash_ids"] for line in path.read_text().splitlines() if line.strip()]
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot read {path} as a trace: {error}")
        if not any(trace):
            parser.error(f"{path} has no blocks")
        total = tally(map(len, trace), args.crossover)
        results.append((path.stem, total, compare(trace, args.sizes, args.crossover)))
        print_table(*results[-1])
    if args.plot:
        save_plot(args.plot, results)


if __name__ == "__main__":
    main()
