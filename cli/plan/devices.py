"""The device that a plan is for: this machine, a named card, or a size."""

import argparse
import subprocess
from typing import NamedTuple

from greenroom.spec.errors import SetupError
from greenroom.spec.machine import free_memory, may_have_gpu, parse_device

# In GiB, rounded down from what the driver offers.
CARDS = {
    "l4": 22,
    "rtx4090": 23,
    "rtx5090": 31,
    "a100-40gb": 39,
    "l40s": 44,
    "a100": 79,
    "h100": 79,
    "h200": 139,
    "b200": 178,
    "mi300x": 191,
}


class Target(NamedTuple):
    name: str
    is_gpu: bool
    memory: int  # all of a card's, or what is free of a machine's


def device_or_card(text: str) -> str | None:
    try:
        return text.lower() if text.lower() in CARDS else parse_device(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not cpu, cuda:N or one of {', '.join(CARDS)}"
        ) from None


def find_target(device: str | None, memory: int | None) -> Target:
    if device in CARDS:
        return Target(device, True, CARDS[device] << 30 if memory is None else memory)
    if device == "cpu" or (device is None and (memory is not None or not may_have_gpu())):
        return (
            Target("this machine", False, free_memory()) if memory is None else Target("cpu", False, memory)
        )
    device = device or "cuda:0"
    return Target(device, True, _card_memory(device)) if memory is None else Target("a GPU", True, memory)


def _card_memory(device: str) -> int:
    """torch could say too, but takes seconds to import."""
    query = ["--query-gpu=memory.total", "--format=csv,noheader,nounits", f"--id={device.partition(':')[2]}"]
    try:
        return (
            int(subprocess.check_output(["nvidia-smi", *query], stderr=subprocess.DEVNULL, timeout=30)) << 20
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        raise SetupError(
            f"nvidia-smi did not tell the memory of {device}.",
            "Give --device cuda with --memory SIZE, a card's name, or --device cpu.",
        ) from None
