"""How many KV blocks to have, and so how long a sequence can be."""

from dataclasses import dataclass

from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.cache_shape import CacheShape, shape_cache
from greenroom.spec.errors import SetupError
from greenroom.spec.head_config import HeadCheckpoint, HeadLimits
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.options import MOST_DRAFT_TOKENS, BatchOptions, WorkerOptions
from greenroom.spec.sizes import format_size
from greenroom.spec.sparse_plan import SparsePlan

DEFAULT_SHARE = 0.5  # of the memory that the model leaves, since the machine has other work too
SHORTEST_USEFUL_CONTEXT = 256
_PROCESS_BYTES = 100_000_000  # the other hosts, and one tensor in the midst of loading


@dataclass(frozen=True)
class CachePlan:
    num_blocks: int
    max_model_len: int
    explanation: list[str]


@dataclass(frozen=True)
class Room:
    """The memory that is left for a cache."""

    size: int
    share: float  # that it takes by default
    reckoning: str  # how `size` came about
    cure: str  # how to get more


def kv_bytes_per_token(config: ModelConfig, kv_dtype: str) -> int:
    """Of what is kept of every token, and so without a sequence's tail."""
    shape = shape_cache(config.cache_stores, PAGE_TOKENS, kv_dtype)
    return shape.block_bytes // shape.block_size


def working_bytes(config: ModelConfig, batch: BatchOptions) -> int:
    """A generous bound on what a full step needs besides weights and KV."""
    logits = batch.max_output_rows * config.vocab_size
    return 4 * (batch.max_num_batched_tokens * _row_width(config) + logits) + _PROCESS_BYTES


def head_working_bytes(head: HeadCheckpoint, limits: HeadLimits, batch: BatchOptions) -> int:
    """The same for what a head adds: its part of a step, its own passes, and the states that it keeps."""
    config = head.weights.config
    width = _row_width(config) + 2 * len(head.taps) * config.hidden_size
    own_passes = limits.rows * (width + head.vocab_size + config.vocab_size)
    states = limits.slots * (MOST_DRAFT_TOKENS + 1) * config.hidden_size
    return 4 * (batch.max_num_batched_tokens * width + own_passes + states)


def _row_width(config: ModelConfig) -> int:
    return max(
        8 * config.hidden_size + 3 * config.intermediate_size,
        (8 * config.hidden_size + 3 * config.expert_size) * config.num_experts_per_tok,
    )


def check_encoder_memory(config: ModelConfig, max_rows: int, weight_bytes: int, free: int) -> None:
    """An encoder has no cache and no logits."""
    working = 4 * max_rows * (8 * config.hidden_size + 3 * config.intermediate_size) + _PROCESS_BYTES
    if weight_bytes + working > free:
        raise SetupError(
            f"Too little memory: {format_size(free)} is free, but the weights need "
            f"{format_size(weight_bytes)} and a step {format_size(working)}.",
            "Free some, use --quantization or a smaller model, or lower --max-num-batched-tokens.",
        )


def wanted_length(config: ModelConfig, options: WorkerOptions) -> int:
    length = options.max_model_len or config.max_position_embeddings
    if length > config.max_position_embeddings:
        raise SetupError(
            f"--max-model-len {length} is more than the model's limit, {config.max_position_embeddings}.",
            "Lower it, or leave it out.",
        )
    return length


def plan_cache(
    config: ModelConfig,
    options: WorkerOptions,
    batch: BatchOptions,
    shape: CacheShape,
    weight_bytes: int,
    free: int,
    head_working: int = 0,
) -> CachePlan:
    """For a cache in the machine's own memory."""
    working = working_bytes(config, batch) + head_working
    budget = (
        f"{format_size(free)} free, less {format_size(weight_bytes)} of weights "
        f"and {format_size(working)} of working memory"
    )
    room = Room(free - weight_bytes - working, DEFAULT_SHARE * options.memory_share, budget, "Free some")
    plan = fit_cache(config, options, batch, shape, room)
    plan.explanation.insert(0, f"Memory: {budget}, leaves {format_size(room.size)}")
    return plan


def fit_cache(
    config: ModelConfig,
    options: WorkerOptions,
    batch: BatchOptions,
    shape: CacheShape,
    room: Room,
    most_blocks: int | None = None,
) -> CachePlan:
    wanted_len = wanted_length(config, options)
    block_bytes = shape.block_bytes
    least_len = options.max_model_len or min(wanted_len, SHORTEST_USEFUL_CONTEXT)
    least = shape.blocks_for(least_len) * block_bytes

    if options.kv_cache_bytes is None:
        most_useful = batch.max_num_seqs * shape.blocks_for(wanted_len) * block_bytes
        size = max(least, min(int(room.size * room.share), most_useful))
        reason = "enough for every slot" if size == most_useful else f"{room.share:.0%} of what is left"
        reason = "the least that will do" if size == least else reason
    else:
        size, reason = options.kv_cache_bytes, "set by --kv-cache-size"
        if size < (least if options.max_model_len else shape.blocks_for(1) * block_bytes):
            raise SetupError(
                f"--kv-cache-size {format_size(size)} is too small: "
                f"{least_len} tokens need {format_size(least)}.",
                "Raise it, or lower --max-model-len.",
            )
    if size > room.size:
        raise SetupError(
            f"Too little memory: {room.reckoning}, leaves no room for a KV cache of {format_size(size)}.",
            f"{room.cure}, use --quantization or a smaller model, "
            "or lower --kv-cache-size or --max-model-len.",
        )

    num_blocks = size // block_bytes
    if most_blocks is not None and most_blocks < num_blocks:
        num_blocks, reason = most_blocks, "as many blocks as --hisparse holds"
    tokens = shape.longest(num_blocks)
    explanation = [
        f"KV cache: {format_size(num_blocks * block_bytes)} ({reason}): "
        f"{tokens:,} tokens of {shape.kv_dtype} in {num_blocks:,} blocks",
    ]
    if tokens < wanted_len:
        explanation.append(
            f"The context is cut from {wanted_len:,} to the {tokens:,} tokens that the KV cache holds"
        )
    return CachePlan(num_blocks, min(wanted_len, tokens), explanation)


def fit_split_cache(
    config: ModelConfig,
    options: WorkerOptions,
    batch: BatchOptions,
    sparse: SparsePlan,
    free: int,
    room: Room,
) -> CachePlan:
    """For HiSparse. A block has a part in the host's memory, which has `free` left, and one in `room`."""
    size, block_bytes = options.hisparse_bytes or 0, sparse.host_block_bytes
    least_len = options.max_model_len or 1
    if size < (least := sparse.shape.blocks_for(least_len) * block_bytes):
        raise SetupError(
            f"--hisparse {format_size(size)} is too small: the least that will do is {format_size(least)}.",
            "Raise it, or lower --max-model-len.",
        )
    if size > free:
        raise SetupError(
            f"Too little memory: --hisparse asks for {format_size(size)}, and {format_size(free)} is free.",
            "Lower it, or free some.",
        )
    plan = fit_cache(config, options, batch, sparse.on_device, room, size // block_bytes)
    buffers = sparse.buffer_bytes(batch.num_slots, wanted_length(config, options))
    plan.explanation.append(
        f"HiSparse: the keys and values of {len(sparse.host_stores)} layers take "
        f"{format_size(plan.num_blocks * block_bytes)} more, in the host's memory. On the GPU, buffers for "
        f"{batch.num_slots:,} sequences (--max-num-seqs) take {format_size(buffers)} of a step's memory"
    )
    return plan
