"""Brings a model up: chooses the back end, plans the memory, loads the weights, records the ops."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

import blake3
import msgspec

from greenroom.kernels.backend import Backend, Capacity, Executor, Forward, Packer, open_backend
from greenroom.kv.sizing import check_encoder_memory, plan_cache
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import free_memory, usable_cores
from greenroom.spec.options import FLOAT_BYTES, BatchOptions, WorkerOptions
from greenroom.transport.messages import CacheInfo
from greenroom.workers.loading.digest import weights_digest
from greenroom.workers.loading.packed_cache import cache_path, read_cache, write_cache
from greenroom.workers.loading.sources import open_source
from greenroom.workers.loading.weights import TensorSource, Weights
from greenroom.workers.models import MODELS
from greenroom.workers.models.bert import Bert
from greenroom.workers.runner import Runner

log = logging.getLogger(__name__)


def start_runner(
    checkpoint: Checkpoint, options: WorkerOptions, batch: BatchOptions, backend: Backend | None = None
) -> tuple[Runner, CacheInfo]:
    began = time.perf_counter()
    config, threads = checkpoint.config, options.threads or usable_cores()
    backend = backend or open_backend(options.backend, threads)
    log.info("Back end: %s", backend.description)

    source = open_source(checkpoint)
    weight_bytes, main_format = _weigh(source, backend, options)
    kv_dtype = options.kv_cache_dtype or ("float32" if main_format == "float32" else "float16")
    plan = plan_cache(config, options, batch, kv_dtype, weight_bytes, free_memory())
    for line in plan.explanation:
        log.info("%s", line)

    build = partial(MODELS[config.family], config)
    model, digest = _load_model(build, checkpoint, source, backend, options, threads)
    capacity = Capacity(
        batch.max_num_batched_tokens, batch.max_output_rows, plan.num_blocks, batch.block_size, kv_dtype
    )
    runner = Runner(backend, backend.compile(model, capacity))

    numerics = f"{backend.numerics}/{options.quantization or options.dtype or 'stored'}/kv-{kv_dtype}"
    identity = msgspec.msgpack.encode((digest, config, checkpoint.quantization, numerics))
    log.info(
        "Loaded %s weights in %.1f s; numerics id %s", main_format, time.perf_counter() - began, numerics
    )
    root_key = blake3.blake3(identity).digest()
    return runner, CacheInfo(plan.num_blocks, batch.block_size, kv_dtype, plan.max_model_len, root_key)


def start_encoder(
    checkpoint: Checkpoint, options: WorkerOptions, batch: BatchOptions, backend: Backend | None = None
) -> tuple[Backend, Executor, CacheInfo]:
    began = time.perf_counter()
    config, encoder, threads = checkpoint.config, checkpoint.encoder, options.threads or usable_cores()
    assert encoder is not None
    max_model_len = options.max_model_len or encoder.max_seq_length
    if max_model_len > (limit := config.max_position_embeddings - encoder.first_position):
        raise SetupError(
            f"--max-model-len {max_model_len} is more than the model's limit, {limit}.",
            "Lower it, or leave it out.",
        )
    backend = backend or open_backend(options.backend, threads)
    log.info("Back end: %s", backend.description)

    source = open_source(checkpoint)
    weight_bytes, main_format = _weigh(source, backend, options)
    max_rows = max(batch.max_num_batched_tokens, max_model_len)  # a sequence cannot be split over steps
    check_encoder_memory(config, max_rows, weight_bytes, free_memory())
    model, digest = _load_model(partial(Bert, config, encoder), checkpoint, source, backend, options, threads)
    executor = backend.compile(model, Capacity(max_rows, min(batch.max_num_seqs, max_rows)))

    numerics = f"{backend.numerics}/{options.quantization or options.dtype or 'stored'}"
    log.info("Encoder: inputs of up to %d tokens, pooling %r", max_model_len, encoder.pooling)
    log.info(
        "Loaded %s weights in %.1f s; numerics id %s", main_format, time.perf_counter() - began, numerics
    )
    key = blake3.blake3(msgspec.msgpack.encode((digest, config, encoder, numerics))).digest()
    return backend, executor, CacheInfo(0, batch.block_size, "none", max_model_len, key)


def _weigh(source: TensorSource, backend: Backend, options: WorkerOptions) -> tuple[int, str]:
    """The bytes that the weights take once loaded, and the format that most of them then have."""
    census = source.census()
    loaded_as = {
        stored: (options.quantization or options.dtype or stored) if stored in FLOAT_BYTES else stored
        for stored in census
    }
    if (options.quantization or options.dtype) and (kept := sorted(census.keys() - FLOAT_BYTES.keys())):
        log.warning("Weights that are stored quantised (%s) are not converted", ", ".join(kept))
    size = sum(count * backend.bytes_per_weight(loaded_as[stored]) for stored, count in census.items())
    return int(size), loaded_as[census.most_common(1)[0][0]] if census else "float32"


def _load_model(
    build: Callable[[Weights], Forward],
    checkpoint: Checkpoint,
    source: TensorSource,
    backend: Backend,
    options: WorkerOptions,
    threads: int,
) -> tuple[Forward, bytes]:
    """The model, and the digest of its weights."""
    path, kept = None, None
    if options.weight_cache != "off" and isinstance(backend, Packer):
        path = cache_path(checkpoint, backend.layout, options.dtype, options.quantization)
        if kept := read_cache(path, mapped=options.weight_cache == "map"):
            log.info("Using the packed weights in %s", path)
    packed, digest = kept or ({}, weights_digest(checkpoint, threads))
    model = build(Weights(source, backend, options, packed))
    if path and not kept:  # behind the first requests, which need not wait for a disk
        arguments = (path, packed, digest, options.weight_cache_bytes)
        threading.Thread(target=write_cache, args=arguments, name="packed-cache").start()
    return model, digest
