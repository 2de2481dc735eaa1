"""The transformers back end. It computes logits on its device, and samples as the reference does."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers

from greenroom.kernels.backend import BackendUnavailableError, Capacity, Span, WholeSequence
from greenroom.kernels.reference.backend import ReferenceBackend
from greenroom.kernels.reference.sampler import sample_spans
from greenroom.kernels.transformers.attention import StepAttention
from greenroom.kernels.transformers.cache import PagedCache
from greenroom.kernels.transformers.model import Model
from greenroom.kernels.transformers.trials import check_answers, find_stores
from greenroom.kernels.transformers.vetting import refusing
from greenroom.kernels.weights import Array
from greenroom.spec.block_layout import BlockLayout
from greenroom.spec.cache_shape import Store
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import DeviceMemory, may_have_gpu
from greenroom.spec.sampling import TokenScores

# Raise this with any change to what a cached key or value means: caches are keyed by it.
VERSION = 1
_LARGEST_CONTEXT = 1 << 30  # of the driver's, which cannot be asked for


class TransformersExecutor:
    def __init__(self, model: Model, cache: PagedCache, tick: Callable[[], None]) -> None:
        self._model = model
        self._cache = cache
        self._tick = tick
        self._logits = torch.empty(0)

    @torch.inference_mode()
    def run(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        self._logits = self._model.forward(spans, StepAttention(spans, self._cache, self._tick))
        return sample_spans(self._logits, spans, self._tick)

    def encode(self, sequences: list[WholeSequence]) -> Array:
        raise TypeError("the transformers back end runs decoders alone")

    def logits(self, rows: int) -> Array:
        return self._logits[:rows].numpy()

    @property
    def block_layout(self) -> BlockLayout:
        return self._cache.layout

    def export_blocks(self, blocks: list[int], targets: list[Array]) -> None:
        for block, target in zip(blocks, targets, strict=True):
            torch.from_numpy(target).copy_(self._cache.blocks[block])

    def import_blocks(self, blocks: list[int], sources: list[Array]) -> None:
        for block, source in zip(blocks, sources, strict=True):
            self._cache.blocks[block].copy_(torch.from_numpy(source))


class TransformersBackend(ReferenceBackend):
    def __init__(self, device: str | None, threads: int) -> None:
        super().__init__(threads)
        self.device = _open_device(device)
        ours, theirs = torch.__version__, transformers.__version__
        self.description = f"transformers {theirs} (torch {ours}) on {self.device}, {threads} threads"
        self.numerics = f"transformers/{VERSION}/{theirs}/{ours}/{self.device.type}"

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def load(
        self, folder: Path, dtype: str, vocab_size: int, max_length: int, max_rows: int
    ) -> tuple[Model, tuple[Store, ...]]:
        """A model that has passed its trials, and what its layers keep."""
        with self._allocating(), refusing(folder):
            model = Model(folder, dtype, self.device, max_length)
            stores = find_stores(model, vocab_size, max_length)
            # To a model, a step's rows look like one sequence.
            check_answers(model, stores, vocab_size, max(max_length, max_rows + 1), self._tick)
        return model, stores

    def bind_cache(self, model: Model, stores: tuple[Store, ...], capacity: Capacity) -> TransformersExecutor:
        with self._allocating():
            return TransformersExecutor(model, PagedCache(stores, capacity, self.device), self._tick)

    def gpu_memory(self) -> DeviceMemory:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        tensors = torch.cuda.memory_reserved(self.device)
        return DeviceMemory(total, free, min(total - free - tensors, _LARGEST_CONTEXT), tensors, 0)

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise SetupError(
                f"{self.device} ran out of memory during start-up.",
                "Free some, use a smaller model, or lower --kv-cache-size.",
            ) from None


def _open_device(name: str | None) -> torch.device:
    if name == "cpu" or (name is None and not (may_have_gpu() and torch.cuda.is_available())):
        return torch.device("cpu")
    device = torch.device("cuda", torch.device(name or "cuda").index or 0)
    if not torch.cuda.is_available() or device.index >= torch.cuda.device_count():
        raise BackendUnavailableError(
            f"torch {torch.__version__} finds no {device}.",
            "Install a CUDA or ROCm build of torch, check CUDA_VISIBLE_DEVICES, or use --device cpu.",
        )
    torch.cuda.set_device(device)  # for this thread, which also runs the steps
    return device
