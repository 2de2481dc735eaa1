"""The flags that say how a model's engines share its work."""

import argparse

from greenroom.cli.flags import flag_name, seconds
from greenroom.spec.errors import SetupError
from greenroom.spec.options import DISAGGREGATION_MODES, KV_TRANSFERS, ROUTING_POLICIES, RoutingOptions
from greenroom.spec.topology import Topology

_TARGETS = ("ttft_target", "itl_target")
HANDOFF_FLAGS = ("disaggregate", *_TARGETS, "kv_transfer")


def add_routing_arguments(parser: argparse.ArgumentParser) -> None:
    add, defaults = parser.add_argument_group("several engines").add_argument, RoutingOptions()
    add("--routing", choices=ROUTING_POLICIES, help=f"how an engine is chosen (default: {defaults.policy})")
    add(
        "--disaggregate",
        choices=DISAGGREGATION_MODES,
        help=f"when a prefill engine computes a prompt (default: {defaults.disaggregate})",
    )
    for flag, meaning, default in (
        ("--ttft-target", "time to a first token", defaults.ttft_target_s),
        ("--itl-target", "time between tokens", defaults.itl_target_s),
    ):
        add(
            flag,
            type=seconds,
            metavar="SECONDS",
            help=f"the {meaning} that a planner and --disaggregate auto aim at (default: {default})",
        )
    add("--kv-transfer", choices=KV_TRANSFERS, help="auto: shared memory, or ZeroMQ between machines")


def check_routing_flags(flags: argparse.Namespace, topology: Topology, model: str) -> None:
    """With nodes, an engine of any role may yet join."""
    given = [key for key in ("routing", *HANDOFF_FLAGS) if getattr(flags, key) is not None]
    if not topology.has_other_engines(model):
        if given:
            raise SetupError(
                f"{flag_name(given[0])} needs several engines, and the topology gives {flags.model} one.",
                "Leave it out, or use a topology such as replicas or pd.",
            )
        return
    if flags.kv_events:
        raise SetupError(
            "--kv-events describes one engine's cache, and the topology has several engines or nodes.",
            "Leave it out, or run a server for each engine behind the router that reads the events.",
        )
    has_roles = any(engine.model == model and engine.role != "both" for engine in topology.engines.values())
    if topology.serving(model, "planner"):  # which has a use for the targets, whatever the roles
        given = [key for key in given if key not in _TARGETS]
    handoff = [key for key in given if key in HANDOFF_FLAGS]
    if not flags.enable_prefix_caching and (handoff or has_roles):
        user = flag_name(handoff[0]) if handoff else "An engine's `role`"
        raise SetupError(f"{user} needs prefix caching.", "Leave out --no-enable-prefix-caching.")
    deciding = [key for key in handoff if key != "kv_transfer"]
    if deciding and not has_roles and not topology.nodes:
        alternative = ", or a planner" if deciding[0] in _TARGETS else ""
        raise SetupError(
            f"{flag_name(deciding[0])} needs an engine whose `role` is prefill or decode{alternative}.",
            "Leave it out, or use a topology such as pd.",
        )
    if (targets := [key for key in given if key in _TARGETS]) and flags.disaggregate not in (None, "auto"):
        raise SetupError(
            f"{flag_name(targets[0])} is only for --disaggregate auto.", "Leave one of them out."
        )


def routing_options(flags: argparse.Namespace) -> RoutingOptions:
    defaults = RoutingOptions()
    return RoutingOptions(
        policy=flags.routing or defaults.policy,
        disaggregate=flags.disaggregate or defaults.disaggregate,
        ttft_target_s=flags.ttft_target or defaults.ttft_target_s,
        itl_target_s=flags.itl_target or defaults.itl_target_s,
        kv_transfer=flags.kv_transfer or defaults.kv_transfer,
    )
