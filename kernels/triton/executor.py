"""A recorded model bound to its cache. Within a step the host only queues work, and never waits."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from greenroom.kernels.backend import Capacity, Sampled, Span, WholeSequence, whole_spans
from greenroom.kernels.draft_ops import Places, Ring
from greenroom.kernels.ops import Ops, Tensor
from greenroom.kernels.triton.device import Event, download
from greenroom.kernels.triton.inputs import Sizes
from greenroom.kernels.triton.mover import BlockMover
from greenroom.kernels.triton.program import Program
from greenroom.kernels.triton.recorder import Recorder
from greenroom.kernels.triton.sampler import BatchSampler
from greenroom.kernels.triton.shared import Shared
from greenroom.kernels.weights import Array
from greenroom.spec.block_layout import BlockLayout
from greenroom.spec.sampling import TokenScores


@dataclass(frozen=True)
class QueuedStep:
    sampler: BatchSampler
    previous_end: Event
    forward: tuple[Event, Event]
    sampling: tuple[Event, Event]

    def wait(self) -> None:
        self.sampling[1].synchronize()

    def result(self) -> Sampled:
        busy_ms = sum(begin.elapsed_time(end) for begin, end in (self.forward, self.sampling))
        idle_ms = self.previous_end.elapsed_time(self.sampling[1]) - busy_ms
        return Sampled(*self.sampler.results(), busy_ms / 1000, max(0.0, idle_ms / 1000))


class Recording(NamedTuple):
    recorder: Recorder
    logits: torch.Tensor | None


def record(shared: Shared, forward: Callable[[Ops], Tensor | None], capacity: Capacity) -> Recording:
    """Matrices move while they are stacked, so record all that share any before capturing a graph."""
    recorder = Recorder(shared, capacity)
    if (result := forward(recorder)) is None:
        return Recording(recorder, None)
    logits = recorder.computed(result, torch.float32)
    if not logits.memory.is_contiguous():
        logits = recorder.combine(logits, None, logits.memory.dtype)
    return Recording(recorder, logits.memory)


class TritonPass:
    """One recording, with its own inputs, graphs and sampler."""

    def __init__(self, recording: Recording, graphs: bool) -> None:
        recorder, self._logits = recording
        device, capacity = recorder.device, recorder.capacity
        self._device = device
        self._shared = recorder.shared
        self.cache = recorder.cache
        self.inputs = recorder.inputs
        has_exchanges = any(launch.exchange for launch in recorder.launches)
        self.inputs.lay_out(has_output_rows=self._logits is not None or has_exchanges)
        self.program = Program(device, recorder.launches, capacity.max_rows, self.inputs.most_output_rows)
        self.program.prepare(self.inputs, graphs, decodes=self.cache.block_bytes > 0)
        if capacity.block_size and self._logits is not None:
            self._sampler = BatchSampler(device, capacity, self._logits, recorder.sampled)
            self._sampler.warm_up()

    def run(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        if not spans:
            return [], {}
        self._submit(self.inputs.stage(spans, self.cache.num_blocks))
        return self.conclude(spans)

    def compute(self, spans: list[Span]) -> Iterator[None]:
        sizes = self.inputs.stage(spans, self.cache.num_blocks)
        self.inputs.send()
        return self.program.submit_in_turns(sizes)

    def conclude(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        samples = self._logits is not None and any(outputs for *_, outputs in spans)
        if samples:
            self._sampler.submit(spans)
        self._device.event().synchronize()
        return self._sampler.results() if samples else ([], {})

    def logits(self, rows: int) -> Array:
        assert self._logits is not None
        return download(self._device, self._logits[:rows]).float().numpy()

    def remembered(self, ring: Ring, only: Places = ...) -> Array:
        self._device.event().synchronize()  # before any rows are picked out
        return download(self._device, self._shared.ring(ring)[only]).numpy()

    def _submit(self, sizes: Sizes) -> None:
        self.inputs.send()
        self.program.submit(sizes)


class TritonExecutor(TritonPass):
    """The model's own pass. It owns the cache, and its steps can be queued."""

    def __init__(self, recording: Recording, graphs: bool, passes: Sequence[TritonPass] = ()) -> None:
        super().__init__(recording, graphs)
        recorder, device = recording.recorder, self._device
        self.num_graphs = sum(each.program.num_graphs for each in (self, *passes))
        if self.cache.block_bytes:
            self._mover = BlockMover(device, self.cache)
        if recorder.capacity.num_blocks:
            self.allocate_cache(recorder.capacity.num_blocks)
        self._buffers = recorder.sparse.buffer_inputs
        self._buffer_counts = device.pinned((2,), torch.int64).zero_()
        self._forwards: deque[tuple[Event, Event]] = deque()
        self._last_end = device.event()

    def allocate_cache(self, num_blocks: int) -> None:
        self.cache.allocate(num_blocks)
        if self.cache.block_bytes:
            self._mover.warm_up()

    @property
    def block_layout(self) -> BlockLayout:
        return self.cache.layout

    def export_blocks(self, blocks: list[int], targets: list[Array]) -> Callable[[], None]:
        return self._mover.export_blocks(blocks, targets)

    def import_blocks(self, blocks: list[int], sources: list[Array]) -> None:
        self._mover.import_blocks(blocks, sources)

    def forward(self, spans: list[Span]) -> None:
        # The step's clock starts with its copy, so that the host's planning counts as idle time.
        sizes = self.inputs.stage(spans, self.cache.num_blocks)
        began = self._device.event()
        self._submit(sizes)
        self._forwards.append((began, self._device.event()))

    def sample(self, spans: list[Span]) -> QueuedStep:
        began = self._device.event()
        self._sampler.submit(spans)
        previous_end, self._last_end = self._last_end, self._device.event()
        return QueuedStep(self._sampler, previous_end, self._forwards.popleft(), (began, self._last_end))

    def buffer_counts(self) -> tuple[int, int]:
        chosen, missed = self._buffer_counts.tolist()
        return chosen, missed

    def encode(self, sequences: list[WholeSequence]) -> Array:
        self.forward(whole_spans(sequences))
        self._forwards.clear()
        return self.logits(len(sequences))

    def _submit(self, sizes: Sizes) -> None:
        super()._submit(sizes)
        if self._buffers:
            self._device.submit(partial(self._buffer_counts.copy_, self._buffers.counts, non_blocking=True))
