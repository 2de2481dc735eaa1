"""Run one node of a topology that spans several machines."""

import argparse
import contextlib
import os
import re
import socket
from pathlib import Path

from greenroom.actors.supervisor import Supervisor
from greenroom.actors.topologies import find_topology
from greenroom.cli.deployment import DeploymentPlan
from greenroom.cli.flags import integer
from greenroom.cli.gateway_flags import with_api_servers
from greenroom.cli.parts import completed, flags_of, hosts_on
from greenroom.cli.replicas import seen_from, templates
from greenroom.cli.reservations import Reserved, renumbered, with_devices
from greenroom.cli.serve import add_server_arguments, begin, bind, launch
from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.spec.topology import Topology
from greenroom.transport.curve import read_link_key

USAGE = "TOPOLOGY --name NAME --link-key FILE [MODEL] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "topology", metavar="TOPOLOGY", help="a TOML file with [nodes], or any topology with --address"
    )
    # With nargs="?", argparse would settle on no MODEL at the first flag after TOPOLOGY.
    parser.add_argument(
        "model", metavar="MODEL", help="as for serve, and the same on every node"
    ).required = False
    add = parser.add_argument_group("node").add_argument
    add("--name", required=True, type=_name, help="this node, in the topology")
    add("--link-key", type=Path, metavar="FILE", help="from `greenroom keygen`, and the same on every node")
    add(
        "--listen",
        type=_address,
        metavar="HOST:PORT",
        help="where to listen for other nodes, if its address is forwarded here (default: that address)",
    )
    add("--probes", type=_address, metavar="HOST:PORT", help="answer /live, /started and /ready here")
    add = parser.add_argument_group("under an orchestrator").add_argument
    add("--address", type=_reachable, metavar="HOST:PORT", help="this node's, in place of all of the file's")
    add(
        "--peer",
        type=_peer,
        action="append",
        metavar="NAME=HOST:PORT",
        help="another node's address. The gateway's is enough",
    )
    add(
        "--replica",
        type=_replica,
        metavar="ID",
        help="join as one more copy of its engines, or of its gateway",
    )
    add(
        "--reserved-cpus",
        type=integer(1, 65536),
        metavar="N",
        help="keep to this many. `cores` and `device` then say how many, not which",
    )
    add("--kv-remote-variable", metavar="NAME", help="read --kv-remote from this environment variable")
    add_server_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.link_key is None:
        raise SetupError(
            "Nodes talk only over encrypted links, and no --link-key is given.",
            "Run `greenroom keygen FILE` once, copy the file to every node, and add --link-key FILE.",
        )
    read_link_key(arguments.link_key)
    begin(arguments)
    arguments.kv_remote = remote_url(arguments)
    topology, node = own_topology(arguments)
    reserved = None
    if arguments.reserved_cpus:
        flags = flags_of(arguments, topology)
        topology = with_api_servers(completed(topology, flags), arguments, node)
        topology = with_devices(topology, flags, has_gpus=False)
        hosts = hosts_on(topology, node)
        reserved = Reserved(renumbered(topology, hosts), hosts, flags, arguments.reserved_cpus)
        topology, arguments = reserved.topology, reserved.arguments(arguments)
    plan = DeploymentPlan(arguments, node, str(arguments.link_key.absolute()), topology)

    async def supervise(deployment: Deployment, folder: Path, listener: socket.socket | None) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if arguments.probes:
                host, _, port = arguments.probes.rpartition(":")
                port_for_probes = stack.enter_context(bind(host.strip("[]"), int(port), ("--probes", "port")))
            fitted = reserved.fit(deployment) if reserved else deployment
            supervisor = Supervisor(fitted, folder, listener, arguments.listen)
            if arguments.probes:
                from greenroom.cli.probes import Probes  # aiohttp is slow to import

                probes = Probes(supervisor, node)
                await probes.start(port_for_probes)
                stack.push_async_callback(probes.close)
            await supervisor.run()

    launch(arguments, plan, node, supervise)


def remote_url(arguments: argparse.Namespace) -> str | None:
    """Every user of a machine can read a command line, and so a password in it."""
    given: str | None = arguments.kv_remote
    if (name := arguments.kv_remote_variable) is None:
        return given
    if given is not None:
        raise SetupError("--kv-remote and --kv-remote-variable both give the URL.", "Leave one out.")
    if not (url := os.environ.get(name, "").strip()):
        raise SetupError(
            "--kv-remote-variable names a variable that is unset or empty.", "Put the store's URL in it."
        )
    return url


def own_topology(arguments: argparse.Namespace) -> tuple[Topology, str]:
    topology = find_topology(arguments.topology)
    if arguments.address:
        parts = templates(topology, flags_of(arguments, topology))
        peers = dict(arguments.peer or ())
        return seen_from(parts, arguments.name, arguments.address, peers, arguments.replica)
    if arguments.peer or arguments.replica:
        raise SetupError(
            f"{'--peer' if arguments.peer else '--replica'} needs --address.",
            "Add the address at which the other nodes reach this one.",
        )
    return topology, arguments.name


def _peer(text: str) -> tuple[str, str]:
    name, found, where = text.partition("=")
    if not name or not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=HOST:PORT, such as front=10.0.0.1:7000")
    return name, _reachable(where)


def _reachable(text: str) -> str:
    if _address(text).rpartition(":")[0] in ("0.0.0.0", "[::]"):
        raise argparse.ArgumentTypeError(f"no other node can connect to {text}")
    return text


def _replica(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name of letters, digits, - and _")
    return text


def _name(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _address(text: str) -> str:
    match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})", text)
    if not match or not 0 < int(match[2]) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 0.0.0.0:7000 or [::]:7000")
    return text
