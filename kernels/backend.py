"""What a worker needs from a back end. choice.py picks one."""

from array import array
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from greenroom.kernels.ops import Matrix, Ops, Tensor, Vector
from greenroom.kernels.weights import Array, Dense, Packed, Quantized, Weight
from greenroom.spec.block_layout import BlockLayout
from greenroom.spec.cache_shape import Store, StoreId
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import DeviceMemory
from greenroom.spec.sampling import SamplingParams, TokenScores

STEPS_IN_FLIGHT = 2  # on a device: one that it runs, and one queued behind it
NO_ADAPTER = -1

Forward = Callable[[Ops], Tensor]


@dataclass(frozen=True)
class Capacity:
    """The most that a step may hold, and the cache that it may use. An encoder has none."""

    max_rows: int
    max_output_rows: int
    num_blocks: int = 0
    block_size: int = 0
    kv_dtype: str = "float32"
    # For a device, which allocates everything ahead. 0 is as much as the numbers above allow.
    max_sequences: int = 0
    max_length: int = 0
    activation_dtype: str = "float32"
    groups: Mapping[StoreId, int] | None = None  # each store's cache group, where there are several
    host_stores: frozenset[StoreId] = frozenset()  # those that a device leaves in the host's memory

    @property
    def num_slots(self) -> int:
        return self.max_sequences or self.max_rows

    @property
    def longest(self) -> int:
        return self.max_length or self.num_blocks * self.block_size

    def group(self, store: Store) -> int:
        return self.groups[store.id] if self.groups else 0


@dataclass(slots=True)
class SequenceState:
    tokens: "array[int]"
    block_tables: "list[array[int]]"  # one for each cache group
    sampler: Any  # from Backend.sampler
    # int32, a row for each of the next span's last positions: bit t is set if a grammar allows token t.
    masks: Array | None = None
    second_segment: int | None = None  # as in a WholeSequence
    num_guesses: int = 0  # that end the next span. The span after it may begin at any of them
    slot: int = 0  # its own while it runs. Some ops keep a little for each
    first_remembered: int = 0  # the positions before this were not computed in its slot
    adapter: int = NO_ADAPTER  # the slot of its LoRA adapter: see lora_ops.py


# (sequence, start, count, outputs): compute `count` positions from `start`, and give the token that
# follows each of the last `outputs`. Inside the prompt that is the prompt's own token.
Span = tuple[SequenceState, int, int, int]

# An encoder's input: tokens, and where the second text begins if they are a pair.
WholeSequence = tuple[list[int], int | None]


def whole_spans(sequences: list[WholeSequence]) -> list[Span]:
    return [
        (SequenceState(array("i", tokens), [], None, second_segment=second), 0, len(tokens), 1)
        for tokens, second in sequences
    ]


class Executor(Protocol):
    """A model bound to its KV cache."""

    def run(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        """One token for each output row, and scores for the rows whose samplers ask for them."""

    def encode(self, sequences: list[WholeSequence]) -> Array:
        """An encoder's step. One row for each sequence, valid until the next step."""

    def logits(self, rows: int) -> Array:
        """The first output rows of the latest step, valid until the next one."""


@runtime_checkable
class BlockMover(Protocol):
    """An executor whose cache's blocks can leave it and come back. Moves keep their order among the steps."""

    @property
    def block_layout(self) -> BlockLayout: ...

    def export_blocks(self, blocks: list[int], targets: list[Array]) -> Callable[[], None] | None:
        """Fills the targets' bytes: now, or else when the function is called, which any thread may."""

    def import_blocks(self, blocks: list[int], sources: list[Array]) -> None:
        """The sources are free again on return."""


class Sampled(NamedTuple):
    token_ids: list[int]
    scores: dict[int, TokenScores]
    busy_s: float
    idle_s: float  # since the step before


class QueuedStep(Protocol):
    def wait(self) -> None:
        """Any thread may."""

    def result(self) -> Sampled:
        """After `wait`, and before the next step is sampled."""


@runtime_checkable
class DeviceExecutor(Executor, Protocol):
    """It queues a step in two halves, and waits for neither.

    A step's `forward` may follow the `sample` of the one before at once. A token that is not yet known
    is then written ~row, for that output row of the step before. `sample` needs every token known.
    """

    @property
    def num_graphs(self) -> int: ...
    def allocate_cache(self, num_blocks: int) -> None: ...
    def forward(self, spans: list[Span]) -> None: ...
    def sample(self, spans: list[Span]) -> QueuedStep: ...

    def buffer_counts(self) -> tuple[int, int]:
        """With `host_stores`: the runs that finished steps have chosen, and those read from the host."""


class Backend(Protocol):
    """It may also list `kv_dtypes`, if it reads other caches than those of FLOAT_BYTES."""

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


@runtime_checkable
class DeviceBackend(Backend, Protocol):
    """A back end with memory of its own. A model is compiled with no cache, which then takes what is left."""

    def compile(self, forward: Forward, capacity: Capacity) -> DeviceExecutor: ...
    def memory(self) -> DeviceMemory: ...

    def starting(self) -> AbstractContextManager[None]:
        """Within it, `memory` counts this worker's alone."""


class BackendUnavailableError(SetupError):
    pass
