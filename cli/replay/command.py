"""Run a recorded request again and compare the answers, or see what another topology would decide."""

import argparse
import os
import sys
from pathlib import Path

from greenroom.cli.client_flags import base_url
from greenroom.spec.errors import SetupError

USAGE = "ID|--all [options]"

_DIFFERENT, _TROUBLE = 1, 2  # as diff exits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", nargs="?", metavar="ID", help="the `id` of a response. The calls made for it are replayed too")
    add("--all", action="store_true", help="every record that the key may read, or that the file holds")
    add("--file", type=Path, metavar="FILE|DIR", help="take records from here, and not from the server")
    add("--url", type=base_url, default="http://127.0.0.1:8000/v1", help="default: %(default)s")
    add("--api-key", metavar="KEY", help="default: $GREENROOM_API_KEY or $VLLM_API_KEY")
    add_change = parser.add_mutually_exclusive_group().add_argument
    add_change("--model", metavar="NAME", help="run on this model, in place of the record's")
    add_change("--topology", metavar="FILE", help="show what its [auto] table would decide, and run nothing")
    add("--json", action="store_true", help="print a line of JSON for each record")


def run(arguments: argparse.Namespace) -> None:
    # Imported here, since every command loads this module for its flags.
    from greenroom.cli.chat.screen import neutralised
    from greenroom.cli.replay.answers import replay_answers
    from greenroom.cli.replay.sources import Source

    try:
        if (arguments.id is None) != arguments.all:
            raise SetupError("Name one request, or ask for all.", "Give an ID or --all, but not both.")
        if arguments.topology is None:
            is_same = replay_answers(Source(arguments), arguments)
        else:
            from greenroom.cli.replay.policies import replay_policy

            is_same = replay_policy(Source(arguments), arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        sys.exit(_TROUBLE)
    except SetupError as error:  # it may quote a server or a file
        print(f"error: {neutralised(str(error))}", file=sys.stderr)
        sys.exit(_TROUBLE)
    sys.exit(0 if is_same else _DIFFERENT)
