"""Brings a model up: chooses the back end, plans the memory, loads the weights, records the ops."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import msgspec

from greenroom.kernels.backend import (
    STEPS_IN_FLIGHT,
    Backend,
    Capacity,
    DeviceBackend,
    DeviceExecutor,
    Executor,
    Forward,
)
from greenroom.kernels.choice import choose_backend
from greenroom.kv.budget import Budget
from greenroom.kv.keys import identity_key
from greenroom.kv.sizing import (
    CachePlan,
    Room,
    check_encoder_memory,
    fit_cache,
    fit_split_cache,
    plan_cache,
    wanted_length,
)
from greenroom.spec.block_layout import FLOAT_BYTES
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import free_memory, usable_cores
from greenroom.spec.options import CPU_STEP_TOKENS, GPU_STEP_TOKENS, BatchOptions, DraftOptions, WorkerOptions
from greenroom.spec.parallel import Share
from greenroom.spec.sharding import layout_numerics, rank_cache_shape
from greenroom.spec.sizes import format_size
from greenroom.spec.sparse_plan import SparsePlan, check_hisparse_device, plan_sparsity
from greenroom.transport.messages import CacheInfo
from greenroom.workers.adapters.bank import Adapters
from greenroom.workers.experts.lanes import Lanes
from greenroom.workers.fallback import needs_transformers, start_transformers
from greenroom.workers.heads.loader import HeadLoader, refuse_head
from greenroom.workers.loading.loader import Loader
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models import MODELS
from greenroom.workers.models.bert import Bert
from greenroom.workers.runner import OverlappingRunner, Runner
from greenroom.workers.sparsified import sparsified

log = logging.getLogger(__name__)


class _Program(NamedTuple):
    """A model that is yet to be loaded, with any head."""

    weight_bytes: int
    load: Callable[[], Forward]
    compile: Callable[[Forward, Capacity], Executor]


def start_runner(
    checkpoint: Checkpoint,
    options: WorkerOptions,
    batch: BatchOptions,
    backend: Backend | None = None,
    draft: DraftOptions | None = None,
    wrap: Callable[[Forward], Forward] = lambda model: model,
) -> tuple[Runner, CacheInfo]:
    if needs_transformers(checkpoint, options):
        _refuse_sparsity(options, "the transformers back end")
        if draft and draft.head:
            raise refuse_head("The transformers back end")
        return start_transformers(checkpoint, options, batch)
    began, config = time.perf_counter(), checkpoint.config
    max_length = wanted_length(config, options)
    backend, loader, batch = _open(checkpoint, options, batch, backend)
    kv_dtype = _kv_dtype(options, backend, loader)
    check_hisparse_device(options, isinstance(backend, DeviceBackend))
    head = HeadLoader(checkpoint, draft, options, batch, backend) if draft and draft.head else None
    sparse = plan_sparsity(config, options, batch.block_size, kv_dtype, head.stores if head else ())
    _log_sparsity(sparse)

    def build(weights: Weights) -> Forward:
        model = MODELS[config.family](config, weights)
        return sparsified(head.attach(model) if head else wrap(model), sparse)

    share, layout = options.share, options.share.layout
    # With several ranks, the collectives would have to take turns too.
    overlaps = not share.has_experts and layout.num_ranks == 1 and options.expert_overlap_rows != 0
    lanes = Lanes(backend, options.expert_overlap_rows) if overlaps else None
    weight_bytes = loader.bytes_of(share, build) + (head.weight_bytes if head else 0)
    adapters = (
        Adapters(checkpoint, options, backend, loader.activation_dtype) if options.enable_lora else None
    )
    if adapters:
        weight_bytes += _count_adapters(adapters, options)
    load = partial(loader.load, partial(adapters.build, build) if adapters else build)
    program = _Program(weight_bytes, load, (head or lanes or backend).compile)
    rows = (batch.max_num_batched_tokens, batch.max_output_rows)
    shape = rank_cache_shape(config, sparse.shape, share)
    capacity = Capacity(
        *rows,
        0,
        shape.block_size,
        kv_dtype,
        batch.num_slots,
        max_length,
        loader.activation_dtype,
        shape.group_of,
        sparse.host_stores,
    )

    if isinstance(backend, DeviceBackend):
        fit = partial(fit_cache, config, options, batch, shape)
        if sparse.host_stores:
            fit = partial(fit_split_cache, config, options, batch, sparse, free_memory())
        executor, plan = _start_on_device(backend, program, capacity, options, fit)
        # A step can be queued behind another only where one process has all that both need.
        runner = (OverlappingRunner if share == Share() else Runner)(backend, executor, len(shape.groups))
    else:
        free = free_memory()
        if neighbours := options.neighbours:
            expert_bytes = loader.weight_bytes - loader.bytes_of(Share(has_experts=False), build)
            weight_bytes += sum(loader.bytes_of(other, build) for other in neighbours.ranks)
            weight_bytes += sum(map(adapters.bytes_of, neighbours.ranks)) if adapters else 0
            free, weight_bytes = neighbours.free_bytes, weight_bytes + int(neighbours.experts * expert_bytes)
        plan = plan_cache(
            config, options, batch, shape, weight_bytes, free, head.working_bytes if head else 0
        )
        _log_lines(plan.explanation)
        capacity = replace(capacity, num_blocks=plan.num_blocks)
        runner = Runner(backend, program.compile(program.load(), capacity), len(shape.groups))

    runner.adapters = adapters
    if lanes:
        runner.run_spans = lanes.run
    numerics = f"{loader.numerics}/kv-{kv_dtype}{sparse.numerics}{layout_numerics(layout, shape)}"
    _log_loaded(loader, began, numerics)
    key = identity_key(loader.digest, config.identity(), checkpoint.quantization, numerics)
    in_flight = STEPS_IN_FLIGHT if isinstance(runner, OverlappingRunner) else layout.pipeline
    cache = CacheInfo(
        plan.num_blocks, shape.block_size, kv_dtype, plan.max_model_len, key, rows[0], in_flight
    )
    weights_key = identity_key(loader.digest, config.identity(), checkpoint.quantization)
    cache = msgspec.structs.replace(
        cache,
        weights_key=weights_key,
        numerics=numerics,
        tails=shape.tails,
        has_sparse_answers=bool(sparse.bounds),
        voters=sparse.voters,
        stages=layout.pipeline,
        is_on_gpu=isinstance(backend, DeviceBackend),
    )
    if head:
        runner.head, cache = head.head, head.describe(cache)
    return runner, cache


def start_encoder(
    checkpoint: Checkpoint, options: WorkerOptions, batch: BatchOptions, backend: Backend | None = None
) -> tuple[Backend, Executor, CacheInfo]:
    began, config, encoder = time.perf_counter(), checkpoint.config, checkpoint.encoder
    assert encoder is not None
    _refuse_sparsity(options, "an encoder")
    if options.enable_lora:
        raise SetupError("--enable-lora does not apply to an encoder.", "Leave it out.")
    if needs_transformers(checkpoint, options):
        raise SetupError("The transformers back end runs no encoders.", "Leave out --backend.")
    max_model_len = options.max_model_len or encoder.max_seq_length
    if max_model_len > (limit := config.max_position_embeddings - encoder.first_position):
        raise SetupError(
            f"--max-model-len {max_model_len} is more than the model's limit, {limit}.",
            "Lower it, or leave it out.",
        )
    backend, loader, batch = _open(checkpoint, options, batch, backend)
    program = _Program(
        loader.weight_bytes, partial(loader.load, partial(Bert, config, encoder)), backend.compile
    )
    max_rows = max(batch.max_num_batched_tokens, max_model_len)  # a sequence cannot be split over steps
    capacity = Capacity(max_rows, min(batch.max_num_seqs, max_rows), activation_dtype=loader.activation_dtype)

    executor: Executor
    if isinstance(backend, DeviceBackend):
        no_cache = CachePlan(0, max_model_len, [])
        executor, _ = _start_on_device(backend, program, capacity, options, lambda room: no_cache)
    else:
        check_encoder_memory(config, max_rows, loader.weight_bytes, free_memory())
        executor = program.compile(program.load(), capacity)

    log.info("Encoder: inputs of up to %d tokens, pooling %r", max_model_len, encoder.pooling)
    _log_loaded(loader, began, loader.numerics)
    key = identity_key(loader.digest, config.identity(), encoder, loader.numerics)
    limits = CacheInfo(0, batch.block_size, "none", max_model_len, key, batch.max_num_batched_tokens)
    weights_key = identity_key(loader.digest, config.identity(), encoder)
    return (
        backend,
        executor,
        msgspec.structs.replace(limits, weights_key=weights_key, numerics=loader.numerics),
    )


def _open(
    checkpoint: Checkpoint, options: WorkerOptions, batch: BatchOptions, backend: Backend | None
) -> tuple[Backend, Loader, BatchOptions]:
    threads = options.threads or usable_cores()
    backend = backend or choose_backend(options, threads)
    log.info("Back end: %s", backend.description)
    batch = batch.or_step_tokens(GPU_STEP_TOKENS if isinstance(backend, DeviceBackend) else CPU_STEP_TOKENS)
    return backend, Loader(checkpoint, options, backend, threads), batch


def _count_adapters(adapters: Adapters, options: WorkerOptions) -> int:
    size = adapters.bytes_of(options.share)
    log.info(
        "LoRA: room for %d adapters of rank %d takes %s, which counts as weights",
        *(options.max_loras, options.max_lora_rank, format_size(size)),
    )
    return size


def _refuse_sparsity(options: WorkerOptions, runner: str) -> None:
    if options.sparse_attention or options.hisparse_bytes is not None:
        flag = "--sparse-attention" if options.sparse_attention else "--hisparse"
        raise SetupError(f"{flag} does not apply to {runner}.", "Leave it out.")


def _log_sparsity(plan: SparsePlan) -> None:
    if plan.method:
        setting = f"a budget of {plan.budget} tokens" if plan.bounds else f"a threshold of {plan.threshold:g}"
        log.warning(
            "--sparse-attention %s is lossy: with %s in %d layers, answers may differ from dense attention's",
            *(plan.method, setting, len(plan.layers)),
        )


def _kv_dtype(options: WorkerOptions, backend: Backend, loader: Loader) -> str:
    if options.kv_cache_dtype is None:
        return loader.default_kv_dtype
    if options.kv_cache_dtype not in (known := getattr(backend, "kv_dtypes", FLOAT_BYTES)):
        raise SetupError(
            f"This back end cannot read a KV cache of {options.kv_cache_dtype}.",
            f"Give --kv-cache-dtype one of: {', '.join(known)}.",
        )
    return options.kv_cache_dtype


def _start_on_device(
    backend: DeviceBackend,
    program: _Program,
    capacity: Capacity,
    options: WorkerOptions,
    fit: Callable[[Room], CachePlan],
) -> tuple[DeviceExecutor, CachePlan]:
    """Everything else is allocated and measured first, so the cache's size rests on no estimate."""
    with backend.starting():
        budget = Budget(options, backend.memory())
        budget.check_weights(program.weight_bytes)
        model = program.load()
        loaded = backend.memory()
        executor = cast(DeviceExecutor, program.compile(model, capacity))
        compiled = backend.memory()
        plan = fit(budget.count(loaded, compiled, executor.num_graphs))
        if plan.num_blocks:
            executor.allocate_cache(plan.num_blocks)
        _log_lines([*plan.explanation, budget.explain(compiled, backend.memory())])
    return executor, plan


def _log_lines(lines: list[str]) -> None:
    for line in lines:
        log.info("%s", line)


def _log_loaded(loader: Loader, began: float, numerics: str) -> None:
    log.info(
        "Loaded %s weights in %.1f s; numerics id %s",
        loader.main_format,
        time.perf_counter() - began,
        numerics,
    )
