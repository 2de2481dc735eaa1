"""The entry point, where an error that a person can fix becomes a message and an exit status."""

import argparse
import re
import sys
from importlib import import_module

from greenroom.spec.errors import SetupError

# Each module has a docstring, `USAGE`, `add_arguments(parser)` and `run(arguments)`.
COMMANDS = {
    "serve": "serve",
    "plan": "plan.command",
    "node": "node",
    "keygen": "keygen",
    "topology": "topology",
    "chat": "chat.command",
    "replay": "replay.command",
    "bench": "bench.command",
    "simulate": "simulate.command",
    "eval": "evaluate",
    "cache": "cache",
    "train-drafter": "train_drafter.command",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="greenroom", description="An LLM inference server.", allow_abbrev=False
    )
    # A command imports only what it needs, so that a server starts sooner.
    if not (names := COMMANDS.keys() & sys.argv[1:2]):
        from importlib import metadata

        parser.add_argument("--version", action="version", version=metadata.version("greenroom"))
    modules = {name: import_module(f"greenroom.cli.{COMMANDS[name]}") for name in names or COMMANDS}
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in modules.items():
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
        modules[arguments.command].run(arguments)
    except SetupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
