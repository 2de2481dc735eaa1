"""A plan's figures. They come from the functions that size a worker's cache as it starts."""

import dataclasses
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from greenroom.cli.flags import flag_name
from greenroom.cli.plan.devices import Target
from greenroom.kernels.weights import bytes_per_weight
from greenroom.kv.budget import Budget
from greenroom.kv.sizing import (
    CachePlan,
    fit_cache,
    fit_split_cache,
    plan_cache,
    wanted_length,
    working_bytes,
)
from greenroom.spec.cache_shape import CacheShape, Store, Tails
from greenroom.spec.errors import SetupError
from greenroom.spec.families import parse_model_config
from greenroom.spec.gguf_checkpoint import read_gguf_checkpoint
from greenroom.spec.machine import DeviceMemory
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.options import CPU_STEP_TOKENS, GPU_STEP_TOKENS, BatchOptions, WorkerOptions
from greenroom.spec.parallel import Layout, Share
from greenroom.spec.sharding import check_layout, rank_cache_shape
from greenroom.spec.sizes import ceil_div, format_size
from greenroom.spec.sparse_plan import SparsePlan, check_hisparse_device, plan_sparsity
from greenroom.spec.text_files import read_json_object
from greenroom.workers.adapters.targets import room_bytes, survey
from greenroom.workers.loading.counting import CountingWeights
from greenroom.workers.loading.declared_formats import DeclaredFormats
from greenroom.workers.loading.footprint import footprint
from greenroom.workers.loading.sources import open_source
from greenroom.workers.loading.weighing import weight_fraction
from greenroom.workers.models import MODELS

_DRIVER_BYTES = 1 << 30  # for a context, graphs and kernels, which a worker measures


class Kind(msgspec.Struct):
    """Stores that differ only in their layer."""

    name: str
    layers: int
    tokens_per_entry: int  # 0 for a state
    window: int | None
    bytes_per_token: float
    bytes_per_sequence: int


class Cache(msgspec.Struct):
    dtype: str
    block_size: int
    block_bytes: int
    bytes_per_token: float  # of what grows with the length
    blocks_per_sequence: int
    bytes_per_sequence: int
    kinds: list[Kind]


class Fit(msgspec.Struct):
    device: str
    memory_bytes: int
    num_blocks: int
    max_model_len: int
    sequences: int
    explanation: list[str]


class Plan(msgspec.Struct):
    family: str
    length: int
    parameters: int
    weight_format: str
    weight_bytes: int
    adapter_bytes: int  # set aside for LoRA
    kv: Cache
    fit: Fit


def read_model(path: Path) -> tuple[ModelConfig, Counter[str]]:
    """Its configuration, and how many weights it has in each format."""
    if path.suffix != ".json":
        checkpoint = read_gguf_checkpoint(path)
        return checkpoint.config, open_source(checkpoint).census()
    raw = read_json_object(path)
    config = parse_model_config(raw, str(path))
    if config.family not in MODELS:
        raise SetupError(
            f"{path} has the architecture {raw['model_type']!r}, which is not a built-in decoder.",
            "An encoder keeps no KV cache, and the transformers back end must run a model to size one.",
        )
    formats, weights = DeclaredFormats(raw, str(path)), CountingWeights()
    MODELS[config.family](config, weights)
    return config, weights.census(formats.floats, formats.of_layer)


def make_plan(
    path: Path,
    options: WorkerOptions,
    batch: BatchOptions,
    target: Target,
    length: int | None = None,
    layout: Layout | None = None,
) -> Plan:
    config, census = read_model(path)
    longest = wanted_length(config, options)
    length = length or longest
    weights = footprint(census, options, partial(bytes_per_weight, on_gpu=target.is_gpu), target.is_gpu)
    kv_dtype = options.kv_cache_dtype or weights.default_kv_dtype
    check_hisparse_device(options, target.is_gpu)
    layout = layout or Layout()
    check_layout(config, layout, flag_name)
    if layout.num_ranks > 1 and (options.sparse_attention or options.hisparse_bytes is not None):
        raise SetupError("Parallel ranks cannot be used with sparse attention's flags.", "Leave one out.")
    sparse = plan_sparsity(config, replace(options, share=Share(layout)), batch.block_size, kv_dtype)
    cache = _describe(sparse.shape, length)

    def adapter_bytes(share: Share) -> int:
        origins = survey(config, (), share) if options.enable_lora else []
        return room_bytes(origins, options, weights.activation_dtype, target.is_gpu)

    def rank_pool(share: Share) -> CachePlan:
        own = dataclasses.replace(sparse, shape=rank_cache_shape(config, sparse.shape, share))
        fraction = weight_fraction((), share, partial(MODELS[config.family], config))
        held = int(weights.weight_bytes * fraction) + adapter_bytes(share)
        try:
            return _size_pool(config, options, batch, own, held, target)
        except SetupError as refusal:
            return CachePlan(0, 0, str(refusal).split("\n"))

    # Of a stage's ranks, the last has the most.
    shares = (Share(layout, rank) for rank in range(layout.tensor - 1, layout.num_ranks, layout.tensor))
    pool = min(map(rank_pool, shares), key=lambda pool: pool.num_blocks)
    if layout.num_ranks > 1:
        pool.explanation.insert(0, f"Each of {layout.num_ranks} ranks has such a device. On the fullest:")
    notes = [f"The server would refuse sequences of more than {longest:,} tokens"] * (length > longest)
    sequences = pool.num_blocks // cache.blocks_per_sequence
    fit = Fit(
        target.name, target.memory, pool.num_blocks, pool.max_model_len, sequences, pool.explanation + notes
    )
    sizes = weights.weight_bytes, adapter_bytes(Share())
    return Plan(config.family, length, census.total(), weights.main_format, *sizes, cache, fit)


def _describe(shape: CacheShape, length: int) -> Cache:
    blocks = ceil_div(length, shape.block_size)
    held = [blocks, *(Tails((tail,)).least_blocks(blocks) for tail in shape.tails.lengths)]
    alike: dict[Store, list[int]] = defaultdict(list)  # for each of its layers, the blocks that it is in
    for group, count in zip(shape.groups, held, strict=True):
        for store in group:
            alike[replace(store, layer=0)].append(count)
    kinds = []
    for store, counts in alike.items():
        size = store.block_bytes(shape.block_size, shape.kv_dtype)
        per_token = len(counts) * size / shape.block_size if store.every else 0
        window = store.reach + 1 if store.every and store.reach is not None else None
        kinds.append(Kind(store.name, len(counts), store.every, window, per_token, sum(counts) * size))
    total, size = shape.blocks_for(length), shape.block_bytes
    return Cache(shape.kv_dtype, shape.block_size, size, size / shape.block_size, total, total * size, kinds)


def _size_pool(
    config: ModelConfig,
    options: WorkerOptions,
    batch: BatchOptions,
    sparse: SparsePlan,
    weight_bytes: int,
    target: Target,
) -> CachePlan:
    batch = batch.or_step_tokens(GPU_STEP_TOKENS if target.is_gpu else CPU_STEP_TOKENS)
    if not target.is_gpu:
        return plan_cache(config, options, batch, sparse.shape, weight_bytes, target.memory)

    def card_with(tensors: int) -> DeviceMemory:
        return DeviceMemory(target.memory, target.memory - _DRIVER_BYTES - tensors, _DRIVER_BYTES, tensors, 0)

    budget, working = Budget(options, card_with(0)), working_bytes(config, batch)
    working += sparse.buffer_bytes(batch.num_slots, wanted_length(config, options))
    budget.check_weights(weight_bytes)
    room = budget.count(card_with(weight_bytes), card_with(weight_bytes + working), graphs=0)
    reckoning = (
        f"a budget of {format_size(budget.size)}, less {format_size(weight_bytes)} of weights and about "
        f"{format_size(budget.size - weight_bytes - room.size)} for a step and the driver"
    )
    room = dataclasses.replace(room, reckoning=reckoning)
    if options.hisparse_bytes is None:
        pool = fit_cache(config, options, batch, sparse.shape, room)
    else:  # the card may be another machine's, whose host is taken to have that much
        pool = fit_split_cache(config, options, batch, sparse, options.hisparse_bytes, room)
    pool.explanation.insert(0, f"Memory: {reckoning}, leaves {format_size(room.size)}")
    return pool
