"""Where a draft model runs, and what it takes from a worker whose device it shares."""

from msgspec.structs import replace

from greenroom.kv.sizing import kv_bytes_per_token
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.families.foreign import TRANSFORMERS
from greenroom.spec.machine import usable_cores
from greenroom.spec.options import ServedModel, WorkerOptions, likely_device
from greenroom.spec.topology import Topology

_LEAST_WEIGHT = 0.1  # on a GPU, buffers and graphs take room however small the model
_LEAST_CACHE_BYTES = 16 << 20


def drafter_options(
    topology: Topology, name: str, model: ServedModel, worker: WorkerOptions
) -> WorkerOptions:
    """`worker` is that of its engine."""
    draft, host = model.draft.model, topology.host_of(name)
    assert draft is not None
    device = host.device or model.worker.device
    is_alike = likely_device(replace(worker, device=device)) == likely_device(worker)
    shares_cores = is_alike and host.cores == topology.host_of(topology.peer(name, "worker")).cores
    is_built_in = TRANSFORMERS not in (worker.backend, draft.config.family)
    cache_bytes = worker.kv_cache_bytes and int(worker.kv_cache_bytes * _cache_ratio(draft, model.checkpoint))
    options = WorkerOptions(
        device=device,
        backend=worker.backend if is_alike and is_built_in else None,
        threads=worker.threads if shares_cores else usable_cores(among=set(host.cores or ())),
        quantization=model.draft.quantization,
        kv_cache_bytes=cache_bytes and max(cache_bytes, _LEAST_CACHE_BYTES),
        is_guest=is_alike
        and topology.actors[name].host == topology.actors[topology.peer(name, "worker")].host,
        weight_cache=worker.weight_cache,
        weight_cache_bytes=worker.weight_cache_bytes,
    )
    return replace(options, enforce_eager=worker.enforce_eager and likely_device(options) != "cpu")


def drafter_weight(model: ServedModel) -> float:
    """Its claim on a device's memory, where a worker's is 1."""
    draft, target = model.draft.model, model.checkpoint
    assert draft is not None
    own, other = (sum(tensor.end - tensor.start for tensor in c.tensors.values()) for c in (draft, target))
    return min(1.0, max(_LEAST_WEIGHT, own / max(1, other), _cache_ratio(draft, target)))


def is_apart(topology: Topology, name: str, options: dict[str, WorkerOptions]) -> bool:
    """Whether it has hardware that its worker does not use."""
    worker = topology.peer(name, "worker")
    own, other = topology.host_of(name), topology.host_of(worker)
    if own.node != other.node or (device := likely_device(options[name])) != likely_device(options[worker]):
        return True
    return bool(device == "cpu" and own.cores and other.cores and set(own.cores).isdisjoint(other.cores))


def _cache_ratio(draft: Checkpoint, target: Checkpoint) -> float:
    """A draft model's windows are kept whole."""
    whole = (
        sum(store.block_bytes(PAGE_TOKENS, "float16") for store in draft.config.cache_stores) / PAGE_TOKENS
    )
    return whole / kv_bytes_per_token(target.config, "float16")
