"""Heads that try the rounding of the 8-bit KV caches, each with what a cache must give back."""

from array import array

import numpy as np
import torch

from greenroom.kernels.backend import Capacity, SequenceState
from greenroom.kernels.ops import AttentionLayer
from greenroom.kernels.weights import Dense
from greenroom.spec.sampling import SamplingParams


def _around(levels):
    """The levels, the ties between them, and each tie's neighbours."""
    ties = (levels[1:] + levels[:-1]) / 2
    return np.concatenate([levels, ties, np.nextafter(ties, -1e9), np.nextafter(ties, 1e9)])


def fp8_edges():
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    sizes = np.concatenate([_around(levels), [464, 1e9, 1e-20]])
    heads = np.concatenate([sizes, -sizes, np.zeros(8)]).astype(np.float32).reshape(8, 128)
    return heads, torch.from_numpy(heads).clamp(-448, 448).to(torch.float8_e4m3fn).float().numpy()


def int8_edges():
    """The first heads have a scale of 1. Then come other scales, and a head of zeros."""
    edges = np.resize(_around(np.arange(-127, 128, dtype=np.float32)), (9, 119))
    whole = np.concatenate([edges, np.full((9, 1), -127)], axis=1)
    heads = np.concatenate([whole, whole[1:7] * np.logspace(-20, 20, 6)[:, None], 0 * whole[:1]])
    heads = heads.astype(np.float32)
    scales = np.abs(heads).max(1, keepdims=True) / 127
    return heads, np.rint(heads / np.where(scales, scales, 1)) * scales


def read_back(backend, heads, kv_dtype):
    """A lone token attends to its own value."""
    count, dim = heads.shape
    table = backend.matrix(Dense("float32", heads.reshape(1, -1)))
    layer, angles = AttentionLayer(0, count, count, dim, 0.0), np.zeros(dim // 2, np.float32)

    def forward(ops):
        values = ops.embed(table)
        return ops.attention(ops.embed(table, 0.0), values, values, ops.rotation(angles, 1.0), layer)

    executor = backend.compile(forward, Capacity(4, 1, 1, 16, kv_dtype))
    state = SequenceState(array("i", [0]), [array("i", [0])], backend.sampler(SamplingParams(), 1))
    executor.run([(state, 0, 1, 0)])
    return executor.logits(1).reshape(heads.shape).copy()
