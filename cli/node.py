"""Run one node of a topology that spans several machines."""

import argparse
import re
from pathlib import Path

from greenroom.cli.serve import add_server_arguments, launch
from greenroom.spec.errors import SetupError
from greenroom.transport.curve import read_link_key

USAGE = "TOPOLOGY --name NAME --link-key FILE [MODEL] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topology", metavar="TOPOLOGY", help="a TOML file with [nodes]")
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
    add_server_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.link_key is None:
        raise SetupError(
            "Nodes talk only over encrypted links, and no --link-key is given.",
            "Run `greenroom keygen FILE` once, copy the file to every node, and add --link-key FILE.",
        )
    read_link_key(arguments.link_key)
    launch(arguments, arguments.name, str(arguments.link_key.absolute()), arguments.listen)


def _name(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _address(text: str) -> str:
    match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})", text)
    if not match or not 0 < int(match[2]) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 0.0.0.0:7000 or [::]:7000")
    return text
