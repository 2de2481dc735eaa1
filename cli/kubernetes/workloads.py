"""Each kind of pod: what it runs, what it needs, and how many there may be."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace

from greenroom.cli.kubernetes.settings import Settings
from greenroom.cli.parts import Flags, actors_in, free_name, hosts_on, nodes_of
from greenroom.cli.replicas import can_be_copied, engine_stem
from greenroom.cli.reservations import COMPUTING_KINDS, cards, cpus
from greenroom.spec.errors import SetupError
from greenroom.spec.topology import Topology
from greenroom.transport.mesh import MAX_NODES

log = logging.getLogger(__name__)

DEFAULT_THREADS = 4  # for a CPU worker with neither --threads nor `cores`
_FRONT_MEMORY, _HOST_MEMORY = 2 << 30, 1 << 30  # beside workers and tiers


@dataclass(frozen=True)
class Workload:
    node: str
    name: str  # as Kubernetes allows it
    has_gateway: bool
    is_copied: bool  # each pod joins under names of its own
    serves_blocks: bool  # or has other ports, which bind the node's own address
    engines: list[str]  # the stems of their names, if it can be copied
    num_cpus: int
    num_gpus: int
    num_workers: int
    memory: int
    replicas: int
    least: int
    most: int
    secret_variables: list[str]  # that its toolbox and conductor read

    @property
    def component(self) -> str:
        return "gateway" if self.has_gateway else "engine"

    @property
    def has_fixed_address(self) -> bool:
        return self.has_gateway and not self.is_copied

    @property
    def is_scaled(self) -> bool:
        return self.least < self.most


def workloads_of(topology: Topology, flags: Flags, settings: Settings) -> list[Workload]:
    """`topology` has its `templates`, with every GPU named."""
    _check_gpus(topology, flags)
    workloads: list[Workload] = []
    for node in nodes_of(topology):
        hosts = hosts_on(topology, node)
        schedulers = actors_in(topology, hosts, "scheduler") if can_be_copied(topology, node) else []
        replicas, least, most = _counts(topology, schedulers, settings)
        workloads.append(
            Workload(
                node=node,
                name=free_name(node, [workload.name for workload in workloads]),
                has_gateway=bool(topology.gateways_on(node)),
                is_copied=bool(schedulers),
                serves_blocks=bool(actors_in(topology, hosts, *COMPUTING_KINDS, "offloader")),
                engines=[engine_stem(topology, scheduler) for scheduler in schedulers],
                num_cpus=cpus(topology, hosts, flags, DEFAULT_THREADS),
                num_gpus=len(cards(topology, hosts)),
                num_workers=len(actors_in(topology, hosts, *COMPUTING_KINDS)),
                memory=_memory(topology, hosts, flags, settings),
                replicas=replicas,
                least=least,
                most=most,
                secret_variables=secret_variables(topology, hosts),
            )
        )
    _check_scaling(workloads, topology, settings)
    if count := settings.extra_gateways:
        main = next(each for each in workloads if each.node == topology.node_of(topology.gateway))
        name = free_name("gateway", [workload.name for workload in workloads])
        num_cpus = len(topology.host_of(topology.gateway).cores or [0])
        bare = replace(main, name=name, is_copied=True, serves_blocks=False, num_gpus=0, num_workers=0)
        workloads.append(
            replace(bare, num_cpus=num_cpus, memory=_FRONT_MEMORY, replicas=count, secret_variables=[])
        )
    if (most := sum(max(each.replicas, each.most) for each in workloads)) > MAX_NODES + 1:
        log.warning("There may be %d pods, and a server takes at most %d.", most, MAX_NODES + 1)
    return workloads


def secret_variables(topology: Topology, hosts: Collection[str]) -> list[str]:
    readers = {
        "toolbox": [variable for server in topology.mcp.values() for variable in server.secret_variables],
        "conductor": [
            each.api_key_env for each in topology.conducting.upstreams.values() if each.api_key_env
        ],
    }
    return sorted(
        {name for kind, names in readers.items() if actors_in(topology, hosts, kind) for name in names}
    )


def _check_gpus(topology: Topology, flags: Flags) -> None:
    """Elsewhere a worker takes a GPU if it finds one, but a pod has only those that it asks for."""
    for model, own in flags.items():
        hosts = [topology.actors[worker].host for worker in topology.serving(model, "worker")]
        wishes = {
            "--backend triton": own.backend == "triton",
            "--gpu-memory-utilization": own.gpu_memory_utilization,
            "--enforce-eager": own.enforce_eager,
        }
        if hosts and not cards(topology, hosts) and (wish := next(filter(wishes.get, wishes), None)):
            raise SetupError(
                f"{wish} needs a GPU, and no pod of {own.model} asks for one.",
                "Add --device cuda, or give its hosts a `device`.",
            )


def _counts(topology: Topology, schedulers: list[str], settings: Settings) -> tuple[int, int, int]:
    if not schedulers:
        return 1, 1, 1
    engine = topology.engine_of(schedulers[0])[1]
    return engine.replicas or 1, engine.min_replicas or 1, engine.max_replicas or settings.max_replicas or 1


def _memory(topology: Topology, hosts: list[str], flags: Flags, settings: Settings) -> int:
    workers = actors_in(topology, hosts, *COMPUTING_KINDS)
    total = len(workers) * settings.memory
    if fronts := actors_in(topology, hosts, "gateway", "tokenizer", "router"):
        total += _FRONT_MEMORY * max(1, sum(topology.actors[actor].kind == "gateway" for actor in fronts))
    elif not workers:
        total += _HOST_MEMORY
    for model, own in flags.items():
        here = {
            topology.actors[a].kind for a in actors_in(topology, hosts) if topology.actors[a].model == model
        }
        if "offloader" in here:  # without a size, its RAM tier is a share of what is free
            total += own.kv_ram_size or (0 if own.kv_disk_dir or own.kv_remote else settings.memory)
        elif "scheduler" in here and not topology.serving(model, "offloader"):
            total += own.kv_ram_size or 0
    return total


def _check_scaling(workloads: list[Workload], topology: Topology, settings: Settings) -> None:
    scaled = [workload for workload in workloads if workload.is_scaled]
    pools = {engine.pool for engine in topology.engines.values()}
    if settings.max_replicas and all(set(workload.engines) <= pools for workload in workloads):
        raise SetupError(
            "--max-replicas does nothing: no pod has only whole engines that are in no pool.",
            "Leave it out, or give an engine hosts of its own.",
        )
    if scaled and not settings.prometheus:
        raise SetupError(
            f"{scaled[0].name} is to scale from {scaled[0].least} to {scaled[0].most} pods, "
            "and KEDA needs Prometheus for that.",
            "Add --prometheus URL.",
        )
    if not scaled and (settings.prometheus or settings.kv_target):
        raise SetupError(
            f"{'--prometheus' if settings.prometheus else '--kv-target'} does nothing, since nothing scales.",
            "Add --max-replicas N, or give a pool `max_replicas` in the topology.",
        )
