"""What --sparse-attention and --hisparse mean for one model: which layers change, and what they keep."""

from dataclasses import dataclass, field, replace

from greenroom.spec.cache_shape import KEYS_AND_VALUES, CacheShape, Store, StoreId, shape_cache
from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.families.minimax import MiniMaxDetails
from greenroom.spec.model_config import ModelConfig
from greenroom.spec.options import SPARSE_BUDGET, SPARSE_METHODS, SPARSE_THRESHOLD, WorkerOptions
from greenroom.spec.sizes import ceil_div, round_up
from greenroom.spec.sparsity import (
    BOUNDS,
    INDEX_KEYS,
    QUEST_RUN,
    ROCKET_RUN,
    SELECTIONS_HELD,
    SHELF_RUNS,
    VOTERS,
    bounds_store,
)

_RUNS = {"quest": QUEST_RUN, "rocketkv": ROCKET_RUN}
_QUEST_DENSE_LAYERS = 2  # their attention is spread too evenly


@dataclass(frozen=True)
class SparsePlan:
    shape: CacheShape
    method: str | None = None
    budget: int = 0  # the tokens that a query selects, by the method or by the model's own indexer
    threshold: float = 0.0
    layers: frozenset[int] = frozenset()
    bounds: dict[int, Store] = field(default_factory=dict)  # by layer, if the method selects
    host_stores: frozenset[StoreId] = frozenset()

    @property
    def numerics(self) -> str:
        """The end of the numerics id. Where the KV lies changes no bit."""
        return f"/{self.method}-{self.budget if self.bounds else self.threshold}" if self.method else ""

    @property
    def voters(self) -> int:
        return VOTERS if self.method == "rocketkv" else 0

    @property
    def on_device(self) -> CacheShape:
        """What HiSparse leaves of a block."""
        groups = (tuple(s for s in group if s.id not in self.host_stores) for group in self.shape.groups)
        return replace(self.shape, groups=tuple(groups))

    @property
    def host_block_bytes(self) -> int:
        return self.shape.block_bytes - self.on_device.block_bytes

    def buffer_bytes(self, slots: int, longest: int) -> int:
        """Of HiSparse's copies on the device."""
        tokens = slots * min(SELECTIONS_HELD * self.budget, longest)
        return ceil_div(tokens, self.shape.block_size) * self.host_block_bytes


def check_sparse_options(options: WorkerOptions) -> None:
    method = options.sparse_attention
    if method not in (None, *SPARSE_METHODS):
        raise SetupError(
            f"There is no sparse attention named {method!r}.", suggest(str(method), SPARSE_METHODS)
        )
    if options.sparse_budget is not None and method not in _RUNS:
        raise SetupError("--sparse-budget is for --sparse-attention quest or rocketkv.", "Leave it out.")
    if options.sparse_threshold is not None and method != "skip-softmax":
        raise SetupError("--sparse-threshold is for --sparse-attention skip-softmax.", "Leave it out.")


def check_hisparse_device(options: WorkerOptions, is_gpu: bool) -> None:
    if options.hisparse_bytes is not None and not is_gpu:
        raise SetupError(
            "--hisparse moves KV from a GPU to the host, and this model runs on the CPU.", "Leave it out."
        )


def plan_sparsity(
    config: ModelConfig, options: WorkerOptions, block_size: int, kv_dtype: str, head: tuple[Store, ...] = ()
) -> SparsePlan:
    """`head` has the stores of a drafting head, which share the blocks and stay dense."""
    check_sparse_options(options)
    method, stores = options.sparse_attention, (*config.cache_stores, *head)
    changed = _changed_stores(config, method) if method else []
    run = _RUNS.get(method or "")
    bounds = {store.layer: bounds_store(store, run, kv_dtype) for store in changed if run}
    shape = shape_cache([*stores, *bounds.values()], block_size, kv_dtype, options.share.layout.context)
    if run:  # a state may have made blocks longer
        shape = shape_cache(
            [*stores, *bounds.values()], round_up(shape.block_size, run * SHELF_RUNS), kv_dtype
        )
    return SparsePlan(
        shape,
        method,
        _budget(config, options),
        float(SPARSE_THRESHOLD if options.sparse_threshold is None else options.sparse_threshold),
        frozenset(store.layer for store in changed),
        bounds,
        _host_stores(config, shape) if options.hisparse_bytes is not None else frozenset(),
    )


def _budget(config: ModelConfig, options: WorkerOptions) -> int:
    if any(store.name == INDEX_KEYS for store in config.cache_stores):
        details = config.details_as(MiniMaxDetails)
        return details.index_topk_blocks * details.index_block_size
    return options.sparse_budget or SPARSE_BUDGET


def _changed_stores(config: ModelConfig, method: str) -> list[Store]:
    lasting = [store for store in config.cache_stores if store.reach is None]
    if any(store.name != KEYS_AND_VALUES for store in lasting):
        raise SetupError(
            f"--sparse-attention is for plain attention, and {config.family} has a sparse or latent kind.",
            "Leave it out.",
        )
    first = _QUEST_DENSE_LAYERS if method == "quest" else 0
    changed = [store for store in lasting if store.layer >= first and config.windows[store.layer] is None]
    if not changed:
        which = f"layer after the first {first}" if first else "layer"
        raise SetupError(
            f"--sparse-attention {method} would change nothing: no {which} attends to the whole context.",
            "Leave it out.",
        )
    return changed


def _host_stores(config: ModelConfig, shape: CacheShape) -> frozenset[StoreId]:
    if not any(store.name == KEYS_AND_VALUES for store in shape.groups[0]):
        raise SetupError(
            f"--hisparse is for plain keys and values, and {config.family} keeps latents.", "Leave it out."
        )
    if len(shape.groups) > 1:
        raise SetupError(
            "--hisparse cannot split blocks that also hold windows or recurrent states.", "Leave it out."
        )
    selecting = {store.layer for store in shape.groups[0] if store.name in (BOUNDS, INDEX_KEYS)}
    if not selecting:
        raise SetupError(
            "--hisparse needs attention that selects pages.",
            "Add --sparse-attention quest or rocketkv, or leave it out.",
        )
    return frozenset((layer, KEYS_AND_VALUES) for layer in selecting)
