"""The servers: a plain one for the reference, and the one under test, on one node or four."""

import contextlib
import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
from launch import GREENROOM, Json, Server, ServerError

from chaos_rig.network import Network
from chaos_rig.requests import MAX_MODEL_LEN
from greenroom.kv.sizing import kv_bytes_per_token
from greenroom.spec.checkpoint import Checkpoint

FRONT = "front"
ENGINES = {"prefill": "prefill", "left": "decode", "right": "decode"}  # each names its host and its node too
DRAFTERS = {"left-drafter": "left", "right-drafter": "right"}
OFFLOADER = "cache"
_NODE_OF = {FRONT: FRONT, OFFLOADER: "left"} | {name: name for name in ENGINES} | DRAFTERS
_LINK_PORT, _KV_PORT = 7000, 7100
# In tokens. They are small, so that blocks are evicted, sequences preempted and both tiers read.
_POOL, _RAM_TIER, _DISK_TIER = 4096, 8192, 32768


class Site:
    """The folder and the flags that all the servers share."""

    DISK_TIER = "kv"

    def __init__(self, folder: Path, checkpoint: Checkpoint, flags: list[str]) -> None:
        self.folder = folder
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self.token_bytes = kv_bytes_per_token(checkpoint.config, "float16")
        self._flags = [checkpoint.path, "--max-model-len", MAX_MODEL_LEN, "--no-access-log", *flags]

    def start(
        self, name: str, command: list[object], flags: list[object], prefix: Sequence[str] = ()
    ) -> Server:
        arguments = [*command, *self._flags, "--port", 0, *flags]
        return Server(arguments, self.folder / f"{name}.log", self.temporary, prefix)

    @contextlib.contextmanager
    def reference_server(self) -> Iterator[Server]:
        flags: list[object] = ["--kv-cache-size", 8 * _POOL * self.token_bytes, "--speculative", "off"]
        with self.start("reference", ["serve"], flags) as server:
            server.wait_healthy()
            yield server
            server.process.terminate()
            server.process.wait()


def topology(hang_timeout_s: float, addresses: dict[str, str]) -> str:
    """With nodes, if they have addresses."""
    actors: Json = {kind: {"host": FRONT} for kind in ("gateway", "tokenizer", "router")}
    actors["offloader"] = {"host": OFFLOADER}
    for name in ENGINES:
        for kind in ("scheduler", "worker"):
            actors[f"{name}-{kind}"] = {"kind": kind, "host": name, "engine": name}
    actors |= {host: {"kind": "drafter", "host": host, "engine": name} for host, name in DRAFTERS.items()}
    hosts: Json = {host: {"node": node} if addresses else {} for host, node in _NODE_OF.items()}
    for name in ENGINES if addresses else ():
        hosts[name]["kv_port"] = _KV_PORT
    sections = {
        "nodes": {name: {"address": f"{address}:{_LINK_PORT}"} for name, address in addresses.items()},
        "hosts": hosts,
        "engines": {name: {"role": role} for name, role in ENGINES.items()},
        "actors": actors,
    }
    tables = {f"{section}.{name}": table for section, own in sections.items() for name, table in own.items()}
    # A lease is shorter than the hang timeout, so that a pause which goes unnoticed can outlast one.
    tables["supervision"] = {
        "hang_timeout_s": hang_timeout_s,
        "lease_s": hang_timeout_s / 3,
        "max_restarts": 1_000_000,
    }
    return "version = 1\n" + "".join(
        f"\n[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for name, table in tables.items()
    )


class Cluster:
    def __init__(
        self,
        stack: contextlib.ExitStack,
        site: Site,
        network: Network | None,
        hang_timeout_s: float,
        disaggregate: str,
    ) -> None:
        self.network, self.hang_timeout_s = network, hang_timeout_s
        places = {FRONT: (network.own_address, ())} | {n: network.add(n) for n in ENGINES} if network else {}
        path, key = site.folder / "topology.toml", site.folder / "link.key"
        path.write_text(topology(hang_timeout_s, {node: address for node, (address, _) in places.items()}))
        flags: list[object] = [
            *("--disaggregate", disaggregate, "--threads", 1),
            *("--kv-cache-size", _POOL * site.token_bytes, "--kv-ram-size", _RAM_TIER * site.token_bytes),
            *("--kv-disk-dir", site.folder / site.DISK_TIER, "--kv-disk-size", _DISK_TIER * site.token_bytes),
        ]
        self.servers: list[Server] = []
        if network:
            subprocess.run([*GREENROOM, "keygen", key], check=True, capture_output=True)
            for node, (_, enter) in places.items():
                server = site.start(node, ["node", path], [*flags, "--name", node, "--link-key", key], enter)
                self.servers.append(stack.enter_context(server))
        else:
            self.servers.append(
                stack.enter_context(site.start("server", ["serve"], [*flags, "--topology", path]))
            )
        self.front = self.servers[0]
        self.front.wait_healthy(*self.servers[1:])

    def hosts(self) -> dict[str, Json]:
        return {row["host"]: row for row in self.front.get("/admin/actors")}

    def engines(self) -> dict[str, Json]:
        return {row["name"]: row for row in self.front.get("/admin/engines")["engines"]}

    def restarts(self) -> int:
        return sum(row["restarts"] for row in self.hosts().values())

    def running(self, host: str) -> psutil.Process | None:
        """Its process, if it is at work. That object signals no later process that gets the same id."""
        for server in self.servers:
            server.check_running()
        row = self.hosts().get(host)
        if not row or row["state"] != "running":
            return None
        if host in ENGINES and self.engines().get(host, {}).get("state") != "serving":
            return None
        return descendant(row["pid"], [server.process.pid for server in self.servers])


def descendant(pid: int, launchers: list[int]) -> psutil.Process | None:
    """None if it has died or is frozen. An id that came over HTTP is not signalled on trust."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        is_ours = any(parent.pid in launchers for parent in process.parents())
        if process.status() not in ("zombie", "dead", "stopped"):
            if not is_ours:
                raise ServerError(f"The server lists the process {pid}, which is not one of its own.")
            return process
    return None
