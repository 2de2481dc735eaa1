"""A recorded model bound to its cache. Within a step the host only queues work, and never waits."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from greenroom.kernels.backend import Capacity, Forward, Sampled, Span, WholeSequence, whole_spans
from greenroom.kernels.triton.device import Device, Event, download
from greenroom.kernels.triton.mover import BlockMover
from greenroom.kernels.triton.program import Program
from greenroom.kernels.triton.recorder import Recorder
from greenroom.kernels.triton.sampler import BatchSampler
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


class TritonExecutor:
    def __init__(
        self, device: Device, forward: Forward, capacity: Capacity, exact: bool, graphs: bool
    ) -> None:
        recorder = Recorder(device, capacity, exact)
        self._device = device
        self.inputs = recorder.inputs
        self.cache = recorder.cache
        self._logits = recorder.computed(forward(recorder), torch.float32).memory
        self.inputs.lay_out()
        self.program = Program(device, recorder.launches, capacity)
        self.program.prepare(self.inputs, graphs, decodes=self.cache.block_bytes > 0)
        if capacity.block_size:
            self._sampler = BatchSampler(device, capacity, self._logits, recorder.sampled)
            self._sampler.warm_up()
        if self.cache.block_bytes:
            self._mover = BlockMover(device, self.cache)
        if capacity.num_blocks:
            self.allocate_cache(capacity.num_blocks)
        self._buffers = recorder.sparse.buffer_inputs
        self._buffer_counts = device.pinned((2,), torch.int64).zero_()
        self._forwards: deque[tuple[Event, Event]] = deque()
        self._last_end = device.event()

    @property
    def num_graphs(self) -> int:
        return self.program.num_graphs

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
        self.inputs.send()
        self.program.submit(sizes)
        if self._buffers:
            self._device.submit(partial(self._buffer_counts.copy_, self._buffers.counts, non_blocking=True))
        self._forwards.append((began, self._device.event()))

    def sample(self, spans: list[Span]) -> QueuedStep:
        began = self._device.event()
        self._sampler.submit(spans)
        previous_end, self._last_end = self._last_end, self._device.event()
        return QueuedStep(self._sampler, previous_end, self._forwards.popleft(), (began, self._last_end))

    def buffer_counts(self) -> tuple[int, int]:
        chosen, missed = self._buffer_counts.tolist()
        return chosen, missed

    def run(self, spans: list[Span]) -> tuple[list[int], dict[int, TokenScores]]:
        if not spans:
            return [], {}
        self.forward(spans)
        self.sample(spans).wait()
        return self._sampler.results()

    def encode(self, sequences: list[WholeSequence]) -> Array:
        self.forward(whole_spans(sequences))
        self._forwards.clear()
        return self.logits(len(sequences))

    def logits(self, rows: int) -> Array:
        return download(self._device, self._logits[:rows]).float().numpy()
