"""Serve a model over OpenAI's API."""

import argparse
import errno
import socket
from pathlib import Path

import uvloop

from greenroom.actors.run_folder import run_folder
from greenroom.actors.supervisor import Supervisor
from greenroom.actors.topologies import SHIPPED, find_topology
from greenroom.cli.flags import add_model_arguments, integer, worker_options
from greenroom.cli.hub import find_checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.logs import configure_logging
from greenroom.spec.machine import allowed_cpus
from greenroom.spec.options import PAGE_TOKENS, SPECULATION_MODES, BatchOptions, Deployment
from greenroom.spec.text_files import read_text
from greenroom.spec.topology import SUPERVISOR, Topology

USAGE = "MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=integer(0, 65535), default=8000, help="0 takes any free one (default: %(default)s)")
    add(
        "--served-model-name", nargs="+", metavar="NAME", help="the model's names in the API (default: MODEL)"
    )
    add("--chat-template", metavar="FILE", help="a Jinja file, or a template itself, in place of the model's")
    add("--topology", default="default", metavar="NAME|FILE", help=f"{', '.join(SHIPPED)}, or a TOML file")
    add_model_arguments(parser)
    add, defaults = parser.add_argument_group("scheduling").add_argument, BatchOptions()
    for flag, kind, meaning in (
        ("max_num_seqs", integer(1, 65536), "the most sequences in a step"),
        ("max_num_batched_tokens", integer(1, 2**20), "the most tokens in a step"),
        ("block_size", integer(PAGE_TOKENS, 1024, PAGE_TOKENS), "tokens in a KV block"),
    ):
        name, default = f"--{flag.replace('_', '-')}", getattr(defaults, flag)
        add(name, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True, help="on by default")
    add(
        "--speculative",
        choices=SPECULATION_MODES,
        default="auto",
        help="auto: suffix decoding, if the topology has a drafter (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    configure_logging(SUPERVISOR)
    # The quick checks come before a download that may take minutes.
    topology = find_topology(arguments.topology)
    _check_cores(topology)
    if arguments.speculative == "suffix" and not topology.actors_of_kind("drafter"):
        raise SetupError(
            "--speculative suffix needs a drafter.", "Add an actor of that kind to the topology."
        )
    chat_template = _read_template(arguments.chat_template)
    with _bind(arguments.host, arguments.port) as listener:
        deployment = Deployment(
            topology=topology,
            checkpoint=find_checkpoint(arguments.model, arguments.revision),
            model_names=tuple(arguments.served_model_name or [arguments.model]),
            chat_template=chat_template,
            speculative=arguments.speculative,
            batch=BatchOptions(**{name: getattr(arguments, name) for name in BatchOptions.__struct_fields__}),
            worker=worker_options(arguments),
        )
        with run_folder() as folder:
            uvloop.run(_supervise(deployment, folder, listener))


async def _supervise(deployment: Deployment, folder: Path, listener: socket.socket) -> None:
    await Supervisor(deployment, folder, listener).run()


def _check_cores(topology: Topology) -> None:
    allowed = allowed_cpus()
    for name, host in topology.hosts.items():
        if missing := set(host.cores or ()) - allowed:
            raise SetupError(
                f"Host {name!r} asks for the cores {sorted(missing)}, which this process may not use.",
                f"Choose its `cores` from {sorted(allowed)}.",
            )


def _read_template(value: str | None) -> str | None:
    return value if value is None or "{" in value else read_text(Path(value))


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} on {host} is already in use.",
                "Stop the program that has it, or choose another --port.",
            ) from None
        raise SetupError(
            f"Cannot listen on {host!r}, port {port}: {error}.",
            "Give --host an address of this machine, and --port one that this user may open.",
        ) from None
