#!/usr/bin/env python3
"""Measures ways to share work between two engines of one core each, in real servers over HTTP.

.venv/bin/python scripts/engines.py interference|turns [options] [serve's flags]
"""

import argparse
import signal
import sys

from engines_rig import interference, turns
from engines_rig.arena import open_arena
from launch import SMOL, ServerError

from greenroom.cli.bench.client import ReplyError
from greenroom.cli.flags import integer
from greenroom.spec.errors import SetupError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    measures = parser.add_subparsers(required=True)
    for name, module in (("interference", interference), ("turns", turns)):
        own = measures.add_parser(
            name,
            help=module.__doc__,
            allow_abbrev=False,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        own.set_defaults(measure=module.measure)
        own.add_argument("--model", default=SMOL, help="a folder, a file or a name on the hub")
        own.add_argument("--seed", type=int, default=0, help="of the prompts and their times")
        own.add_argument(
            "--seconds",
            type=integer(0),
            default=330,
            help="no further round begins that would end after this",
        )
        module.add_arguments(own)
    arguments, flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    try:
        with open_arena(arguments.model, flags, arguments.seed, arguments.seconds) as arena:
            arguments.measure(arena, arguments)
    except (SetupError, ServerError, ReplyError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
