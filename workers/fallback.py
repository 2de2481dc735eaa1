"""Brings a model up on the transformers back end, which is imported only then."""

import logging
import time
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from greenroom.kernels.backend import Capacity
from greenroom.kv.budget import Budget
from greenroom.kv.keys import identity_key
from greenroom.kv.sizing import Room, fit_cache, plan_cache, wanted_length, working_bytes
from greenroom.spec.block_layout import FLOAT_BYTES
from greenroom.spec.cache_shape import shape_cache
from greenroom.spec.checkpoint import Checkpoint, read_model_config
from greenroom.spec.errors import SetupError
from greenroom.spec.families.foreign import TRANSFORMERS
from greenroom.spec.machine import DeviceMemory, free_memory, usable_cores
from greenroom.spec.options import CPU_STEP_TOKENS, GPU_STEP_TOKENS, BatchOptions, WorkerOptions
from greenroom.spec.sizes import format_size
from greenroom.transport.messages import CacheInfo
from greenroom.workers.loading.digest import weights_digest
from greenroom.workers.loading.safetensors import FLOAT_FORMATS
from greenroom.workers.runner import Runner

log = logging.getLogger(__name__)

_GPU_OPTIONS = ("enforce_eager", "gpu_memory_utilization")
# Every other option must have its default, so that a new one is refused here until it is provided for.
_HONOURED_OPTIONS = (
    "device",
    "backend",
    "threads",
    "dtype",
    "kv_cache_dtype",
    "kv_cache_bytes",
    "max_model_len",
    "memory_share",
    "is_guest",
    "weight_cache",  # nothing is packed, so there is nothing to keep
    "weight_cache_bytes",
    *_GPU_OPTIONS,
)


def needs_transformers(checkpoint: Checkpoint, options: WorkerOptions) -> bool:
    return TRANSFORMERS in (checkpoint.config.family, options.backend)


def start_transformers(
    checkpoint: Checkpoint, options: WorkerOptions, batch: BatchOptions
) -> tuple[Runner, CacheInfo]:
    began, folder, threads = time.perf_counter(), Path(checkpoint.path), options.threads or usable_cores()
    _check_options(checkpoint, options)
    config = read_model_config(folder, TRANSFORMERS)  # which also says if transformers is not installed
    max_length = wanted_length(config, options)

    from greenroom.kernels.transformers.attention import scratch_bytes
    from greenroom.kernels.transformers.backend import TransformersBackend

    backend = TransformersBackend(options.device, threads)
    if not backend.on_gpu and (idle := next((name for name in _GPU_OPTIONS if getattr(options, name)), None)):
        raise SetupError(f"{_flag(idle)} is for a GPU, and this worker runs on the CPU.", "Leave it out.")
    log.info("Back end: %s", backend.description)
    batch = batch.or_step_tokens(GPU_STEP_TOKENS if backend.on_gpu else CPU_STEP_TOKENS)
    rows = (batch.max_num_batched_tokens, batch.max_output_rows)
    dtype = options.dtype or _stored_dtype(checkpoint)
    kv_dtype = options.kv_cache_dtype or dtype
    weight_bytes = FLOAT_BYTES[dtype] * sum(tensor.elements for tensor in checkpoint.tensors.values())
    free, budget = free_memory(), Budget(options, backend.gpu_memory()) if backend.on_gpu else None
    if budget:
        budget.check_weights(weight_bytes)
    elif weight_bytes > free:
        raise SetupError(
            f"Too little memory: {format_size(free)} is free, for {format_size(weight_bytes)} of weights.",
            "Free some, or use a smaller model.",
        )

    model, stores = backend.load(folder, dtype, config.vocab_size, max_length, rows[0])
    shape = shape_cache(stores, batch.block_size, kv_dtype)
    scratch = scratch_bytes(stores, config.num_attention_heads, max_length, rows[0])
    if budget:
        room = _room_on_gpu(budget, backend.gpu_memory(), working_bytes(config, batch) + scratch)
        plan = fit_cache(config, options, batch, shape, room)
    else:
        plan = plan_cache(config, options, batch, shape, weight_bytes, free - scratch)
    capacity = Capacity(*rows, plan.num_blocks, shape.block_size, kv_dtype, groups=shape.group_of)
    runner = Runner(backend, backend.bind_cache(model, stores, capacity), len(shape.groups))

    numerics = f"{backend.numerics}/{dtype}/kv-{kv_dtype}"
    weights_key = identity_key(weights_digest(checkpoint, threads), replace(config, stores=stores).identity())
    for line in plan.explanation:
        log.info("%s", line)
    log.info("Loaded %s weights in %.1f s; numerics id %s", dtype, time.perf_counter() - began, numerics)
    log.warning(
        "The architecture %r runs through transformers: that is slower than a built-in model, and does not "
        "give the same answer bit for bit across batches.",
        (config.details or {})["model_type"],
    )
    key = identity_key(weights_key, numerics)
    cache = CacheInfo(plan.num_blocks, shape.block_size, kv_dtype, plan.max_model_len, key, rows[0])
    return runner, replace(cache, weights_key=weights_key, numerics=numerics, tails=shape.tails)


def _check_options(checkpoint: Checkpoint, options: WorkerOptions) -> None:
    if options.backend not in (None, TRANSFORMERS):
        raise SetupError(
            f"The back end {options.backend!r} does not have the architecture of {checkpoint.path}.",
            "Leave out --backend, and it runs through transformers.",
        )
    if checkpoint.format != "safetensors":
        raise SetupError(
            f"The transformers back end cannot load {checkpoint.path}, which is quantised or a GGUF file.",
            "Use the model's 16-bit or 32-bit safetensors.",
        )
    defaults = WorkerOptions()
    for name in options.__struct_fields__:
        if name not in _HONOURED_OPTIONS and getattr(options, name) != getattr(defaults, name):
            raise SetupError(f"The transformers back end cannot honour {_flag(name)}.", "Leave it out.")
    if options.kv_cache_dtype not in (None, *FLOAT_BYTES):
        raise SetupError(
            f"The transformers back end cannot read a KV cache of {options.kv_cache_dtype}.",
            f"Give --kv-cache-dtype one of: {', '.join(FLOAT_BYTES)}.",
        )


def _stored_dtype(checkpoint: Checkpoint) -> str:
    counts = Counter({"float32": 0})
    for tensor in checkpoint.tensors.values():
        if tensor.dtype in FLOAT_FORMATS:
            counts[FLOAT_FORMATS[tensor.dtype]] += tensor.elements
    return counts.most_common(1)[0][0]


def _room_on_gpu(budget: Budget, loaded: DeviceMemory, working: int) -> Room:
    """transformers allocates as it goes, so a step's memory is an estimate."""
    busy = DeviceMemory(loaded.total, loaded.free - working, loaded.context, loaded.tensors + working, 0)
    return budget.count(loaded, busy, graphs=0)


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"
