"""Puts a checkpoint's weights on a back end, and says beforehand what they will be there."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from greenroom.kernels.backend import Backend, DeviceBackend, Packer
from greenroom.spec.block_layout import FLOAT_BYTES
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.options import WorkerOptions
from greenroom.spec.parallel import Share
from greenroom.workers.loading.digest import weights_digest
from greenroom.workers.loading.footprint import footprint
from greenroom.workers.loading.packed_cache import cache_path, read_cache, write_cache
from greenroom.workers.loading.sources import open_source
from greenroom.workers.loading.weighing import weight_fraction
from greenroom.workers.loading.weights import Weights

log = logging.getLogger(__name__)
Model = TypeVar("Model")


class Loader:
    def __init__(
        self, checkpoint: Checkpoint, options: WorkerOptions, backend: Backend, threads: int
    ) -> None:
        self._checkpoint = checkpoint
        self._options = options
        self._backend = backend
        self._threads = threads
        self._source = open_source(checkpoint)
        self.digest = b""  # of the weights' content, once they are loaded

        stored, wanted = self._source.census(), options.quantization or options.dtype
        if wanted and (kept := sorted(stored.keys() - FLOAT_BYTES.keys())):
            log.warning("Weights that are stored quantised (%s) are not converted", ", ".join(kept))
        on_gpu = isinstance(backend, DeviceBackend)
        sizes = footprint(stored, options, backend.bytes_per_weight, on_gpu)
        self.weight_bytes, self.main_format, self.activation_dtype, self.default_kv_dtype = sizes

        self.numerics = f"{backend.numerics}/{wanted or 'stored'}"
        if on_gpu:
            self.numerics += f"/{self.activation_dtype}"

    def bytes_of(self, share: Share, build: Callable[[Weights], object]) -> int:
        """A rank's part of `weight_bytes`."""
        return int(self.weight_bytes * weight_fraction(self._source, share, build))

    def hash_weights(self) -> bytes:
        return weights_digest(self._checkpoint, self._threads) if self._options.hashes_weights else b""

    def load(self, build: Callable[[Weights], Model]) -> Model:
        options, backend = self._options, self._backend
        path, kept = None, None
        if options.weight_cache != "off" and isinstance(backend, Packer):
            share = [] if options.share == Share() else [options.share]
            path = cache_path(self._checkpoint, backend.layout, options.dtype, options.quantization, *share)
            if kept := read_cache(path, mapped=options.weight_cache == "map"):
                log.info("Using the packed weights in %s", path)
        packed, digest = kept or ({}, b"")
        self.digest = digest or self.hash_weights()
        model = build(Weights(self._source, self._backend, options, packed))
        if path and not kept:  # behind the first requests, which need not wait for a disk
            arguments = (path, packed, self.digest, options.weight_cache_bytes)
            threading.Thread(target=write_cache, args=arguments, name="packed-cache").start()
        return model
