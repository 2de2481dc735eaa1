"""Make the key with which the nodes of a cluster recognise each other and encrypt their links."""

import argparse
from pathlib import Path

from greenroom.transport.curve import write_link_key

USAGE = "FILE"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a new file, which only you will be able to read"
    )


def run(arguments: argparse.Namespace) -> None:
    write_link_key(arguments.file)
    print(f"Wrote {arguments.file}. Copy it to every node, and name it there with --link-key.")
