"""Each worker's device, and its share of the cores and memory of a machine that several use."""

import itertools
from collections import defaultdict

from msgspec.structs import replace

from greenroom.cli.drafter_shares import drafter_options, drafter_weight
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import allowed_cpus, free_memory, usable_cores
from greenroom.spec.options import Neighbours, ServedModel, WorkerOptions, likely_device
from greenroom.spec.parallel import Layout, Share
from greenroom.spec.topology import Topology

_COMPUTING_KINDS = ("worker", "rank", "experts")


def share_out(
    topology: Topology, models: dict[str, ServedModel], node: str, layouts: dict[str, Layout]
) -> dict[str, WorkerOptions]:
    """For this node's workers, ranks and expert workers, and its drafters that have a model."""
    runners: dict[str, WorkerOptions] = {}
    claims: dict[str, float] = {}  # on memory for a cache
    for name, model in models.items():
        everywhere = _on_devices(topology, name, model.worker)
        has_experts = not topology.serving(name, "experts")
        for worker in topology.serving(name, "worker"):
            for number, rank in enumerate(topology.ranks_of(worker)):
                everywhere[rank] = replace(
                    everywhere[rank], share=Share(layouts[worker], number, has_experts)
                )
        here = {worker: everywhere[worker] for worker in topology.on_node(node, name, *_COMPUTING_KINDS)}
        # Models may well be busy in turn, but one model's engines are there to be busy together.
        runners |= here | _divide_cores(topology, here)
        for part in here:
            is_trusted = not topology.nodes and topology.actors[part].kind != "worker"
            neighbours = _neighbours(topology, part, here)
            runners[part] = replace(runners[part], neighbours=neighbours, hashes_weights=not is_trusted)
            # An expert worker has no cache, but on a card its weights come out of the same budget.
            keeps_cache = model.checkpoint.task == "generate" and topology.actors[part].kind != "experts"
            if keeps_cache or (
                topology.actors[part].kind == "experts" and likely_device(here[part]) != "cpu"
            ):
                claims[part] = 1.0
        for drafter in topology.on_node(node, name, "drafter") if model.draft.model else ():
            worker = topology.peer(drafter, "worker")
            runners[drafter] = drafter_options(topology, drafter, model, (everywhere | runners)[worker])
            claims[drafter] = drafter_weight(model)
            if worker in runners:
                runners |= _divide_budget(runners, worker, drafter, claims[drafter])
    totals: dict[str, float] = defaultdict(float)
    for name, claim in claims.items():
        totals[likely_device(runners[name])] += claim
    return runners | {
        name: replace(runners[name], memory_share=claim / totals[likely_device(runners[name])])
        for name, claim in claims.items()
    }


def _neighbours(topology: Topology, name: str, here: dict[str, WorkerOptions]) -> Neighbours | None:
    on_cpu = [other for other, options in here.items() if likely_device(options) == "cpu"]
    if name not in on_cpu or topology.actors[name].kind == "experts":
        return None
    ranks = tuple(here[rank].share for rank in topology.ranks_of(name) if rank in on_cpu and rank != name)
    holders = [each for each in topology.peers(name, "experts") if not topology.host_of(each).standby]
    experts = sum(each in on_cpu for each in holders) / max(1, len(holders))
    return Neighbours(free_memory(), ranks, experts) if ranks or experts else None


def _divide_budget(
    runners: dict[str, WorkerOptions], worker: str, drafter: str, claim: float
) -> dict[str, WorkerOptions]:
    """--gpu-memory-utilization is for everything that an engine has on a card."""
    share, device = runners[worker].gpu_memory_utilization, likely_device(runners[drafter])
    if share is None or device == "cpu":
        return {}
    parts = {worker: 1.0, drafter: claim} if device == likely_device(runners[worker]) else {drafter: 1.0}
    return {
        name: replace(runners[name], gpu_memory_utilization=share * part / sum(parts.values()))
        for name, part in parts.items()
    }


def _on_devices(topology: Topology, model: str, options: WorkerOptions) -> dict[str, WorkerOptions]:
    workers = {
        name: replace(options, device=topology.host_of(name).device or options.device)
        for name in topology.serving(model, *_COMPUTING_KINDS)
    }
    workers |= _on_further_cards(topology, workers)
    _check_cards(topology, workers)
    if all(worker.device == "cpu" for worker in workers.values()):
        return workers
    # The flags for a GPU are meant for the model's other engines.
    return {
        name: replace(worker, enforce_eager=False, gpu_memory_utilization=None)
        if worker.device == "cpu"
        else worker
        for name, worker in workers.items()
    }


def _on_further_cards(topology: Topology, workers: dict[str, WorkerOptions]) -> dict[str, WorkerOptions]:
    """A rank or expert worker whose host names no device takes the first card that its model leaves free."""
    unplaced = [
        name
        for name, worker in workers.items()
        if (topology.actors[name].kind != "worker" or topology.peers(name, "rank"))
        and not topology.host_of(name).device
        and likely_device(worker) != "cpu"
    ]
    unplaced.sort(key=lambda name: (topology.actors[name].kind == "experts", topology.actors[name].engine))
    taken = {
        (topology.node_of(name), likely_device(own)) for name, own in workers.items() if name not in unplaced
    }
    placed = {}
    for name in unplaced:
        node, first = topology.node_of(name), int(likely_device(workers[name]).partition(":")[2] or 0)
        card = next(
            f"cuda:{index}" for index in itertools.count(first) if (node, f"cuda:{index}") not in taken
        )
        taken.add((node, card))
        placed[name] = replace(workers[name], device=card)
    return placed


def _check_cards(topology: Topology, workers: dict[str, WorkerOptions]) -> None:
    for name in (name for name in workers if topology.actors[name].kind == "worker"):
        holders: dict[tuple[str, str], str] = {}
        for rank in topology.ranks_of(name):
            card = likely_device(workers[rank])
            if card != "cpu" and (other := holders.setdefault((topology.node_of(rank), card), rank)) != rank:
                raise SetupError(
                    f"{other} and {rank} are ranks of one engine, and both are on {card}.",
                    "NCCL needs a card for each. Change one host's `device`.",
                )


def _divide_cores(topology: Topology, workers: dict[str, WorkerOptions]) -> dict[str, WorkerOptions]:
    """Those with the same `cores` divide them, and those with none divide what is left."""
    groups: dict[frozenset[int], list[str]] = defaultdict(list)
    for name, worker in workers.items():
        if worker.threads is None and likely_device(worker) == "cpu":
            groups[frozenset(topology.host_of(name).cores or ())].append(name)
    left = allowed_cpus().difference(*groups)
    divided = {}
    for cores, names in groups.items():
        count = usable_cores(among=set(cores or left))
        for rank, name in enumerate(names):
            divided[name] = replace(workers[name], threads=max(1, len(range(rank, count, len(names)))))
    return divided
