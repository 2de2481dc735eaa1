"""Serve models over OpenAI's and Anthropic's APIs."""

import argparse
import contextlib
import errno
import resource
import socket
from collections.abc import Callable, Coroutine
from pathlib import Path

import uvloop

from greenroom.actors.run_folder import run_folder
from greenroom.actors.supervisor import Supervisor
from greenroom.actors.topologies import SHIPPED
from greenroom.cli.deployment import DeploymentPlan
from greenroom.cli.flags import add_model_argument, integer
from greenroom.cli.gateway_flags import add_gateway_arguments
from greenroom.cli.served_models import add_served_model_arguments
from greenroom.spec.errors import SetupError
from greenroom.spec.logs import configure_logging
from greenroom.spec.options import Deployment
from greenroom.spec.topology import SUPERVISOR

USAGE = "[MODEL] [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, optional=True)
    meaning = f"{', '.join(SHIPPED)}, or a TOML file"
    add = add_server_arguments(parser).add_argument
    add("--topology", default="default", metavar="NAME|FILE", help=meaning)
    add(
        "--launcher",
        choices=("local", "ray"),
        default="local",
        help="ray places the engines on a Ray cluster (default: %(default)s)",
    )
    add("--ray-address", metavar="HOST:PORT", help="its head (default: $RAY_ADDRESS, or this machine's Ray)")


def add_server_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The flags that `node` has too. Returns their first group."""
    group = parser.add_argument_group("server")
    add = group.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=integer(0, 65535), default=8000, help="0 takes any free one (default: %(default)s)")
    add("--trust-remote-code", action="store_true", help=argparse.SUPPRESS)  # to say why it is refused
    add_served_model_arguments(parser)
    add_gateway_arguments(parser)
    return group


def run(arguments: argparse.Namespace) -> None:
    begin(arguments)
    if arguments.launcher == "ray":
        from greenroom.cli.ray_launcher.driver import serve_on_ray  # it imports this module

        serve_on_ray(arguments)
    elif arguments.ray_address is not None:
        raise SetupError("--ray-address needs --launcher ray.", "Add that, or leave it out.")
    else:
        launch(arguments, DeploymentPlan(arguments))


def begin(arguments: argparse.Namespace) -> None:
    configure_logging(SUPERVISOR, arguments.log_format)
    if arguments.trust_remote_code:
        raise SetupError(
            "--trust-remote-code is not supported: Greenroom never runs a checkpoint's code.",
            "Leave it out. No model that Greenroom serves needs it.",
        )


async def _supervise(deployment: Deployment, folder: Path, listener: socket.socket | None) -> None:
    await Supervisor(deployment, folder, listener).run()


def launch(
    arguments: argparse.Namespace,
    plan: DeploymentPlan,
    node: str = "",
    supervise: Callable[[Deployment, Path, socket.socket | None], Coroutine[None, None, None]] = _supervise,
) -> None:
    """Runs a node's hosts, or all of a topology that has no nodes, until they are stopped."""
    _allow_many_connections()
    has_gateway = bool(plan.topology.gateways_on(node))
    # A busy port is reported before a download that may take minutes.
    with bind(arguments.host, arguments.port) if has_gateway else contextlib.nullcontext() as listener:
        deployment = plan.build()
        with run_folder() as folder:
            uvloop.run(supervise(deployment, folder, listener))


def _allow_many_connections() -> None:
    """Each is an open file, and the usual soft limit is 1,024."""
    with contextlib.suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def bind(host: str, port: int, flags: tuple[str, str] = ("--host", "--port")) -> socket.socket:
    """`flags` are those that gave the two."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} on {host} is already in use.",
                f"Stop the program that has it, or choose another {flags[1]}.",
            ) from None
        raise SetupError(
            f"Cannot listen on {host!r}, port {port}: {error}.",
            f"Give {flags[0]} an address of this machine, and {flags[1]} one that this user may open.",
        ) from None
