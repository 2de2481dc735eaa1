"""Benchmarks the Triton back end on random weights of Llama-3.1-8B's shape. scripts/gpu-check runs this."""

import argparse
import gc
import json
import platform
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from gpu_bench.attention import attention_figures
from gpu_bench.engine import engine_figures, transformers_figures
from gpu_bench.rig import LLAMA_8B, TINY, Figure, measure_peaks
from greenroom.cli.flags import device as device_name
from greenroom.kernels.triton.backend import open_triton
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import usable_cores
from greenroom.spec.options import WorkerOptions

SETUPS = (("bfloat16", False), ("bfloat16", True), ("q8_0", False), ("q4_0", False), ("fp8", False))


def line(figure: Figure) -> str:
    name, value, unit, share, target = figure
    text = f"{name:<58} {value:>10,.1f} {unit:<8}"
    if share is not None:
        text += f" {share:>4.0%} of peak"
    if target is not None:
        met, wanted = (
            (value < target, f"under {target:g}%") if share is None else (share >= target, f"{target:.0%}")
        )
        text += f"  target {wanted}: {'met' if met else 'MISSED'}"
    return text.rstrip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=device_name, required=True)
    parser.add_argument("--describe", action="store_true", help="only say what would run it")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    backend = open_triton(WorkerOptions(device=arguments.device), usable_cores())
    device, interpreted = backend.device, arguments.device == "cpu"
    machine = f"{backend.description}; torch {torch.__version__}; Python {platform.python_version()}"
    if arguments.describe:
        print(machine)
        return 0
    if interpreted:
        print("A tiny model under the interpreter: these figures say nothing about any GPU.")

    scale = TINY if interpreted else LLAMA_8B
    peaks = measure_peaks(device, scale)
    peak_figures = [
        Figure("peak: copy, read plus written", peaks.bytes_per_s / 1e9, "GB/s"),
        Figure("peak: bfloat16 matrix product", peaks.flops / 1e12, "TFLOP/s"),
    ]
    sections: list[Callable[[], Iterator[Figure]]] = [
        partial(iter, peak_figures),
        partial(attention_figures, device, scale, peaks),
        *(partial(engine_figures, device, scale, peaks, *setup) for setup in SETUPS),
        partial(transformers_figures, device, scale),
    ]
    figures, failures = [], 0
    for section in sections:
        try:
            for figure in section():
                figures.append(figure._asdict())
                print(line(figure))
        except Exception:  # time on a card is dear, so the other sections still run
            traceback.print_exc()
            failures += 1
        gc.collect()
        device.trim()
    if arguments.json:
        report = {"machine": machine, "interpreted": interpreted, "figures": figures}
        arguments.json.write_text(json.dumps(report, indent=1))
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"error: {error}")
