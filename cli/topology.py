"""Check a topology, and draw its nodes, hosts, actors, engines and links. It needs no model."""

import argparse

from greenroom.actors.topologies import SHIPPED, find_topology
from greenroom.cli.deployment import settle_flags
from greenroom.cli.kv_flags import tier_options
from greenroom.cli.served_models import table_flags
from greenroom.spec.errors import SetupError
from greenroom.spec.topology_drawing import draw

USAGE = "check NAME|FILE"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["check"], help="exits with status 1 if the file has a mistake")
    parser.add_argument("topology", metavar="NAME|FILE", help=f"{', '.join(SHIPPED)}, or a TOML file")


def run(arguments: argparse.Namespace) -> None:
    topology = find_topology(arguments.topology)
    tables, nodes = table_flags(topology, arguments.topology), topology.nodes or [""]
    for name, flags in tables.items():
        try:
            for node in nodes:
                settle_flags({name: flags}, topology, node)
        except SetupError as error:
            raise SetupError(f"In [models.{name}] of the topology {arguments.topology}: {error}") from None
        topology = topology.placing(name, generates=True)
        if tier_options(flags).any and not topology.serving(name, "offloader"):
            for node in nodes:
                topology = topology.with_offloader(name, node)
    print(draw(topology))
