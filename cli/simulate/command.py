"""Simulate a fleet of engines on a trace, and find how many hold your latency targets."""

import argparse
import io
import sys
from pathlib import Path
from pkgutil import resolve_name

from greenroom.actors.topologies import SHIPPED
from greenroom.cli.flags import add_loading_arguments, add_model_argument, integer, number, seconds, size
from greenroom.cli.results import result_path
from greenroom.cli.simulate.costs import ESTIMATES
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.options import DISAGGREGATION_MODES, ROUTING_POLICIES, BatchOptions, RoutingOptions

USAGE = "fit MODEL --output FILE | run TRACE --costs FILE | search TRACE --costs FILE  [options]"
MOST_ENGINES = 4096

_positive = number(lambda value: 1e-6 <= value <= 1e6, "from 0.000001 to 1000000")


def _range(text: str) -> tuple[int, int]:
    first, dots, last = text.partition("..")
    least = integer(1, MOST_ENGINES)(first)
    return least, integer(least, MOST_ENGINES)(last) if dots else least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION", prog=parser.prog)

    def action(name: str, usage: str, meaning: str, function: str) -> argparse.ArgumentParser:
        own = actions.add_parser(
            name, usage=f"%(prog)s {usage} [options]", help=meaning, description=meaning, allow_abbrev=False
        )
        own.set_defaults(function=f"greenroom.cli.simulate.{function}")
        return own

    _add_fit_arguments(
        action("fit", "MODEL --output FILE", "measure a model's costs on this machine", "fit:run")
    )

    own = action("run", "TRACE --costs FILE", "simulate one fleet", "actions:run")
    add = own.add_argument_group("engines (default: one that does both)").add_argument
    add("--topology", metavar="NAME|FILE", help=f"{', '.join(SHIPPED)}, or a TOML file")
    for role in ("both", "prefill", "decode"):
        add(
            f"--{role}",
            type=_range,
            metavar="N[..M]",
            help=f"with the role {role}; the planner may go up to M",
        )
    add("--start-time", type=seconds, metavar="SECONDS", help="of an engine that it adds (default: 60)")
    _add_scenario_arguments(own)

    own = action(
        "search", "TRACE --costs FILE", "find the fewest engines that hold the targets", "actions:search"
    )
    add = own.add_argument_group("engines").add_argument
    add("--layout", choices=("replicas", "pd"), help="search only this one")
    add("--max-engines", type=integer(1, MOST_ENGINES), default=256, metavar="N", help="default: %(default)s")
    _add_scenario_arguments(own)


def _add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add = parser.add_argument_group("measurement").add_argument
    add("--output", type=result_path, required=True, metavar="FILE", help="the cost file to write")
    add("--engines", type=integer(1, 64), default=1, metavar="N", help="that share this device (default: 1)")
    add("--context", type=integer(2), metavar="N", help="the longest to time (default: 8 full steps' tokens)")
    add("--seconds", type=seconds, default=60.0, metavar="SECONDS", help="roughly (default: %(default)g)")
    _add_batch_arguments(parser, BatchOptions().block_size, "as for serve")
    add_loading_arguments(parser)


def _add_scenario_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, metavar="TRACE", help="requests in Mooncake's JSON Lines format")
    add = parser.add_argument
    add("--costs", required=True, metavar="FILE", help=f"from `fit`, or an estimate: {', '.join(ESTIMATES)}")
    add("--json", type=result_path, metavar="FILE", help="write the settings and figures")

    add = parser.add_argument_group("load").add_argument
    add("--requests", type=integer(1), metavar="N", help="read at most this many lines")
    add("--speed", type=_positive, default=1.0, metavar="X", help="replay this many times faster")
    add("--length-scale", type=_positive, default=1.0, metavar="X", help="multiply every length")
    add("--fit-context", type=integer(1), metavar="N", help="scale lengths down until every request fits")
    add("--copies", type=integer(1, 4096), default=1, metavar="N", help="at once, with no prefix in common")
    add("--duration", type=seconds, metavar="SECONDS", help="for which requests arrive (default: all do)")

    add, defaults = parser.add_argument_group("targets").add_argument, RoutingOptions()
    for flag, meaning, default in (
        ("--ttft-target", "time to a first token", defaults.ttft_target_s),
        ("--itl-target", "time between tokens", defaults.itl_target_s),
    ):
        add(
            flag, type=seconds, default=default, metavar="SECONDS", help=f"the {meaning} (default: {default})"
        )
    percent = number(lambda value: 0 < value <= 100, "above 0 and at most 100")
    add("--percentile", type=percent, default=90.0, metavar="P", help="that must hold each (default: 90)")

    add = _add_batch_arguments(parser, None, "as for serve (default: as in the cost file)").add_argument
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True, help="on by default")
    add("--routing", choices=ROUTING_POLICIES, help=f"default: {defaults.policy}")
    add("--disaggregate", choices=DISAGGREGATION_MODES, help=f"default: {defaults.disaggregate}")
    add("--kv-cache-size", type=size, metavar="SIZE", help="of each engine")
    add("--kv-bandwidth", type=size, metavar="SIZE", help="bytes a second into each engine, such as 25GB")


def _add_batch_arguments(
    parser: argparse.ArgumentParser, block_size: int | None, title: str
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(title)
    for flag, kind, default, meaning in (
        ("--max-num-seqs", integer(1, 65536), BatchOptions().max_num_seqs, "the most sequences in a step"),
        ("--max-num-batched-tokens", integer(1, 2**20), 0, "the most tokens in a step"),
        ("--block-size", integer(PAGE_TOKENS, 1024, PAGE_TOKENS), block_size, "tokens in a KV block"),
    ):
        group.add_argument(flag, type=kind, default=default, metavar="N", help=meaning)
    return group


def run(arguments: argparse.Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a description may be beyond the locale
    resolve_name(vars(arguments).pop("function"))(
        arguments
    )  # only now, since every command loads this module
