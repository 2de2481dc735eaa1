"""Measure the latency and throughput of an OpenAI-compatible server."""

import argparse
import math
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from greenroom.cli.client_flags import base_url, json_object, key_headers
from greenroom.cli.flags import integer
from greenroom.cli.results import result_path, show, write_json, writing
from greenroom.spec.errors import SetupError

USAGE = "URL [options]"

_LENGTHS = {"requests": 32, "input_len": 256, "output_len": 64}
# The options that each workload takes, with their defaults.
_WORKLOADS: dict[str, dict[str, Any]] = {
    "random": _LENGTHS,
    "shared-prefix": _LENGTHS | {"prefix_len": 1024, "prefixes": 4},
    "jsonl": {"file": None, "requests": None, "field": "prompt", "output_len": 64},
    "mooncake": {"file": None, "requests": None, "speed": 1.0, "length_scale": 1.0, "fit_context": None},
}
_TOKEN_IDS = (1000, 10000)  # inside any real vocabulary, and clear of its special tokens
_LIMITS = ("ttft", "tpot", "itl", "e2e")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_CAUSES_SHOWN = 10


def _positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and below a billion")
    return value


def _limit(text: str) -> tuple[str, float]:
    name, colon, value = text.lower().partition(":")
    if name not in _LIMITS or not colon:
        raise argparse.ArgumentTypeError(f"{text!r} is not like ttft:500; the names are {', '.join(_LIMITS)}")
    return name, _positive(value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", type=base_url, help="such as http://127.0.0.1:8000/v1")
    count = integer(1, 10**7)

    add = parser.add_argument_group("requests").add_argument
    add("--model", metavar="NAME", help="default: the first that can generate")
    add("--chat", action="store_true", help="send text to /chat/completions, in place of /completions")
    add("--api-key", metavar="KEY", help="sent as a bearer token")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="fields to set; null drops one")
    add("--timeout", type=_positive, default=600, metavar="SECONDS", help="for each (default: %(default)s)")

    add = parser.add_argument_group("load").add_mutually_exclusive_group().add_argument
    add("--rate", type=_positive, metavar="R", help="requests a second, arriving as a Poisson process")
    add("--concurrency", type=count, metavar="N", help="requests kept open (default: 1, or a trace's times)")

    add = parser.add_argument_group("workload").add_argument
    add("--workload", choices=_WORKLOADS, default="random", help="default: %(default)s")
    add("--seed", type=integer(0), default=0, metavar="N", help="for prompts and arrivals (default: 0)")
    for name, kind, metavar, meaning in (
        ("requests", count, "N", "how many to send, or at most how many lines of a file"),
        ("input_len", count, "N", "a prompt's own tokens"),
        ("output_len", count, "N", "tokens to generate"),
        ("prefix_len", count, "N", "shared-prefix: shared tokens before a prompt's own"),
        ("prefixes", count, "N", "shared-prefix: how many different ones"),
        ("file", Path, "FILE", "jsonl, mooncake: the file to read"),
        ("field", str, "KEY", "jsonl: the key that holds the prompt"),
        ("speed", _positive, "X", "mooncake: replay this many times faster"),
        ("length_scale", _positive, "X", "mooncake: multiply every length"),
        ("fit_context", count, "N", "mooncake: scale lengths down until every request fits"),
    ):
        default = next(options[name] for options in _WORKLOADS.values() if name in options)
        add(
            _flag(name),
            type=kind,
            metavar=metavar,
            help=meaning + (f" (default: {default})" if default else ""),
        )
    add(
        "--token-ids",
        type=integer(0),
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="made-up prompts use ids from LOW to below HIGH (default: {} {})".format(*_TOKEN_IDS),
    )

    add = parser.add_argument_group("results").add_argument
    add("--goodput", type=_limit, nargs="+", default=[], metavar="NAME:MS", help="such as ttft:500 tpot:50")
    add("--json", type=result_path, metavar="FILE", help="write the settings, figures and every request")
    add("--plot", type=result_path, metavar="FILE", help=f"draw the run, as {', '.join(_PLOT_SUFFIXES)}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _workload_options(arguments: argparse.Namespace) -> dict[str, Any]:
    workload, defaults = arguments.workload, _WORKLOADS[arguments.workload]
    given = {
        name: value
        for name, value in vars(arguments).items()
        if value is not None and any(name in options for options in _WORKLOADS.values())
    }
    for name in sorted(given.keys() - defaults.keys()):
        takers = " or ".join(other for other, options in _WORKLOADS.items() if name in options)
        raise SetupError(
            f"The {workload} workload has no use for {_flag(name)}.", f"Give --workload {takers}."
        )
    if "file" in defaults and "file" not in given:
        raise SetupError(f"The {workload} workload reads a file.", "Name it with --file.")
    if "speed" in given and (arguments.rate or arguments.concurrency):
        raise SetupError("--rate and --concurrency replace the times that --speed scales.", "Give only one.")
    return defaults | given


def _token_ids(arguments: argparse.Namespace) -> range:
    if arguments.token_ids and (arguments.chat or arguments.workload == "jsonl"):
        raise SetupError(
            "No token ids are made up with --chat or the jsonl workload.", "Leave out --token-ids."
        )
    if not (token_ids := range(*arguments.token_ids or _TOKEN_IDS)):
        raise SetupError("--token-ids names no ids.", "Give LOW, then a greater HIGH.")
    return token_ids


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise SetupError(f"Cannot draw {path}.", f"End its name with one of {', '.join(_PLOT_SUFFIXES)}.")
    if find_spec("matplotlib") is None:
        raise SetupError(
            "--plot needs matplotlib, which is not installed.",
            "Install Greenroom's `plot` extra, or run `pip install matplotlib` in its environment.",
        )


def run(arguments: argparse.Namespace) -> None:
    # Imported here, since every command loads this module for its flags.
    import uvloop

    from greenroom.cli.bench import client, files, report, workloads

    options, token_ids, headers = (
        _workload_options(arguments),
        _token_ids(arguments),
        key_headers(arguments.api_key),
    )
    if arguments.plot:
        _check_plot(arguments.plot)
    builders: dict[str, Callable[..., list[workloads.Request]]] = {
        "random": workloads.random_requests,
        "shared-prefix": workloads.shared_prefix_requests,
        "jsonl": files.jsonl_requests,
        "mooncake": files.mooncake_requests,
    }
    requests = builders[arguments.workload](**options)
    if arguments.rate:
        requests = workloads.poisson_arrivals(requests, arguments.rate, arguments.seed)
    timed = arguments.rate or arguments.workload == "mooncake"
    concurrency = arguments.concurrency or (None if timed else 1)

    target = client.Target(
        base_url=arguments.url,
        model=arguments.model or uvloop.run(client.first_model(arguments.url, headers, arguments.timeout)),
        headers=headers,
        timeout=arguments.timeout,
        chat=arguments.chat,
        seed=arguments.seed,
        token_ids=token_ids,
        extra_body=arguments.extra_body,
    )
    outcomes = uvloop.run(client.send_all(target, requests, concurrency))
    limits = dict(arguments.goodput)
    summary = report.summarize(outcomes, limits)
    show(report.render(summary))

    if arguments.json:
        used = vars(arguments) | options | {"model": target.model, "concurrency": concurrency}
        settings = {name: value for name, value in used.items() if name not in ("api_key", "json", "plot")}
        write_json(arguments.json, {"settings": settings, **summary, "requests": list(map(vars, outcomes))})
    if arguments.plot:
        from greenroom.cli.bench.plot import save_plot

        title = f"{target.model}: {summary['output_tokens_per_s']:,.1f} output tokens a second"
        with writing(arguments.plot):
            save_plot(arguments.plot, title, outcomes, limits)
    if summary["failed"]:
        causes = [f"{count:>6} x {cause}" for cause, count in summary["failures"].items()]
        if len(causes) > _CAUSES_SHOWN:
            causes[_CAUSES_SHOWN:] = [f"and {len(causes) - _CAUSES_SHOWN} more causes, which --json records"]
        raise SetupError(f"{summary['failed']} of {len(outcomes)} requests failed.", "\n".join(causes))
