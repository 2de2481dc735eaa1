"""Measures a confidence cascade from SmolLM2-135M to 1.7B against random escalation at the same cost.

    python scripts/cascade.py DATA

DATA has gsm8k/test.jsonl. The other task is seeded arithmetic, which the small model may get right.
Each threshold is the median confidence on other problems of its task.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import aiohttp
from launch import SMOL, Json, Server, ServerError

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SIZES = {"small": 0.135, "large": 1.71}  # billions of parameters, which is what a token costs
_STEPS = 200  # thresholds from 0 to 1, each a collaboration, so that one can be picked while serving
_RESAMPLES = 2000
# Sums are lines to complete, since in a chat the small model gets next to none right.
_SHOTS = "1 + 4 = 5\n1000 - 1 = 999\n1000 * 3 = 3000\n"


class Problem(NamedTuple):
    question: str
    answer: float
    is_chat: bool = True


class Outcome(NamedTuple):
    escalated: bool
    cascade: bool  # whether it was right
    small: bool
    large: bool
    small_cost: float
    large_cost: float


def gsm8k(data: Path, count: int) -> list[Problem]:
    rows = [json.loads(line) for line in (data / "gsm8k/test.jsonl").read_text().splitlines()]
    return [
        Problem(row["question"], float(row["answer"].rpartition("####")[2].replace(",", "")))
        for row in random.Random(0).sample(rows, min(count, len(rows)))
    ]


def arithmetic(count: int) -> list[Problem]:
    rng, problems = random.Random(0), dict[Problem, None]()
    while len(problems) < count:
        b, a = sorted(rng.randrange(2, 10 ** rng.randint(1, 3)) for _ in range(2))
        sign, answer = rng.choice([("+", a + b), ("-", a - b), ("*", a * b)])
        problems[Problem(f"{_SHOTS}{a} {sign} {b} =", answer, is_chat=False)] = None
    return rng.sample(list(problems), count)


def topology(small: str, large: str, confidence: str) -> str:
    lines = [
        f'models.{name} = {{ path = {json.dumps(path)}, quantization = "q8_0", max_model_len = 1024 }}'
        for name, path in zip(SIZES, (small, large), strict=True)
    ]
    common = f'mode = "cascade", models = ["small", "large"], confidence = "{confidence}"'
    lines += (f"collaborations.at-{k} = {{ {common}, threshold = {k / _STEPS} }}" for k in range(_STEPS + 1))
    return "\n".join(lines)


def is_right(reply: Json, problem: Problem) -> bool:
    """By the last number in the answer."""
    [choice] = reply["choices"]
    text = choice["message"]["content"] if problem.is_chat else choice["text"]
    numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    return bool(numbers) and float(numbers[-1].replace(",", "")) == problem.answer


async def run(
    url: str, problems: list[Problem], num_tested: int, max_tokens: int
) -> tuple[float, list[Outcome]]:
    """The threshold, and what came of each tested problem."""
    connector, patience = aiohttp.TCPConnector(limit=48), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=patience) as session:

        async def ask(model: str, problem: Problem) -> Json:
            body: Json = {"model": model, "max_tokens": max_tokens, "temperature": 0}
            if problem.is_chat:
                path, body["messages"] = "chat/completions", [{"role": "user", "content": problem.question}]
            else:
                path, body["prompt"], body["stop"] = "completions", problem.question, "\n"
            async with session.post(f"/v1/{path}", json=body) as response:
                reply: Json = await response.json()
            if response.status != 200:
                raise ServerError(str(reply))
            return reply

        async def test(problem: Problem) -> Outcome:
            """The model that the cascade did not let answer is asked too, for the baseline."""
            cascade = await ask(f"at-{step}", problem)
            calls = cascade["routing"]["calls"]
            escalated = len(calls) == 2
            other = await ask("small" if escalated else "large", problem)
            small, large = (other, cascade) if escalated else (cascade, other)
            usages = calls if escalated else (calls[0], other["usage"])
            costs = [
                size * (usage["prompt_tokens"] + usage["completion_tokens"])
                for size, usage in zip(SIZES.values(), usages, strict=True)
            ]
            rights = (is_right(reply, problem) for reply in (cascade, small, large))
            return Outcome(escalated, next(rights), next(rights), next(rights), costs[0], costs[1])

        trials = await asyncio.gather(*(ask("at-0", problem) for problem in problems[num_tested:]))
        step = round(_STEPS * statistics.median(each["routing"]["calls"][0]["confidence"] for each in trials))
        return step / _STEPS, await asyncio.gather(*map(test, problems[:num_tested]))


def figures(outcomes: list[Outcome]) -> dict[str, float]:
    """A random policy's accuracy is its expectation, at the rate that gives it the cascade's cost."""
    _, cascade, small, large, small_cost, large_cost = map(statistics.fmean, zip(*outcomes, strict=True))
    extra = statistics.fmean(each.large_cost * each.escalated for each in outcomes)
    escalating = small + (large - small) * extra / large_cost
    picking = small + (large - small) * min(1.0, extra / (large_cost - small_cost))
    return {
        "Small model alone": small,
        "Large model alone": large,
        "Cascade": cascade,
        "Random escalation, at the same cost": escalating,
        "Cascade less random escalation": cascade - escalating,
        "Cascade less a random choice of one model, at the same cost": cascade - picking,
        "Cascade's cost, of the large model's": (small_cost + extra) / large_cost,
    }


def report(task: str, threshold: float, outcomes: list[Outcome]) -> None:
    rng = random.Random(0)
    resampled = [figures(rng.choices(outcomes, k=len(outcomes))) for _ in range(_RESAMPLES)]
    escalated = sum(each.escalated for each in outcomes)
    print(f"\n{task}: {len(outcomes)} problems, threshold {threshold}, {escalated} escalated\n")
    print("| | % | 95% bootstrap interval |\n|---|---|---|")
    for name, value in figures(outcomes).items():
        low, *_, high = statistics.quantiles((each[name] for each in resampled), n=40)
        print(f"| {name} | {100 * value:.1f} | {100 * low:.1f} to {100 * high:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA")
    add("--gsm8k", type=int, default=60, metavar="N", help="problems to test (default: %(default)s)")
    add("--arithmetic", type=int, default=400, metavar="N", help="the same (default: %(default)s)")
    add("--confidence", choices=("logprob", "margin", "blend"), default="logprob")
    arguments = parser.parse_args()
    if not (0 <= arguments.gsm8k <= 800 and 0 <= arguments.arithmetic <= 10000):
        parser.error("--gsm8k must be from 0 to 800, and --arithmetic from 0 to 10000")
    try:
        tasks = [
            ("Arithmetic", arithmetic(arguments.arithmetic * 3 // 2 + 1), arguments.arithmetic, 12),
            ("GSM8K", gsm8k(arguments.data, arguments.gsm8k * 3 // 2 + 1), arguments.gsm8k, 256),
        ]
        with tempfile.TemporaryDirectory() as name:
            (file := Path(name, "cascade.toml")).write_text(topology(SMOL, LARGE, arguments.confidence))
            with Server(["serve", "--topology", file, "--port", 0], Path(name, "log"), Path(name)) as server:
                server.wait_healthy()
                for task, problems, count, max_tokens in tasks:
                    if count:
                        report(task, *asyncio.run(run(server.url, problems, count, max_tokens)))
    except (OSError, ServerError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
