"""What the benchmarks share: the sizes of a run, random weights, and a clock on the device."""

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from greenroom.kernels.backend import Backend
from greenroom.kernels.triton.device import Device, Work
from greenroom.kernels.weights import CODE_FORMATS, Dense, Quantized, Weight
from greenroom.spec.model_config import ModelConfig, RopeConfig
from greenroom.spec.options import WorkerOptions
from greenroom.workers.loading.weights import TensorSource, Weights

DTYPE = torch.bfloat16
BLOCK_SIZE = 16


@dataclass(frozen=True)
class Scale:
    shape: dict[str, Any]  # as a Llama's config.json has it
    copy_bytes: int
    square: int  # the side of the matrices that measure the peak
    attention_cases: tuple[tuple[int, int], ...]  # sequences and context
    prompt: int
    batch: int
    new_tokens: int
    repeats: int

    @property
    def config(self) -> ModelConfig:
        return ModelConfig(
            family="llama",
            rope=RopeConfig(),
            windows=(None,) * self.shape["num_hidden_layers"],
            attention_multiplier=self.shape["head_dim"] ** -0.5,
            **self.shape,
        )


def _shape(*sizes: int) -> dict[str, Any]:
    names = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    return dict(zip([*names.split(), "head_dim", "max_position_embeddings"], sizes, strict=True))


LLAMA_8B = Scale(
    _shape(128256, 4096, 14336, 32, 32, 8, 128, 32768),
    1 << 30,
    8192,
    ((1, 32768), (16, 8192), (64, 2048)),
    2048,
    64,
    64,
    7,
)
TINY = Scale(_shape(64, 32, 32, 1, 2, 1, 16, 512), 1 << 20, 64, ((2, 40),), 20, 2, 5, 1)


class Peaks(NamedTuple):
    bytes_per_s: float
    flops: float


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    share: float | None = None  # of the peak that bounds it
    target: float | None = None  # the least share wanted, or for a value in percent the most


def seconds(device: Device, submit: Callable[[], object], repeats: int) -> float:
    """The median, by the device's clock. The runs are queued at once, so the host keeps ahead."""
    events = []
    for _ in range(1 + repeats):
        submit()
        events.append(device.event())
    events[-1].synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / 1000


def seconds_in_graph(device: Device, works: list[Work], repeats: int) -> float:
    device.warm_up(works)
    return seconds(device, device.capture(works), repeats)


def noise(device: Device, *shape: int) -> torch.Tensor:
    """Zeros would run faster, since they draw less power."""
    return device.empty(shape, DTYPE).normal_()


def measure_peaks(device: Device, scale: Scale) -> Peaks:
    source, target = (noise(device, scale.copy_bytes // DTYPE.itemsize) for _ in range(2))
    a, b, c = (noise(device, scale.square, scale.square) for _ in range(3))
    copy_s = seconds(device, lambda: device.submit(lambda: target.copy_(source)), scale.repeats)
    product_s = seconds(device, lambda: device.submit(lambda: torch.mm(a, b.T, out=c)), scale.repeats)
    return Peaks(2 * scale.copy_bytes / copy_s, 2 * scale.square**3 / product_s)


class RandomWeights(Weights):
    """Every matrix is the start of one pool of random numbers, and has memory of its own once loaded."""

    def __init__(self, backend: Backend, device: Device, format: str, largest: int) -> None:
        super().__init__(cast(TensorSource, ()), backend, WorkerOptions(), {})
        self._format = format
        if format in CODE_FORMATS:
            codes = device.empty((largest,), torch.uint8).random_(len(CODE_FORMATS[format].levels))
            self._pool = (codes & 0xF7 if format == "fp8" else codes).cpu().numpy()  # which leaves no NaN
        else:
            self._pool = (noise(device, largest) * 0.02).view(torch.uint16).cpu().numpy()

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        if len(shape) == 1:
            return Dense("float32", np.ones(shape, np.float32))
        values = self._pool[: math.prod(shape)].reshape(shape)
        if self._format not in CODE_FORMATS:
            return Dense(self._format, values)
        code = CODE_FORMATS[self._format]
        scales = np.ones((shape[0], shape[1] // code.span), np.float16)
        return Quantized(self._format, values, scales, None, 0.02 / float(code.levels.std()))
