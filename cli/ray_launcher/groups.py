"""The placement groups that a topology needs, and the nodes that a group becomes once Ray has placed it."""

from dataclasses import dataclass

from msgspec.structs import replace

from greenroom.cli.parts import FRONT, Flags, actors_in, addressed, awake, hosts_on, nodes_of, on_nodes
from greenroom.cli.ray_launcher.job import Job, Place
from greenroom.cli.reservations import cards, cpus, renumbered
from greenroom.spec.topology import Topology


@dataclass(frozen=True)
class Bundle:
    hosts: list[str]
    num_cpus: int
    num_gpus: int

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.num_cpus} | ({"GPU": self.num_gpus} if self.num_gpus else {})


@dataclass(frozen=True)
class Group:
    name: str
    bundles: list[Bundle]

    @property
    def hosts(self) -> list[str]:
        return [host for bundle in self.bundles for host in bundle.hosts]

    @property
    def needs(self) -> str:
        return " + ".join(amounts(bundle.resources) for bundle in self.bundles)


def amounts(resources: dict[str, float]) -> str:
    counts = {"CPU": 0.0} | {kind: resources[kind] for kind in ("CPU", "GPU") if kind in resources}
    return " and ".join(f"{count:g} {kind}{'' if count == 1 else 's'}" for kind, count in counts.items())


def groups_of(topology: Topology, flags: Flags, default_threads: int) -> list[Group]:
    """An engine's other hosts must share its worker's machine, but each further rank may go anywhere."""
    groups = []
    for node in nodes_of(topology):
        hosts = hosts_on(topology, node)
        apart = [host for host in hosts if actors_in(topology, [host], "rank") == topology.actors_on(host)]
        lists = [[host for host in hosts if host not in apart], *([host] for host in apart)]
        bundles = [
            Bundle(each, cpus(topology, each, flags, default_threads), len(cards(topology, each)))
            for each in lists
        ]
        groups += [Group(node, bundles)] if node != FRONT else []
    return groups


def fair_threads(topology: Topology, flags: Flags, machines: list[float]) -> int:
    """The most, for each worker that states none, with which all fit on machines of these many CPUs."""
    for threads in range(int(max(machines, default=1)), 1, -1):
        free = list(machines)
        sizes = [bundle.num_cpus for group in groups_of(topology, flags, threads) for bundle in group.bundles]
        for size in sorted(sizes, reverse=True):
            free[free.index(max(free))] -= size
        if min(free) >= 0:
            return threads
    return 1


def jobs_of(
    template: Job, group: Group, places: list[Place], machine_cpus: dict[str, float]
) -> dict[int, Job]:
    """Bundles on one machine are one node, and so talk without TCP. It runs in the first one's actor."""
    on_machines: dict[str, list[int]] = {}
    for index, place in enumerate(places):
        on_machines.setdefault(place.machine, []).append(index)
    topology = template.topology
    addresses, nodes = {name: node.address for name, node in topology.nodes.items()}, {}
    for first, *rest in on_machines.values():
        nodes[first] = node = f"{group.name}_{first}" if first else group.name
        addresses[node], num_gpus = places[first].address, 0
        for bundle in (group.bundles[index] for index in (first, *rest)):
            topology = renumbered(
                on_nodes(topology, dict.fromkeys(bundle.hosts, node)), bundle.hosts, num_gpus
            )
            num_gpus += bundle.num_gpus
    topology = addressed(awake(topology, group.hosts), addresses)
    jobs = {}
    for machine, indices in on_machines.items():
        num_cpus = sum(group.bundles[index].num_cpus for index in indices)
        jobs[indices[0]] = replace(
            template,
            node=nodes[indices[0]],
            topology=topology,
            num_cpus=num_cpus,
            machine_share=min(1.0, num_cpus / machine_cpus.get(machine, num_cpus)),
            gpus=[gpu for index in indices for gpu in places[index].gpus],
        )
    return jobs
