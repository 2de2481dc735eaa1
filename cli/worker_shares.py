"""Each worker's device, and its share of the cores and memory of a machine that several use."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from greenroom.spec.machine import allowed_cpus, may_have_gpu, usable_cores
from greenroom.spec.options import ServedModel, WorkerOptions
from greenroom.spec.topology import Topology


def share_out(topology: Topology, models: dict[str, ServedModel], node: str) -> dict[str, WorkerOptions]:
    """For the workers of this node."""
    workers: dict[str, WorkerOptions] = {}
    generating: list[str] = []
    for name, model in models.items():
        everywhere = _on_devices(topology, name, model.worker)
        here = {worker: everywhere[worker] for worker in topology.on_node(node, name, "worker")}
        # Models may well be busy in turn, but one model's engines are there to be busy together.
        workers |= here | _divide_cores(topology, here)
        if model.checkpoint.task == "generate":
            generating += here
    sharers = Counter(_likely_device(workers[name]) for name in generating)
    return workers | {
        name: replace(workers[name], memory_share=1 / sharers[_likely_device(workers[name])])
        for name in generating
    }


def _on_devices(topology: Topology, model: str, options: WorkerOptions) -> dict[str, WorkerOptions]:
    workers = {
        name: replace(options, device=topology.host_of(name).device or options.device)
        for name in topology.serving(model, "worker")
    }
    if all(worker.device == "cpu" for worker in workers.values()):
        return workers
    # The flags for a GPU are meant for the model's other engines.
    return {
        name: replace(worker, enforce_eager=False, gpu_memory_utilization=None)
        if worker.device == "cpu"
        else worker
        for name, worker in workers.items()
    }


def _divide_cores(topology: Topology, workers: dict[str, WorkerOptions]) -> dict[str, WorkerOptions]:
    """Those with the same `cores` divide them, and those with none divide what is left."""
    groups: dict[frozenset[int], list[str]] = defaultdict(list)
    for name, worker in workers.items():
        if worker.threads is None and _likely_device(worker) == "cpu":
            groups[frozenset(topology.host_of(name).cores or ())].append(name)
    left = allowed_cpus().difference(*groups)
    divided = {}
    for cores, names in groups.items():
        count = usable_cores(among=set(cores or left))
        for rank, name in enumerate(names):
            divided[name] = replace(workers[name], threads=max(1, len(range(rank, count, len(names)))))
    return divided


def _likely_device(worker: WorkerOptions) -> str:
    takes_gpu = worker.backend in (None, "triton", "transformers")
    return worker.device or ("cuda:0" if takes_gpu and may_have_gpu() else "cpu")
