"""What a server must not have left: in its engines once all is quiet, and on the machine once it stops."""

import contextlib
import subprocess
import time
from pathlib import Path

from chaos_rig.cluster import ENGINES, Cluster

_IDLE = {"state": "serving", "sequences": 0, "kv_usage": 0, "leases": 0}
# The engines' own counts, since a router that forgot a sequence would not list it.
_GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting")


def in_engines(cluster: Cluster, patience_s: float) -> list[str]:
    """The last faults and hang-ups are given time to take effect."""
    deadline = time.monotonic() + patience_s
    while (problems := _unsettled(cluster)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return problems


def _unsettled(cluster: Cluster) -> list[str]:
    engines, metrics = cluster.engines(), cluster.front.metrics()
    problems = [
        f"The host {host} did not come back." for host in cluster.hosts() if not cluster.running(host)
    ]
    problems += [
        f"The engine {name} is left with {key} = {value}."
        for name in ENGINES
        for key, idle in _IDLE.items()
        if (value := engines.get(name, {}).get(key)) != idle
    ]
    return problems + [f"{gauge} is left at {metrics[gauge]:g}." for gauge in _GAUGES if metrics[gauge]]


def after_stop(cluster: Cluster, temporary: Path, shared_before: set[Path], patience_s: float) -> list[str]:
    problems = []
    for server in cluster.servers:
        server.process.terminate()
    for server in cluster.servers:
        try:
            if status := server.process.wait(patience_s):
                problems.append(f"The launcher of {server.log.stem} exited with status {status}.")
        except subprocess.TimeoutExpired:
            problems.append(f"The launcher of {server.log.stem} did not stop within {patience_s} s.")
        problems += [f"The process {process.pid} is left." for process in server.processes()]
    files = [*temporary.iterdir(), *_abandoned(shared_memory_files() - shared_before)]
    return problems + [f"{path} is left." for path in files]


def shared_memory_files() -> set[Path]:
    return set(Path("/dev/shm").glob("*"))


def _abandoned(files: set[Path]) -> set[Path]:
    """One that a living process maps, or that has gone again, was made by another program meanwhile."""
    for maps in Path("/proc").glob("[0-9]*/maps") if files else ():
        with contextlib.suppress(OSError):
            mapped = maps.read_text(errors="replace")
            files = {path for path in files if str(path) not in mapped}
    return files & shared_memory_files()


def tracebacks(cluster: Cluster) -> list[str]:
    """Failover would hide a host that crashed by itself."""
    logs = {server.log: server.log.read_text(errors="replace") for server in cluster.servers}
    return [
        f"{path.name} has a traceback:\n{text[text.index('Traceback') :][:3000]}"
        for path, text in logs.items()
        if "Traceback" in text
    ]
