"""A worker's adapters. All that are installed are resident, so any of them may share a step."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from greenroom.kernels.backend import Backend, DeviceBackend, Forward
from greenroom.kernels.lora_ops import Adapted, Deltas, LoraBackend
from greenroom.kernels.ops import Matrix
from greenroom.spec.adapter import read_adapter
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import WorkerOptions
from greenroom.spec.parallel import Share
from greenroom.workers.adapters.ops import adapted
from greenroom.workers.adapters.prepared import Prepared, prepare
from greenroom.workers.adapters.targets import delta_shape, module_key, room_bytes, survey
from greenroom.workers.loading.shares import Origin
from greenroom.workers.loading.sources import open_source
from greenroom.workers.loading.weights import Weights

log = logging.getLogger(__name__)


class Adapters:
    """`prepare` may run on any thread. The rest belongs to the one that runs steps."""

    def __init__(
        self, checkpoint: Checkpoint, options: WorkerOptions, backend: Backend, activation_dtype: str
    ) -> None:
        if not isinstance(backend, LoraBackend):
            raise SetupError(
                f"The back end {backend.description} cannot run LoRA adapters.", "Leave out --enable-lora."
            )
        self._backend = backend
        self._checkpoint = checkpoint
        self._names = open_source(checkpoint)
        self._options = options
        self._dtype = activation_dtype
        whole = survey(checkpoint.config, self._names, Share())
        self.shapes = {module_key(each.module) or "": each.shape for each in whole}
        self._deltas: list[tuple[str, Origin, Deltas]] = []  # by module key. A module may have several
        self._slots: dict[str, int] = {}  # by id

    def bytes_of(self, share: Share) -> int:
        origins = survey(self._checkpoint.config, self._names, share)
        return room_bytes(origins, self._options, self._dtype, isinstance(self._backend, DeviceBackend))

    def build(self, model: Callable[[Weights], Forward], weights: Weights) -> Forward:
        """The model, with empty slots beside each matrix that can take an adapter."""
        return adapted(model(weights.adapting(self._attach)))

    def __contains__(self, id: str) -> bool:
        return id in self._slots

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(self._slots)

    @property
    def has_room(self) -> bool:
        return len(self._slots) < self._options.max_loras

    def slot(self, id: str) -> int:
        return self._slots[id]

    def prepare(self, folder: Path) -> Prepared:
        """Slow, and changes nothing."""
        adapter = read_adapter(folder)
        largest = np.finfo(np.float16 if self._dtype == "float16" else np.float32).max
        prepared = prepare(adapter, self.shapes, self._options.max_lora_rank, float(largest))
        # An adapter records only its base's name, which a copy, a quantisation or a fine-tune does not keep.
        if Path(adapter.base).name.casefold() not in self._checkpoint.path.casefold():
            log.warning(
                "The adapter %s was trained on %r. Its shapes fit %s, but that may be another model",
                *(folder, adapter.base, self._checkpoint.path),
            )
        return prepared

    def install(self, prepared: Prepared) -> None:
        if prepared.id in self._slots:
            return
        if not self.has_room:
            raise SetupError(
                f"{self._options.max_loras} adapters are loaded, which is all that --max-loras allows.",
                "Unload one, or raise it.",
            )
        slot = min(set(range(self._options.max_loras)) - set(self._slots.values()))
        for key, origin, deltas in self._deltas:
            if key in prepared.modules:
                a, b = prepared.modules[key]
                deltas.write(slot, a[:, origin.columns], b[origin.rows])
            else:
                deltas.clear(slot)
        self._slots[prepared.id] = slot

    def drop(self, id: str) -> None:
        """No later step may have a sequence that uses it."""
        self._slots.pop(id, None)

    def _attach(self, matrix: Matrix, origin: Origin) -> Matrix:
        if not (key := module_key(origin.module)):
            return matrix
        deltas = self._backend.deltas(delta_shape(origin, self._options, self._dtype))
        self._deltas.append((key, origin, deltas))
        return Adapted(matrix, deltas)
