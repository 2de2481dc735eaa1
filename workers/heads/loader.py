"""Puts a head on the back end beside its model, and compiles the two together."""

import logging
from typing import cast

from msgspec.structs import replace

from greenroom.kernels.backend import Backend, Capacity, Executor, Forward
from greenroom.kernels.draft_ops import HeadBackend
from greenroom.kv.keys import identity_key
from greenroom.kv.sizing import head_working_bytes
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.head_config import Kind
from greenroom.spec.machine import usable_cores
from greenroom.spec.options import BatchOptions, DraftOptions, WorkerOptions
from greenroom.transport.messages import CacheInfo
from greenroom.workers.heads.dflash import DFlash
from greenroom.workers.heads.dspark import DSpark
from greenroom.workers.heads.eagle import Eagle, ParallelEagle
from greenroom.workers.heads.head import Head
from greenroom.workers.heads.mtp import Mtp
from greenroom.workers.heads.sharing import without_copies
from greenroom.workers.loading.loader import Loader
from greenroom.workers.models.llama import Llama

log = logging.getLogger(__name__)

HEADS: dict[Kind, type[Head]] = {
    "eagle3": Eagle,
    "peagle": ParallelEagle,
    "dflash": DFlash,
    "dspark": DSpark,
    "mtp": Mtp,
}


def refuse_head(backend: str) -> SetupError:
    return SetupError(
        f"{backend} cannot run a drafting head.", "Leave the head out, or use another back end."
    )


class HeadLoader:
    head: Head  # once it is attached

    def __init__(
        self,
        target: Checkpoint,
        draft: DraftOptions,
        options: WorkerOptions,
        batch: BatchOptions,
        backend: Backend,
    ) -> None:
        assert draft.head is not None
        if not isinstance(backend, HeadBackend):
            raise refuse_head(f"The back end {backend.description}")
        self._backend: HeadBackend = backend
        self.checkpoint = without_copies(draft.head, target)
        self.limits = draft.head.limits(draft.most_tokens, batch.num_slots)
        self.stores = draft.head.stores
        self.working_bytes = head_working_bytes(draft.head, self.limits, batch)
        own_options = replace(options, quantization=draft.quantization)
        self._loader = Loader(
            self.checkpoint.weights, own_options, backend, options.threads or usable_cores()
        )
        self.weight_bytes = self._loader.weight_bytes

    def attach(self, model: Forward) -> Forward:
        """The model's pass with the head's part in it."""
        checkpoint, decoder = self.checkpoint, cast(Llama, model)
        try:
            self.head = self._loader.load(
                lambda weights: HEADS[checkpoint.kind](checkpoint, weights, decoder, self.limits)
            )
        except SetupError as error:
            numbering = f"whose layers are counted from {checkpoint.first_layer} here"
            raise SetupError(
                f"Cannot load the drafting head {checkpoint.path}, {numbering}. {error}"
            ) from None
        log.info(
            "Drafting head: %s, with %s weights, for up to %d guesses",
            *(checkpoint.kind, self._loader.main_format, self.limits.guesses),
        )
        return self.head.with_model

    def compile(self, forward: Forward, capacity: Capacity) -> Executor:
        executor, self.head.executors = self._backend.compile_with(forward, capacity, self.head.passes())
        return executor

    def describe(self, cache: CacheInfo) -> CacheInfo:
        """Blocks now hold the head's entries too, so no key may be that of an engine without this head."""
        own = identity_key(self._loader.digest, self.checkpoint.identity())
        return replace(
            cache,
            model_key=identity_key(cache.model_key, own, self._loader.numerics),
            weights_key=identity_key(cache.weights_key, own),
            head_guesses=self.limits.guesses,
            head_positions=self.limits.positions,
        )
