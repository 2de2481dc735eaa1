"""The Triton back end for tests: on the card that GREENROOM_TEST_DEVICE names, or else interpreted."""

import math
import os
from array import array

import numpy as np
import torch

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.choice import open_backend
from greenroom.kernels.triton.backend import TritonBackend
from greenroom.kernels.triton.cuda import CudaDevice
from greenroom.kernels.triton.interpreted import InterpretedDevice
from greenroom.kernels.weights import Dense
from greenroom.spec.sampling import SamplingParams
from support.quick_interpreter import quicken

CARD = os.environ.get("GREENROOM_TEST_DEVICE")
DEVICE_FLAGS = ["--device", CARD] if CARD else ["--device", "cpu", "--backend", "triton"]
POISON = 0xFF  # NaN in every float, and -1 in every integer
# Of the largest value. The interpreter truncates to bfloat16 where a card rounds.
TOLERANCES = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 3e-2}
_GUARD_BYTES = 512
_LARGEST_POISONED = 1 << 28

if not CARD:
    quicken()


def plain_device():
    return CudaDevice(int(CARD.partition(":")[2] or 0)) if CARD else InterpretedDevice()


class PoisonedDevice:
    """Its memory starts as poison, with guards on both sides of every tensor."""

    def __init__(self, **properties):
        self._device = plain_device()
        self._guards = []
        vars(self).update(properties)

    def __getattr__(self, name):
        return getattr(self._device, name)

    def empty(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        memory = self._device.empty((size + 2 * _GUARD_BYTES,), torch.uint8)
        guards = [memory[:_GUARD_BYTES], memory[-_GUARD_BYTES:]]
        for part in [memory] if size < _LARGEST_POISONED else guards:
            part.fill_(POISON)
        self._guards += guards
        return memory[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).view(*shape)

    def check_guards(self):
        self.event().synchronize()
        assert not self._guards or (torch.cat(self._guards) == POISON).all(), "a kernel wrote out of bounds"
        self._guards.clear()


def triton_backend(exact=False, graphs=True, **properties):
    return TritonBackend(PoisonedDevice(**properties), exact, graphs)


def random_table(seed, rows, width, dtype="float32", spread=1.0):
    """Values that `dtype` holds exactly."""
    values = np.random.default_rng(seed).normal(0, spread, (rows, width)).astype(np.float32)
    return Dense("float32", values).convert(dtype)


def run_ops(backend, build, steps, **capacity):
    """What the model `build(backend)` gives for every row. A step lists (tokens, blocks, start, count)."""
    rows = max(sum(count for *_, count in step) for step in steps)
    limits = Capacity(
        **{"max_rows": rows + 3, "max_output_rows": 1, "num_blocks": 1, "block_size": 16} | capacity
    )
    executor, results = backend.compile(build(backend), limits), []
    for step in steps:
        sampler = backend.sampler(SamplingParams(), 1)
        spans = [
            (SequenceState(array("i", tokens), [array("i", blocks)], sampler), start, count, 0)
            for tokens, blocks, start, count in step
        ]
        executor.run(spans)
        results.append(executor.logits(sum(count for *_, count in step)).copy())
    if isinstance(backend, TritonBackend):
        backend.device.check_guards()
    return np.concatenate(results)


def assert_close(actual, expected, dtype="float32"):
    assert actual.shape == expected.shape and np.isfinite(actual).all()
    assert np.abs(actual - expected).max() <= TOLERANCES[dtype] * np.abs(expected).max()


def assert_matches_reference(build, steps, dtype="float32", backend=None, **capacity):
    backend = backend or triton_backend(graphs=False)
    actual = run_ops(backend, build, steps, activation_dtype=dtype, **capacity)
    assert_close(actual, run_ops(open_backend("reference", 1), build, steps, **capacity), dtype)
    return actual


def one_span(*counts):
    """Steps of so many rows, whose tokens are 0, 1, 2..."""
    return [[(range(count), [], 0, count)] for count in counts]
