"""Measures the memory that sleep frees, and the time that sleep, waking and weight updates take.

python scripts/rollout_costs.py [MODEL] [--rounds N] [flags for `greenroom serve`]
"""

import argparse
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launch import SMOL, Server
from safetensors.torch import load_file

from greenroom.cli.hub import find_checkpoint
from greenroom.spec.safetensors_index import weight_file_names
from greenroom.workers.broadcast.sender import WeightSender

_REQUEST = {"prompt": "The capital of France is", "max_tokens": 16, "seed": 0, "logprobs": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    folder, key = Path(find_checkpoint(arguments.model).path), secrets.token_hex(16)
    tensors = {
        name: each for file in weight_file_names(folder) for name, each in load_file(folder / file).items()
    }
    command = ["serve", folder, "--port", 0, "--admin-key", key, *flags]
    with (
        tempfile.TemporaryDirectory() as scratch,
        Server(command, Path(scratch) / "log", Path(scratch)) as server,
    ):
        server.wait_healthy()
        sender = WeightSender(server.url, key)
        seconds: dict[str, list[float]] = {}

        def answer() -> Any:
            return sender.post("/v1/completions", _REQUEST)["choices"]

        def timed(name: str, work: Callable[[], object]) -> None:
            began = time.perf_counter()
            work()
            seconds.setdefault(name, []).append(time.perf_counter() - began)

        def print_memory(state: str) -> None:
            resident = sum(process.memory_info().rss for process in server.processes())
            print(f"Resident in all processes, {state}: {resident / 1e6:,.0f} MB")

        first = answer()
        print_memory("awake")
        for count in range(arguments.rounds):
            timed("/sleep", lambda: sender.post("/sleep"))
            if not count:
                print_memory("asleep")
            timed("/wake_up", lambda: sender.post("/wake_up"))
        is_same = answer() == first
        for _ in range(arguments.rounds):
            timed(
                "Update from a folder",
                lambda: sender.post("/update_weights_from_disk", {"model_path": str(folder)}),
            )
        timed("First broadcast, which starts the receiver", lambda: sender.send(tensors))
        for _ in range(arguments.rounds):
            timed("Later broadcasts", lambda: sender.send(tensors))
        for name, samples in seconds.items():
            print(f"{name}: {statistics.median(samples):.2f} s (median of {len(samples)})")
        if not (is_same and answer() == first):
            raise SystemExit("The same weights gave another answer.")
        print("The answer was the same after waking and after the updates.")


if __name__ == "__main__":
    main()
