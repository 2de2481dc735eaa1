"""The memory, cores and devices that this process may really use, inside a container too."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

# The limit's file, the usage's file, and the memory.stat entries of page cache, which is reclaimable.
_MEMORY_FILES = (
    ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    ("", "memory.high", "memory.current", ("inactive_file", "active_file")),  # beyond it, a process crawls
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)
_GPU_DRIVER_FILES = ("dev/nvidiactl", "dev/kfd", "dev/dxg")  # NVIDIA, AMD, and either under WSL


@dataclass(frozen=True)
class DeviceMemory:
    """A GPU's bytes: all, free, and then those that this worker holds."""

    total: int
    free: int
    context: int  # the driver's, for this process
    tensors: int
    code: int  # graphs and loaded kernels

    @property
    def held(self) -> int:
        return self.context + self.tensors + self.code


def parse_device(text: str) -> str | None:
    """In its one spelling, or None for "auto"."""
    if not (match := re.fullmatch(r"auto|cpu|(cuda)(?::([0-9]{1,4}))?", text)):
        raise ValueError(f"{text!r} is not auto, cpu, cuda or cuda:N (an AMD card is cuda too)")
    return f"cuda:{int(match[2] or 0)}" if match[1] else None if text == "auto" else text


def may_have_gpu(root: Path = Path("/")) -> bool:
    """Only torch can say for sure, and importing it takes seconds."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any((root / name).exists() for name in _GPU_DRIVER_FILES)


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set a limit. "" is version 2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controller / part for part in (own, *own.parents))


def _page_cache(folder: Path, entries: tuple[str, ...]) -> int:
    try:
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:  # some sandboxes show a limit but no statistics
        return 0
    return sum(int(stat.get(entry, 0)) for entry in entries)


def free_memory(root: Path = Path("/")) -> int:
    free = [int(psutil.virtual_memory().available)]
    for controller, limit_file, usage_file, cache_entries in _MEMORY_FILES:
        for folder in _cgroup_folders(controller, root):
            with contextlib.suppress(OSError, ValueError):  # no such file, or a limit of "max"
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                free.append(limit - usage + _page_cache(folder, cache_entries))
    return max(0, min(free))


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores(root: Path = Path("/"), among: set[int] | None = None) -> int:
    """Physical cores, since a second thread on a core adds no arithmetic, within any CPU quota."""
    cores = set()
    for cpu in among or allowed_cpus():
        try:
            cores.add((root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text())
        except OSError:
            cores.add(str(cpu))
    limits = [len(cores)]
    for controller, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        for folder in _cgroup_folders(controller, root):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)
