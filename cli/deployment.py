"""From a command line and its topology to the `Deployment` of one machine."""

import argparse

from greenroom.actors.topologies import find_topology
from greenroom.cli.conductor_checks import check_conductor, check_tasks
from greenroom.cli.draft_flags import check_draft_flags, check_drafter
from greenroom.cli.drafter_shares import is_apart
from greenroom.cli.gateway_flags import (
    access_options,
    make_record_folder,
    queue_limits,
    record_options,
    telemetry,
    with_api_servers,
    with_recorder,
)
from greenroom.cli.kv_flags import check_kv_flags, check_tiers, tier_options
from greenroom.cli.mcp_checks import check_mcp
from greenroom.cli.parallel_flags import (
    check_parallel_flags,
    engine_layouts,
    fit_to_layouts,
    with_parallel_hosts,
)
from greenroom.cli.routing_flags import check_routing_flags
from greenroom.cli.served_models import model_flags, served_model
from greenroom.cli.worker_shares import share_out
from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.machine import allowed_cpus, free_memory
from greenroom.spec.options import Deployment, RecordOptions, ServedModel
from greenroom.spec.parallel import Layout
from greenroom.spec.topology import MODEL_KINDS, Topology

_RAM_TIER_SHARE = 0.25  # of the free memory. The engines' caches take half


class DeploymentPlan:
    """Makes the quick checks at once, since `build` may download for minutes."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        node: str = "",
        link_key_file: str | None = None,
        topology: Topology | None = None,
    ) -> None:
        """`topology` stands in for the file's, where a launcher has divided that among nodes."""
        topology = topology or find_topology(arguments.topology)
        _check_node(topology, node)
        topology = with_recorder(topology, records := record_options(arguments), node)
        self.topology = topology = with_api_servers(topology, arguments, node)
        _check_cores(topology, node)
        self._node = node
        self._link_key_file = link_key_file
        self._flags = {
            name: flags
            for name, flags in model_flags(arguments, topology).items()
            if topology.gateways_on(node) or topology.on_node(node, name, *MODEL_KINDS)
        }
        settle_flags(self._flags, topology, node)
        for flags in self._flags.values():
            check_tiers(flags)
        self._access, self._telemetry = access_options(arguments), telemetry(arguments)
        check_mcp(topology, node, self._access)
        check_conductor(topology, node, self._flags, self._access.key_file)
        self._limits, self._records = queue_limits(arguments), records or RecordOptions()
        make_record_folder(topology, self._records, node)

    def build(self) -> Deployment:
        topology, models = self.topology, {}
        layouts: dict[str, Layout] = {}
        for name, flags in self._flags.items():
            model = served_model(flags, _needs_generation(topology, name))
            topology = topology.placing(name, model.checkpoint.task == "generate")
            topology = with_parallel_hosts(topology, name, flags)
            models[name] = model = fit_to_layouts(model, topology, name, flags)
            layouts |= engine_layouts(topology, name, flags)
            _check_drafters(topology, name, model, self._node)
            if model.tiers.any and not topology.serving(name, "offloader"):
                topology = topology.with_offloader(name, self._node)
            is_run_here = model.checkpoint.task == "generate" and topology.on_node(self._node, name, "router")
            if is_run_here and ((has_admin := bool(self._access.admin_key)) or model.worker.enable_lora):
                topology = topology.with_steward(name, receives=has_admin and not topology.nodes)
        check_tasks(topology, self._node, models)
        workers = share_out(topology, models, self._node, layouts)
        drafters = (name for name in workers if topology.actors[name].kind == "drafter")
        return Deployment(
            topology=topology,
            models=models,
            access=self._access,
            limits=self._limits,
            telemetry=self._telemetry,
            records=self._records,
            workers=workers,
            drafters_apart=tuple(name for name in drafters if is_apart(topology, name, workers)),
            node=self._node,
            link_key_file=self._link_key_file,
        )


def settle_flags(models: dict[str, argparse.Namespace], topology: Topology, node: str) -> None:
    """Checks each model's flags against each other and the topology, with the defaults that it implies."""
    _give_ram_tiers(models, topology, node)
    for name, flags in models.items():
        _check_placement(flags, topology, name, node)
        check_kv_flags(flags)
        check_parallel_flags(flags, topology, name)
        check_routing_flags(flags, topology, name)


def _give_ram_tiers(models: dict[str, argparse.Namespace], topology: Topology, node: str) -> None:
    """An offloader that the file places is there to keep blocks, so it needs no flag to do so."""
    tierless = {
        name: flags
        for name, flags in models.items()
        if topology.serving(name, "offloader") and not tier_options(flags).any
    }
    count = sum(len(topology.on_node(node, name, "offloader")) for name in tierless)
    for flags in tierless.values():
        if not flags.enable_prefix_caching:
            raise SetupError(
                f"The topology gives {flags.model} an offloader, which needs prefix caching.",
                "Leave out --no-enable-prefix-caching, or remove that actor.",
            )
        flags.kv_ram_size = int(free_memory() * _RAM_TIER_SHARE / max(1, count))


def _check_node(topology: Topology, node: str) -> None:
    if node and not topology.nodes:
        raise SetupError("The topology has no nodes.", "Run it with `greenroom serve --topology`.")
    if topology.nodes and not node:
        raise SetupError("The topology has nodes.", "Run each with `greenroom node TOPOLOGY --name NAME`.")
    if node and node not in topology.nodes:
        raise SetupError(f"The topology has no node {node!r}.", suggest(node, topology.nodes))


def _check_cores(topology: Topology, node: str) -> None:
    allowed = allowed_cpus()
    for name, host in topology.hosts.items():
        if host.node == node and (missing := set(host.cores or ()) - allowed):
            raise SetupError(
                f"Host {name!r} asks for the cores {sorted(missing)}, which this process may not use.",
                f"Choose its `cores` from {sorted(allowed)}.",
            )


def _check_placement(flags: argparse.Namespace, topology: Topology, model: str, node: str) -> None:
    check_draft_flags(flags, topology, model)
    for worker in topology.on_node(node, model, "worker"):
        if (device := topology.host_of(worker).device) and flags.device not in (None, device):
            raise SetupError(
                f"{flags.model} is given the device {flags.device}, but its worker's host has {device}.",
                "Name it in one place.",
            )


def _check_drafters(topology: Topology, name: str, model: ServedModel, node: str) -> None:
    if model.draft.model:
        check_drafter(topology, name, "A draft model")
        return
    for drafter in topology.on_node(node, name, "drafter"):
        host = topology.actors[drafter].host
        has_worker = any(topology.actors[actor].kind == "worker" for actor in topology.actors_on(host))
        if topology.hosts[host].device not in (None, "cpu") and not has_worker:
            raise SetupError(
                f"Host {host!r} has a GPU, but its drafter has no model to run there.",
                "Name a small model with --draft-model, or remove the host's `device` key.",
            )


def _needs_generation(topology: Topology, model: str) -> str | None:
    """What the topology gives the model that an encoder has no use for."""
    if topology.serving(model, "offloader"):
        return "The topology's offloader"
    split = (name for name, spec in topology.engines.items() if spec.model == model and spec.role != "both")
    return next((f"`role` in [engines.{name}]" for name in split), None)
