"""A network of namespaces that can be partitioned.

The script first moves to a namespace of its own, which holds the bridge and the gateway's node, so the
machine's interfaces are out of its reach. No namespace has a name: each ends with its last process.
"""

import json
import os
import shutil
import subprocess
import sys
from typing import NoReturn

from greenroom.spec.errors import SetupError

INSIDE_FLAG = "--inside-namespace"
_BRIDGE = "bridge0"
_SUBNET = "10.77.0"


def unshare_command() -> list[str]:
    """What runs a command in a new network namespace, with the right to make more."""
    if all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        for command in (["unshare", "--net"], ["unshare", "--user", "--map-root-user", "--net"]):
            trial = [*command, "sh", "-c", "ip link add type bridge && ip link add type veth"]
            if subprocess.run(trial, capture_output=True).returncode == 0:
                return command
    raise SetupError(
        "Cannot make network namespaces with a bridge and veth pairs here.",
        "Install iproute2 and util-linux, and run as root or allow user namespaces.",
    )


def restart_inside(*more_arguments: str) -> NoReturn:
    os.execvp("unshare", [*unshare_command(), *sys.orig_argv, INSIDE_FLAG, *more_arguments])


def _ip(words: str, prefix: tuple[str, ...] = ()) -> str:
    done = subprocess.run([*prefix, "ip", *words.split()], capture_output=True, text=True)
    if done.returncode:
        raise SetupError(f"`ip {words}` failed: {done.stderr.strip()}")
    return done.stdout


def check_unused(interfaces: list[dict[str, list[object]]]) -> None:
    """In a new namespace even the loopback is down."""
    if any("UP" in each["flags"] or each["addr_info"] for each in interfaces):
        raise SetupError(
            "This network namespace is in use, so it is left alone.", f"Leave out {INSIDE_FLAG}."
        )


class Network:
    own_address = f"{_SUBNET}.1"

    def __init__(self) -> None:
        check_unused(json.loads(_ip("-json address")))
        self._holders: list[subprocess.Popen[bytes]] = []
        _ip("link set lo up")
        _ip(f"link add {_BRIDGE} address 02:00:00:00:00:01 type bridge")  # or it would follow its ports'
        _ip(f"address add {self.own_address}/24 dev {_BRIDGE}")
        _ip(f"link set {_BRIDGE} up")

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *exception: object) -> None:
        for holder in self._holders:
            holder.communicate()

    def add(self, node: str) -> tuple[str, tuple[str, ...]]:
        """Gives a node a namespace. Returns its address, and the words that run a command in it."""
        # The holder speaks once it is inside, and ends when its input closes, as it does if we are killed.
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holders.append(holder)
        if not (holder.stdout and holder.stdout.readline()):
            raise SetupError(f"Cannot make a network namespace for the node {node}.")
        address, enter = (
            f"{_SUBNET}.{len(self._holders) + 1}",
            ("nsenter", f"--net=/proc/{holder.pid}/ns/net"),
        )
        _ip(f"link add to-{node} type veth peer name eth0 netns {holder.pid}")
        _ip(f"link set to-{node} master {_BRIDGE} up")
        for words in ("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"):
            _ip(words, enter)
        return address, enter

    def cut_off(self, node: str, is_cut: bool) -> None:
        """Its link stays up and its packets vanish, so nothing but silence tells either side."""
        _ip(f"link set to-{node} {'nomaster' if is_cut else f'master {_BRIDGE}'}")

    def separate(self, nodes: list[str], is_cut: bool) -> None:
        """These cannot reach one another, though the gateway's node reaches them all."""
        for node in nodes:
            _ip(f"link set to-{node} type bridge_slave isolated {'on' if is_cut else 'off'}")
