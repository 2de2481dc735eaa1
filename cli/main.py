"""The entry point, where an error that a person can fix becomes a message and an exit status."""

import argparse
import re
import sys
from importlib import metadata

from greenroom.cli import cache, evaluate, keygen, node, serve, topology
from greenroom.cli.bench import command as bench
from greenroom.cli.chat import command as chat
from greenroom.cli.plan import command as plan
from greenroom.cli.replay import command as replay
from greenroom.cli.simulate import command as simulate
from greenroom.cli.train_drafter import command as train_drafter
from greenroom.spec.errors import SetupError

# Each module has a docstring, `USAGE`, `add_arguments(parser)` and `run(arguments)`.
COMMANDS = {
    "serve": serve,
    "plan": plan,
    "node": node,
    "keygen": keygen,
    "topology": topology,
    "chat": chat,
    "replay": replay,
    "bench": bench,
    "simulate": simulate,
    "eval": evaluate,
    "cache": cache,
    "train-drafter": train_drafter,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="greenroom", description="An LLM inference server.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=metadata.version("greenroom"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        usage = f"%(prog)s {module.USAGE}"
        module.add_arguments(
            commands.add_parser(
                name, help=module.__doc__, description=module.__doc__, usage=usage, allow_abbrev=False
            )
        )
    arguments, unknown = parser.parse_known_args()
    if unknown:  # after a mistyped --kv-remote, one of them is a URL that may hold a password
        words = (re.sub(r"://.*", "://...", word) for word in unknown)
        parser.error(f"unrecognized arguments: {' '.join(words)}")
    try:
        COMMANDS[arguments.command].run(arguments)
    except SetupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
