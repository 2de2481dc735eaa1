"""`greenroom simulate run` and `search`: from their flags to what they print and write."""

import argparse
import dataclasses
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from greenroom.cli.bench.files import mooncake_requests
from greenroom.cli.flags import flag_name
from greenroom.cli.results import show, write_json
from greenroom.cli.simulate import report
from greenroom.cli.simulate.costs import Costs, load_costs
from greenroom.cli.simulate.fleets import fleet_of_counts, fleet_of_topology
from greenroom.cli.simulate.search import Counts, Search, Verdict
from greenroom.cli.simulate.simulation import Scenario, simulate
from greenroom.cli.simulate.trace import arrivals
from greenroom.spec.errors import SetupError
from greenroom.spec.options import BatchOptions, RoutingOptions
from greenroom.spec.topology import Role, Topology


def run(arguments: argparse.Namespace) -> None:
    fleet = _fleet(arguments)
    roles = [engine.role for engine in fleet.engines.values()]
    _check_flags(arguments, len(roles) > 1, set(roles) != {"both"})
    scenario = _scenario(arguments)
    if arguments.start_time is not None:
        if not fleet.planner:
            raise SetupError(
                "--start-time is for the planner's engines.", "Give a range, such as --both 1..8."
            )
        scenario = dataclasses.replace(scenario, start_s=arguments.start_time)
    show(report.heading(scenario))
    summary = simulate(scenario, fleet)
    show(report.render(summary))
    _write(arguments, scenario, summary)


def search(arguments: argparse.Namespace) -> None:
    _check_flags(arguments, True, arguments.layout != "replicas")
    scenario, tried = _scenario(arguments), dict[str, dict[str, Any]]()
    show(report.heading(scenario) + "\n")

    def attempt(counts: Counts) -> Verdict:
        tried[report.pools(counts)] = summary = simulate(scenario, fleet_of_counts(counts), gives_up=True)
        verdict = Verdict(not summary["missed"], all(pool["unused"] for pool in summary["engines"].values()))
        why = (
            ", with engines unused, so more would not help"
            if verdict.has_spares and not verdict.holds
            else ""
        )
        show(f"{report.pools(counts):<30}{report.verdict(summary)}{why}")
        return verdict

    finder, fewest = Search(attempt, arguments.max_engines), {}
    for layout, find in (("replicas", finder.replicas), ("pd", finder.pools)):
        if arguments.layout in (None, layout):
            fewest[layout] = find()
    found = [counts for counts in fewest.values() if counts]
    best = min(found, key=lambda counts: sum(counts.values()), default=None)
    summary = tried[report.pools(best)] if best else {}
    if best:
        lines = (
            f"Fewest as {name}: {report.pools(each) if each else 'none'}" for name, each in fewest.items()
        )
        show("\n".join(["", *lines, "", report.render(summary)]))
    _write(arguments, scenario, {"fewest": fewest, **summary})
    if not best:
        raise SetupError(
            f"In simulation, no fleet of up to {arguments.max_engines:,} engines holds the targets.",
            "Raise --max-engines if the search reached it. If engines were unused, "
            "try --routing round-robin, or relax the target that was missed.",
        )


def _fleet(arguments: argparse.Namespace) -> Topology:
    ranges: dict[Role, tuple[int, int]] = {
        role: given for role in get_args(Role) if (given := getattr(arguments, role))
    }
    if arguments.topology is None:
        least, most = ({role: given[end] for role, given in ranges.items()} for end in (0, 1))
        return fleet_of_counts(least or {"both": 1}, most)
    if ranges:
        raise SetupError(f"--topology and --{next(iter(ranges))} both give the engines.", "Leave one out.")
    return fleet_of_topology(arguments.topology)


def _check_flags(arguments: argparse.Namespace, has_several: bool, has_roles: bool) -> None:
    for key in ("routing", "kv_bandwidth"):
        if getattr(arguments, key) is not None and not has_several:
            raise SetupError(f"{flag_name(key)} needs several engines.", "Leave it out, or give --both 2.")
    if arguments.disaggregate and not has_roles:
        raise SetupError("--disaggregate needs prefill or decode engines.", "Leave it out.")
    if has_roles and not arguments.enable_prefix_caching:
        raise SetupError(
            "Prefill and decode engines need prefix caching.",
            "Leave out --no-enable-prefix-caching, or use only --both, or in a search --layout replicas.",
        )


def _costs(arguments: argparse.Namespace) -> Costs:
    costs = load_costs(arguments.costs)
    cache = costs.cache.with_block_size(arguments.block_size or costs.cache.block_size)
    if arguments.kv_cache_size is not None:
        cache = replace(cache, blocks=arguments.kv_cache_size // cache.block_bytes)
    if cache.longest_sequence < 2:
        raise SetupError("The KV cache has no room for a sequence.", "Raise --kv-cache-size.")
    if arguments.kv_bandwidth == 0:
        raise SetupError("--kv-bandwidth is 0.", "Give bytes a second, such as 25GB.")
    return replace(
        costs,
        cache=cache,
        engine=replace(
            costs.engine, step_tokens=arguments.max_num_batched_tokens or costs.engine.step_tokens
        ),
        transfer=replace(
            costs.transfer, link_bytes_per_s=arguments.kv_bandwidth or costs.transfer.link_bytes_per_s
        ),
    )


def _scenario(arguments: argparse.Namespace) -> Scenario:
    costs = _costs(arguments)
    shaping = {key: getattr(arguments, key) for key in ("requests", "speed", "length_scale", "fit_context")}
    load = arrivals(mooncake_requests(file=arguments.trace, **shaping), arguments.copies, arguments.duration)
    lengths, context = [each.prompt_tokens + each.max_tokens for each in load], costs.cache.longest_sequence
    if too_long := sum(length > context for length in lengths):
        raise SetupError(
            f"{too_long:,} requests need more than an engine's {context:,} tokens, up to {max(lengths):,}.",
            f"Give --fit-context {context}, or raise the costs' max_model_len and the cache's size.",
        )
    batch = BatchOptions(
        max_num_seqs=arguments.max_num_seqs,
        max_num_batched_tokens=costs.engine.step_tokens,
        block_size=costs.cache.block_size,
        enable_prefix_caching=arguments.enable_prefix_caching,
    )
    routing = RoutingOptions(
        policy=arguments.routing or RoutingOptions().policy,
        disaggregate=arguments.disaggregate or RoutingOptions().disaggregate,
        ttft_target_s=arguments.ttft_target,
        itl_target_s=arguments.itl_target,
    )
    return Scenario(load, costs, batch, routing, arguments.percentile)


def _write(arguments: argparse.Namespace, scenario: Scenario, figures: dict[str, Any]) -> None:
    if arguments.json:
        settings = {name: value for name, value in vars(arguments).items() if name != "json"}
        costs = msgspec.to_builtins(scenario.costs)
        write_json(arguments.json, {"simulation": True, "settings": settings, "costs": costs, **figures})
