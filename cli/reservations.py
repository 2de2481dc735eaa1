"""The CPUs and GPUs that hosts need, and how they keep within them on a machine that others share.

There `cores` and `device` say how many, and no longer which.
"""

import argparse
from collections.abc import Collection

from msgspec.structs import replace

from greenroom.cli.parts import Flags, actors_in
from greenroom.spec.options import Deployment
from greenroom.spec.topology import Topology, device_after

COMPUTING_KINDS = ("worker", "rank", "experts")
_GPU_BACK_ENDS = (None, "triton", "transformers")


def with_devices(topology: Topology, flags: Flags, has_gpus: bool) -> Topology:
    """Writes on its host each GPU that a flag, or the default, gives an actor."""
    hosts = dict(topology.hosts)
    for name in (*actors_in(topology, hosts, "worker"), *actors_in(topology, hosts, "rank", "experts")):
        actor = topology.actors[name]
        own, host = flags[actor.model], hosts[actor.host]
        device = own.device or ("cuda:0" if has_gpus and own.backend in _GPU_BACK_ENDS else "cpu")
        if device != "cpu" and host.device is None:
            # Workers may share a card. A rank or an expert worker takes the next that is free.
            taken = {other.device for other in hosts.values() if other.node == host.node}
            while actor.kind != "worker" and device in taken:
                device = device_after(device, 1)
            hosts[actor.host] = replace(host, device=device)
    return replace(topology, hosts=hosts)


def cards(topology: Topology, hosts: Collection[str]) -> list[str]:
    """The GPUs that these hosts name, with a worker's first: a drafter that names none takes that."""
    in_order = [topology.actors[worker].host for worker in actors_in(topology, hosts, "worker")]
    devices = (topology.hosts[host].device for host in (*in_order, *hosts))
    return list(dict.fromkeys(device for device in devices if device and device != "cpu"))


def renumbered(topology: Topology, hosts: Collection[str], first: int = 0) -> Topology:
    """A process sees only the GPUs that were reserved for it."""
    new = {card: f"cuda:{number}" for number, card in enumerate(cards(topology, hosts), first)}
    specs = {host: topology.hosts[host] for host in hosts}
    changed = {
        host: replace(spec, device=new[spec.device]) for host, spec in specs.items() if spec.device in new
    }
    return replace(topology, hosts=topology.hosts | changed)


def _threads(topology: Topology, hosts: Collection[str], flags: Flags, default: int) -> dict[str, int]:
    """Of the actors that compute on a CPU."""
    threads = {}
    for host in hosts:
        spec, actors = topology.hosts[host], actors_in(topology, [host], *COMPUTING_KINDS)
        for actor in actors if spec.device in (None, "cpu") else ():
            share = max(1, len(spec.cores) // len(actors)) if spec.cores else default
            threads[actor] = flags[topology.actors[actor].model].threads or share
    return threads


def cpus(topology: Topology, hosts: Collection[str], flags: Flags, default_threads: int) -> int:
    """A CPU for each thread. A host that has none of those takes its `cores`, or else one."""
    return sum(
        sum(_threads(topology, [host], flags, default_threads).values())
        or len(topology.hosts[host].cores or [0])
        for host in hosts
    )


class Reserved:
    """Fits a node to `num_cpus`, which are `machine_share` of those whose memory it can see."""

    def __init__(
        self, topology: Topology, hosts: list[str], flags: Flags, num_cpus: int, machine_share: float = 1.0
    ) -> None:
        stated, each = cpus(topology, hosts, flags, 1), cpus(topology, hosts, flags, 2)
        default = 1 + max(0, num_cpus - stated) // max(1, each - stated)
        self._threads = _threads(topology, hosts, flags, default)
        for drafter in actors_in(topology, hosts, "drafter"):
            worker = topology.peer(drafter, "worker")
            is_beside = topology.actors[drafter].host == topology.actors[worker].host
            own = 0 if is_beside else len(topology.host_of(drafter).cores or ())
            self._threads[drafter] = own or self._threads.get(worker, 1)
        self._machine_share = machine_share
        self.topology = replace(
            topology,
            hosts={name: replace(host, cores=None) for name, host in topology.hosts.items()},
            models={name: _without_gpu(table) for name, table in topology.models.items()},
        )

    def arguments(self, arguments: argparse.Namespace) -> argparse.Namespace:
        """The hosts name the GPUs now, by other numbers than --device did."""
        return argparse.Namespace(**{"device": None} | _without_gpu(vars(arguments)))

    def fit(self, deployment: Deployment) -> Deployment:
        workers = dict(deployment.workers)
        for actor, threads in self._threads.items():
            is_on_cpu = deployment.topology.host_of(actor).device in (None, "cpu")
            if is_on_cpu and (actor in workers or deployment.topology.actors[actor].kind != "drafter"):
                options = deployment.worker_options(actor)
                share = options.memory_share * self._machine_share
                workers[actor] = replace(options, threads=threads, memory_share=share)
        return replace(deployment, workers=workers)


def _without_gpu(settings: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in settings.items() if key != "device" or value == "cpu"}
