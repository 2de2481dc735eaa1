#!/usr/bin/env python3
"""Measures what LoRA costs a step: enabled but unused, and with 1 and 4 random adapters in the batch.

.venv/bin/python scripts/lora_cost.py MODEL [--rank 16] [--rounds 10] [the model flags of serve]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from ratios import interval
from safetensors.numpy import save_file

from greenroom.cli.flags import add_loading_arguments, add_model_argument, worker_options
from greenroom.cli.hub import find_checkpoint
from greenroom.kernels.backend import NO_ADAPTER, Span
from greenroom.spec.adapter import CONFIG_FILE, WEIGHTS_FILE
from greenroom.spec.options import BatchOptions
from greenroom.workers.adapters.bank import Adapters
from greenroom.workers.lone_sequence import LoneSequence
from greenroom.workers.runner import Runner
from greenroom.workers.startup import start_runner

ADAPTERS = 4
CONTEXT = 64
# Sequences, the new tokens of each, and how many steps make one timing.
STEPS = {"decode, 1 stream": (1, 1, 8), "decode, 4 streams": (4, 1, 8), "prefill, 4 x 64": (4, CONTEXT, 1)}


def install_random(adapters: Adapters, rank: int, seed: int) -> int:
    """On every matrix that can have one. Returns its slot."""
    rng, tensors = np.random.default_rng(seed), {}
    for key, (outputs, inputs) in adapters.shapes.items():
        for part, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            tensors[f"model.{key}.lora_{part}.weight"] = 0.01 * rng.standard_normal(shape, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, WEIGHTS_FILE))
        Path(folder, CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": rank}))
        adapters.install(prepared := adapters.prepare(Path(folder)))
    return adapters.slot(prepared.id)


def seconds(runner: Runner, spans: list[Span], repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        runner.executor.run(spans)
    return (time.perf_counter() - began) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_argument(parser)
    add_loading_arguments(parser)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=10, help="of every case in turn; at least 2")
    arguments = parser.parse_args()
    checkpoint = find_checkpoint(arguments.model)
    options = replace(worker_options(arguments), max_model_len=4 * CONTEXT, memory_share=0.4)
    off, cache = start_runner(checkpoint, replace(options, enable_lora=False), BatchOptions())
    options = replace(options, enable_lora=True, max_loras=ADAPTERS, max_lora_rank=arguments.rank)
    on, _ = start_runner(checkpoint, options, BatchOptions())
    assert on.adapters
    slots = [install_random(on.adapters, arguments.rank, seed) for seed in range(ADAPTERS)]
    cases = {
        "off": (off, [NO_ADAPTER]),
        "on, unused": (on, [NO_ADAPTER]),
        "1 adapter": (on, slots[:1]),
        f"{ADAPTERS} adapters": (on, slots),
    }
    tokens = np.random.default_rng(0).integers(checkpoint.config.vocab_size, size=CONTEXT).tolist()

    def step(runner: Runner, own: list[int], sequences: int, count: int) -> list[Span]:
        """The sequences share their blocks, which spoils their answers but not the timing."""
        states = [LoneSequence(runner, cache, tokens).state for _ in range(sequences)]
        for index, state in enumerate(states):
            state.adapter = own[index % len(own)]
        return [(state, CONTEXT - count, count, 1) for state in states]

    print(f"{on.backend.description}; rank {arguments.rank} on every linear layer")
    for name, (sequences, count, repeats) in STEPS.items():
        times: dict[str, list[float]] = {case: [] for case in cases if len(cases[case][1]) <= sequences}
        for _ in range(1 + arguments.rounds):  # the first warms up
            for case, own in times.items():
                own.append(seconds(cases[case][0], step(*cases[case], sequences, count), repeats))
        for case, own in times.items():
            low, share, high = interval([a / b for a, b in zip(times["off"][1:], own[1:], strict=True)])
            speed = sequences * count / statistics.median(own[1:])
            ratio = f"{share:.3f} of off (95%: {low:.3f} to {high:.3f})"
            print(f"{name:18} {case:11} {speed:7.1f} tokens/s  {ratio}")


if __name__ == "__main__":
    main()
