"""The counter-based noise that every back end samples with.

A token's noise is a function of (seed, choice, position, token id) alone, so it is the same in any
batch, after any replay, and for a draft model as for its target.
"""

import math
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from greenroom.kernels.weights import Array

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_Words = TypeVar("_Words", int, Array)


def _step(key: int, count: int) -> int:
    """Output `count` of the SplitMix64 stream that starts at `key`."""
    x = (key + _GOLDEN * (count + 1)) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def _mix(x: _Words) -> _Words:
    """MurmurHash3's finaliser. An array of 32-bit words wraps by itself, and an int needs the masks."""
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    mixed: _Words = x ^ x >> 16
    return mixed


def noise_key(seed: int, choice: int) -> int:
    return _step(_step(seed & _MASK, 0), choice)


def position_key(key: int, position: int) -> int:
    return _step(key, position)


def gumbel_noise(key: int, position: int, vocab_size: int) -> Array:
    key = position_key(key, position)
    ids = np.arange(vocab_size, dtype=np.uint32)
    words = _mix(_mix(ids ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    noise: Array = -np.log(-np.log1p(-(words + 0.5) / 2**32))
    return noise


def some_gumbel_noise(key: int, position: int, ids: Iterable[int]) -> list[float]:
    """The same for a few tokens, for which numpy would take ten times as long."""
    high, low = divmod(position_key(key, position), 2**32)
    words = (_mix(_mix(id ^ low) + high & 0xFFFFFFFF) for id in ids)
    return [-math.log(-math.log1p(-(word + 0.5) / 2**32)) for word in words]
