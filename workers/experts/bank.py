"""The experts that one expert worker holds. Between calls, any may be loaded or dropped."""

import logging
from functools import partial

import numpy as np

from greenroom.kernels.choice import choose_backend
from greenroom.kernels.ops import GatedMlp, Gating
from greenroom.kernels.parallel_ops import ExpertBackend
from greenroom.kernels.weights import Array
from greenroom.kv.keys import identity_key
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import usable_cores
from greenroom.spec.options import WorkerOptions
from greenroom.spec.parallel import Share
from greenroom.transport.messages import ExpertCall
from greenroom.workers.loading.loader import Loader
from greenroom.workers.loading.sources import open_source
from greenroom.workers.loading.weighing import weigh
from greenroom.workers.loading.weights import Weights
from greenroom.workers.models import MODELS

log = logging.getLogger(__name__)

_ROWS_A_READING = 4  # reading an expert's weights takes about as long as computing this many rows


class Bank:
    def __init__(self, checkpoint: Checkpoint, options: WorkerOptions) -> None:
        threads, config, source = (
            options.threads or usable_cores(),
            checkpoint.config,
            open_source(checkpoint),
        )
        self.backend = backend = choose_backend(options, threads)
        if not isinstance(backend, ExpertBackend):
            raise SetupError(
                f"The back end {backend.description} cannot be an expert worker.", "Use another."
            )
        log.info("Back end: %s", backend.description)
        loader = Loader(checkpoint, options, backend, threads)
        self.numerics, digest = loader.numerics, loader.hash_weights()
        self.weights_key = digest and identity_key(digest, config.identity(), checkpoint.quantization)
        self._run = partial(backend.run_experts, activation_dtype=loader.activation_dtype)
        self._config = config
        self._weights = Weights(source, backend, options, None)
        model = weigh(source, Share(), partial(MODELS[config.family], config))
        self._weights.require(model.tensors)  # now, while a mistake still stops the server
        self._readers = model.expert_readers
        self._experts: dict[int, dict[int, GatedMlp]] = {layer: {} for layer in self._readers}
        self._loads: dict[int, Array] = {}

    @property
    def layers(self) -> list[int]:
        return list(self._readers)

    def hold(self, layer: int, wanted: list[int]) -> None:
        kept = self._experts[layer] = {id: each for id, each in self._experts[layer].items() if id in wanted}
        if new := [id for id in wanted if id not in kept]:
            kept |= zip(new, self._readers[layer](self._weights, new), strict=True)

    def compute(self, call: ExpertCall) -> bytes | None:
        config, held = self._config, self._experts[call.layer]
        x = np.frombuffer(call.rows, np.float32).reshape(-1, config.hidden_size)
        chosen = np.frombuffer(call.chosen, np.int32).reshape(len(x), -1)
        counts = np.bincount(chosen[chosen >= 0], minlength=config.num_local_experts)
        used = np.flatnonzero(counts).tolist()
        if not all(id in held for id in used):
            return None
        self._loads[call.layer] = self._loads.get(call.layer, 0) + counts + _ROWS_A_READING * (counts > 0)
        places = np.full(len(counts) + 1, -1, np.int32)  # among those used. The last entry keeps -1 as it is
        places[used] = np.arange(len(used))
        return self._run(x, places[chosen], [held[id] for id in used], Gating(*call.gating)).tobytes()

    def take_loads(self) -> dict[int, list[float]]:
        loads, self._loads = self._loads, {}
        return {layer: own.astype(float).tolist() for layer, own in loads.items()}
