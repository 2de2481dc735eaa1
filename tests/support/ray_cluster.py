"""A real Ray cluster on loopback, which speaks to nothing else."""

import contextlib
import ctypes
import fcntl
import json
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support.server import free_addresses, wait_until

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # its address is 127.0.0.1, with no probe for another
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_health_check_initial_delay_ms": "0",  # a dead node is noticed in seconds
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "3",
}
# As ray.cluster_utils starts one, but without the dashboard's process. Even with the dashboard and usage
# statistics off, that would ask the cloud providers' metadata addresses.
_NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

Node.start_api_server = lambda *arguments, **keywords: None
settings = json.loads(sys.argv[1])
node = Node(RayParams(**settings), head="gcs_server_port" in settings, spawn_reaper=False)
print("The node has started.", flush=True)
signal.pause()
"""
_SETTINGS = {
    "node_ip_address": "127.0.0.1",
    "num_gpus": 0,
    "object_store_memory": 80 << 20,
    "min_worker_port": 0,
    "max_worker_port": 0,
    "dashboard_agent_listen_port": 0,
    "include_dashboard": False,
    "include_log_monitor": False,
    "no_monitor": True,
}
_CLONE_NEWNET, _SIOCSIFFLAGS, _UP_AND_RUNNING = 0x40000000, 0x8914, 0x41


@contextlib.contextmanager
def only_loopback():
    """Moves this thread, and what it starts, into a network of its own, if this user may make one."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as outside:
        if libc.unshare(_CLONE_NEWNET) != 0:
            yield
            return
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
            yield
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


class RayNode:
    def __init__(self, cluster, **settings):
        self.log = cluster.folder / f"node{len(cluster.nodes)}.log"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _NODE, json.dumps(_SETTINGS | settings)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | cluster.env | {"TMPDIR": str(cluster.folder)},
                start_new_session=True,
            )

    def wait_started(self):
        def has_started():
            assert self.process.poll() is None, self.log.read_text()
            return "The node has started." in self.log.read_text()

        wait_until(has_started)
        return self

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def runs(self, pid):
        return pid in [process.pid for process in self.processes()]

    def kill(self):
        """As a machine that loses power: no process has a last word."""
        if self.process.poll() is None:
            doomed = [psutil.Process(self.process.pid), *self.processes()]
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in doomed:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        action(process)
            self.process.wait()


class RayCluster:
    """`with RayCluster(2, 1) as ray:` has a head with two CPUs, and one more node with one."""

    def __init__(self, head_cpus, *other_cpus, env=None):
        self.nodes, self._cpus, self.env = [], (head_cpus, other_cpus), ENVIRONMENT | (env or {})

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(only_loopback())
            self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # short, to hold sockets
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            stack.callback(lambda: [node.kill() for node in reversed(self.nodes)])
            [self.address] = free_addresses(1)
            self.env |= {"RAY_TMPDIR": str(self.folder), "RAY_AUTH_TOKEN": secrets.token_hex(16)}
            self.flags = ("--launcher", "ray", "--ray-address", self.address)
            port = int(self.address.rpartition(":")[2])
            self.nodes.append(RayNode(self, num_cpus=self._cpus[0], gcs_server_port=port))
            self.nodes[0].wait_started()
            for num_cpus in self._cpus[1]:
                self.add(num_cpus).wait_started()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def add(self, num_cpus):
        self.nodes.append(RayNode(self, num_cpus=num_cpus, gcs_address=self.address))
        return self.nodes[-1]

    def ours(self):
        """Greenroom's processes on the living nodes, and the Ray actors that keep them."""
        found = []
        for node in self.nodes:
            for process in node.processes() if node.process.poll() is None else ():
                with contextlib.suppress(psutil.Error):
                    words = " ".join(process.cmdline())
                    found += [process] if "-m greenroom." in words or words.startswith("ray::Keeper") else []
        return found
