"""What a worker needs from a back end, and how one is chosen."""

import logging
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pkgutil import resolve_name
from typing import Any, Protocol, runtime_checkable

from greenroom.kernels.ops import Matrix, Ops, Tensor, Vector
from greenroom.kernels.weights import Array, Dense, Packed, Quantized, Weight
from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.sampling import SamplingParams, TokenScores

log = logging.getLogger(__name__)

Forward = Callable[[Ops], Tensor]


@dataclass(frozen=True)
class Capacity:
    """The most that a step may hold, and the cache that it may use. An encoder has none."""

    max_rows: int
    max_output_rows: int
    num_blocks: int = 0
    block_size: int = 0
    kv_dtype: str = "float32"


@dataclass(slots=True)
class SequenceState:
    tokens: "array[int]"
    block_tables: "list[array[int]]"  # one for each cache group
    sampler: Any  # from Backend.sampler
    # int32, a row for each of the next span's last positions: bit t is set if a grammar allows token t.
    masks: Array | None = None
    second_segment: int | None = None  # as in a WholeSequence


# (sequence, start, count, outputs): compute `count` positions from `start`, and give the token that
# follows each of the last `outputs`. Inside the prompt that is the prompt's own token.
Span = tuple[SequenceState, int, int, int]

# An encoder's input: tokens, and where the second text begins if they are a pair.
WholeSequence = tuple[list[int], int | None]


class Executor(Protocol):
    """A model bound to its KV cache."""

    def run(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        """One token for each output row, and scores for the rows whose samplers ask for them."""

    def encode(self, sequences: list[WholeSequence]) -> Array:
        """An encoder's step. One row for each sequence, valid until the next step."""

    def logits(self, rows: int) -> Array:
        """The first output rows of the latest step, valid until the next one."""


class Backend(Protocol):
    description: str
    numerics: str  # equal for back ends that compute the same bits

    def quantize(self, weight: Dense, format: str) -> Quantized: ...
    def matrix(self, weight: Weight, bias: Array | None = None) -> Matrix: ...
    def vector(self, values: Array) -> Vector: ...
    def sampler(self, params: SamplingParams, prompt_length: int) -> Any: ...
    def compile(self, forward: Forward, capacity: Capacity) -> Executor: ...

    def bytes_per_weight(self, format: str) -> float:
        """The memory that a matrix in this format takes once loaded."""

    def progress(self) -> int:
        """A count that grows while a step computes. Any thread may ask."""


@runtime_checkable
class Packer(Protocol):
    """A back end whose `matrix` is `pack` and then `bind`, so that the packing can be kept."""

    layout: str  # changes whenever the bytes of a Packed would

    def pack(self, weight: Weight) -> Packed: ...
    def bind(self, packed: Packed, bias: Array | None = None) -> Matrix: ...


class BackendUnavailableError(SetupError):
    pass


# Factories take a thread count. They are imported when chosen, since torch takes seconds to import.
BACKENDS = {
    "cpu": "greenroom.kernels.cpu.backend:CpuBackend",
    "reference": "greenroom.kernels.reference.backend:ReferenceBackend",
}
ENTRY_POINT_GROUP = "greenroom.backends"


def open_backend(name: str | None, threads: int) -> Backend:
    if name is None:
        try:
            return open_backend("cpu", threads)
        except BackendUnavailableError as error:
            log.warning(
                "%s\nUsing the reference back end instead: it is several times slower, holds every weight "
                "in 32 bits, and does not give the same answer bit for bit across batches.",
                error,
            )
            return open_backend("reference", threads)
    targets = BACKENDS
    if name not in targets:
        targets = targets | {
            point.name: point.value for point in metadata.entry_points(group=ENTRY_POINT_GROUP)
        }
    if name not in targets:
        raise SetupError(f"There is no back end named {name!r}.", suggest(name, targets))
    backend: Backend = resolve_name(targets[name])(threads)
    return backend
