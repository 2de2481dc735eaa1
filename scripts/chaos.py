#!/usr/bin/env python3
"""Kills, freezes and cuts off the parts of a server under load, and checks that no client could tell.

.venv/bin/python scripts/chaos.py --streams 500 --faults 50 --seed 0 [--namespaces] [serve's flags]
"""

import argparse
import asyncio
import contextlib
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from chaos_rig import leaks, network
from chaos_rig.cluster import Cluster, Site
from chaos_rig.faults import Storm, plan_faults
from chaos_rig.requests import make_requests
from chaos_rig.streams import Stream, judge, reference_streams
from launch import SMOL, ServerError

from greenroom.cli.flags import integer, number
from greenroom.cli.hub import find_checkpoint
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import DISAGGREGATION_MODES

_MOST_SHOWN = 10
_COUNTERS = {
    "greenroom:replays": "sequences replayed",
    "greenroom:disaggregated": "handed over",
    "greenroom:transferred_tokens": "tokens transferred",
    "greenroom:failed_transfers": "transfers failed",
    "greenroom:expired_leases": "leases expired",
    "greenroom:kv_tier_hits": "tokens read from tiers",
    "vllm:spec_decode_num_accepted_tokens": "draft tokens accepted",
    "vllm:num_preemptions": "preemptions",
}


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--streams", type=integer(1), default=500, help="requests in all")
    add("--faults", type=integer(1), default=50, help="spread evenly among them")
    add("--seed", type=int, default=0, help="decides the requests and the faults, though not their timing")
    add("--model", default=SMOL, help="a folder, a file or a name on the hub")
    add("--namespaces", action="store_true", help="run four nodes in network namespaces, and partition them")
    add("--disaggregate", choices=DISAGGREGATION_MODES, default="always", help="for the server under test")
    add(
        "--hang-timeout",
        type=number(lambda seconds: 0.5 <= seconds <= 60, "of seconds from 0.5 to 60"),
        default=2.0,
        help="the supervisor's, in seconds; the faults' lengths follow it",
    )
    add("--patience", type=integer(1), default=120, help="seconds without progress that end the run")
    add(network.INSIDE_FLAG, action="store_true", help=argparse.SUPPRESS)
    arguments, flags = parser.parse_known_args()
    if arguments.faults > arguments.streams:
        parser.error("each fault needs a stream to land on: give at most as many --faults as --streams")
    return arguments, flags


def run(arguments: argparse.Namespace, flags: list[str], checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Prints what happened, and returns what was wrong."""
    shared_memory = leaks.shared_memory_files()
    site = Site(folder, checkpoint, flags)
    with contextlib.ExitStack() as stack:
        net = stack.enter_context(network.Network()) if arguments.namespaces else None
        requests = make_requests(arguments.streams, arguments.seed, checkpoint.config.vocab_size)
        with site.reference_server() as server:
            references = asyncio.run(reference_streams(server.url, requests, arguments.patience))
        cluster = Cluster(stack, site, net, arguments.hang_timeout, arguments.disaggregate)
        streams = [Stream(request) for request in requests]
        faults = plan_faults(arguments.faults, arguments.seed, partitions=arguments.namespaces)
        storm = Storm(cluster, arguments.patience, stack.enter_context((folder / "faults.log").open("w")))
        began = time.monotonic()
        problems = asyncio.run(storm.run(streams, references, faults))

        verdicts = [judge(*pair) for pair in zip(streams, references, strict=True)]
        print(
            f"Streams: {_tally(Counter(word for word, _ in verdicts))}, in {time.monotonic() - began:.0f} s"
        )
        print(f"Faults: {_tally(storm.landed)}; {storm.num_among_streams} among open streams")
        problems += [problem for _, problem in verdicts if problem]
        metrics = cluster.front.metrics()
        counts = [f"{metrics.get(f'{key}_total', 0):.0f} {name}" for key, name in _COUNTERS.items()]
        print(f"Server: {cluster.restarts()} hosts restarted, {', '.join(counts)}")
        problems += leaks.in_engines(cluster, arguments.patience)
        problems += leaks.after_stop(cluster, site.temporary, shared_memory, arguments.patience)
        return problems + leaks.tracebacks(cluster)


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"


def main() -> None:
    arguments, flags = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    try:
        checkpoint = find_checkpoint(arguments.model)
        if arguments.namespaces and not arguments.inside_namespace:
            network.restart_inside("--model", str(checkpoint.path))  # the hub is out of reach from there
    except SetupError as error:
        sys.exit(f"error: {error}")
    folder = Path(tempfile.mkdtemp(prefix="chaos-", dir="/tmp"))  # short, to hold the servers' sockets
    try:
        problems = run(arguments, flags, checkpoint, folder)
    except (SetupError, ServerError, OSError) as error:
        problems = [str(error)]
    except KeyboardInterrupt:
        problems = ["Interrupted."]
    finally:
        shutil.rmtree(folder / Site.DISK_TIER, ignore_errors=True)
    if problems:
        print(*problems[:_MOST_SHOWN], sep="\n")
        sys.exit(f"FAILED with seed {arguments.seed}. Problems: {len(problems)}. The logs are in {folder}")
    shutil.rmtree(folder)
    print("Passed: no stream was lost or altered, and nothing was left behind.")


if __name__ == "__main__":
    main()
