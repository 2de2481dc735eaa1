"""What a worker or a rank needs to be a part of something: its collectives, and its calls to experts."""

from typing import TYPE_CHECKING

from greenroom.kernels.backend import BlockMover, DeviceBackend, Forward
from greenroom.kv.shards import Shards
from greenroom.spec.cache_shape import shape_cache
from greenroom.spec.options import Deployment, likely_device
from greenroom.transport.actor import Runtime
from greenroom.transport.messages import CacheInfo
from greenroom.transport.windows.tcp_server import resolve
from greenroom.workers.adapter_keeper import AdapterKeeper
from greenroom.workers.experts.caller import ExpertCaller
from greenroom.workers.experts.ops import calling_experts
from greenroom.workers.parallel.moves import SharedMover
from greenroom.workers.parallel.ops import on_rank
from greenroom.workers.patience import Patience
from greenroom.workers.runner import Runner
from greenroom.workers.startup import start_runner

if TYPE_CHECKING:
    from greenroom.workers.parallel.collectives import Collectives

# The watchdog finds a rank that is stuck. This is for ranks that all wait, so it must outlast any step.
_HANG_TIMEOUTS_A_COLLECTIVE = 30


class Part:
    """That of a worker which is a whole engine has neither."""

    runner: Runner  # once it has started
    group: "Collectives"  # then too, if there are other ranks

    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        topology, name = deployment.topology, runtime.name
        self._model = deployment.model_of(name)
        self._options = deployment.worker_options(name)
        self._node = topology.nodes.get(topology.node_of(name))
        self._timeout_s = _HANG_TIMEOUTS_A_COLLECTIVE * topology.supervision.hang_timeout_s
        self._patience = Patience()
        self.share = self._options.share
        self.has_peers = self.share.layout.num_ranks > 1
        self.experts = None if self.share.has_experts else ExpertCaller(runtime, deployment, self._patience)
        self._adapters = AdapterKeeper(runtime, deployment)

    def start(self) -> CacheInfo:
        model = self._model
        if self.has_peers:
            from greenroom.workers.parallel import collectives  # which imports torch

            self.group = collectives.Collectives(self.share, self._patience)
        self.runner, cache = start_runner(
            model.checkpoint, self._options, model.batch, None, model.draft, self._wrap
        )
        if self.has_peers and not cache.numerics.startswith("reference"):
            collectives.spare_the_cores()
        if self.has_peers and cache.is_on_gpu:  # NCCL waits on the card, where nothing tells it from work
            self.runner.run_spans = self._patience.waiting()(self.runner.run_spans)
        if self.experts:
            self.experts.weights_key = cache.weights_key
        self._adapters.start(self.runner.adapters)
        return cache

    def handle(self, message: object) -> None:
        """Sees each of its actor's messages."""
        self._adapters.handle(message)
        if self.experts:
            self.experts.handle(message)

    def _wrap(self, model: Forward) -> Forward:
        if self.has_peers:
            model = on_rank(model, self._model.checkpoint.config, self.share, self.group)
        return calling_experts(model, self.experts) if self.experts else model

    def terms(self, cache: CacheInfo) -> str:
        """What each rank's own flags and device must come to alike."""
        batch = self._model.batch
        steps = f"steps of {cache.default_step_tokens} tokens and {batch.max_num_seqs} sequences"
        weights = f"the weights {cache.weights_key.hex()[:16]}, " if self._node else ""
        return f"{weights}{cache.numerics}, {self.share.layout}, blocks of {cache.block_size}, {steps}"

    def mover(self, cache: CacheInfo) -> BlockMover | None:
        """Of the engine's whole blocks, if the back end can move any."""
        own, config = self.runner.executor, self._model.checkpoint.config
        if not isinstance(own, BlockMover) or not self.has_peers:
            return own if isinstance(own, BlockMover) else None
        shape = shape_cache(config.cache_stores, cache.block_size, cache.dtype)
        shards = Shards(config, shape, self.share.layout, own.block_layout.order)
        return SharedMover(own, shards, self.share.rank, self.group)

    def listen(self) -> tuple[str, int]:
        return (address := self._address()), self.group.listen(address, self._timeout_s)

    def connect(self, store_at: tuple[str, int]) -> None:
        device = likely_device(self._options) if isinstance(self.runner.backend, DeviceBackend) else "cpu"
        self.group.connect(store_at, self._address(), self._timeout_s, device, self._options.exact)

    def progress(self) -> int:
        return self.runner.backend.progress() + self._patience.progress()

    def _address(self) -> str:
        return resolve(self._node.address.rpartition(":")[0]) if self._node else "127.0.0.1"
