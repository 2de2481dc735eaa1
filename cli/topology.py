"""Check and draw a topology, or export it for Kubernetes. Neither opens a model."""

import argparse

from greenroom.actors.topologies import SHIPPED, find_topology
from greenroom.cli.conductor_checks import named_models
from greenroom.cli.deployment import settle_flags
from greenroom.cli.gateway_flags import add_gateway_arguments
from greenroom.cli.kubernetes.settings import add_cluster_arguments
from greenroom.cli.kv_flags import tier_options
from greenroom.cli.served_models import add_served_model_arguments, table_flags
from greenroom.spec.conducting import check_models
from greenroom.spec.errors import SetupError
from greenroom.spec.logs import configure_logging
from greenroom.spec.topology import MAIN_MODEL
from greenroom.spec.topology_drawing import draw

USAGE = "check NAME|FILE | export --kubernetes NAME|FILE [MODEL] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, prog="greenroom topology")
    check = actions.add_parser("check", help="exits with status 1 if the file has a mistake")
    export = actions.add_parser(
        "export",
        help="write manifests that run it with MODEL and the server's flags",
        usage="%(prog)s --kubernetes NAME|FILE [MODEL] [options]",
        allow_abbrev=False,
    )
    for action in (check, export):
        action.add_argument("topology", metavar="NAME|FILE", help=f"{', '.join(SHIPPED)}, or a TOML file")
    # With nargs="?", argparse would settle on no MODEL at the first flag after the topology.
    export.add_argument(
        "model", metavar="MODEL", help="a Hugging Face id, or a path in the pods"
    ).required = False
    add_cluster_arguments(export)
    add_served_model_arguments(export)
    add_gateway_arguments(export)


def run(arguments: argparse.Namespace) -> None:
    if arguments.action == "check":
        _check(arguments)
        return
    from greenroom.cli.kubernetes.export import export  # it imports yaml

    configure_logging("export")
    print(export(arguments), end="")


def _check(arguments: argparse.Namespace) -> None:
    topology = find_topology(arguments.topology)
    tables, nodes = table_flags(topology, arguments.topology), topology.nodes or [""]
    if not tables:  # then it can only be served with a MODEL
        topology = topology.placing(MAIN_MODEL, generates=True)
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
    check_models(topology.conducting, named_models(tables), may_have_more=True)  # MODEL is not known
    print(draw(topology))
