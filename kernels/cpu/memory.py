"""Memory for weights, activations and KV: zeroed, on huge pages, and not resident until touched."""

import contextlib
import mmap

import numpy as np

from greenroom.kernels.weights import Array
from greenroom.spec.errors import SetupError
from greenroom.spec.sizes import format_size, round_up

HUGE_PAGE = 2 << 20
CACHE_LINE = 64
_SLAB = 256 << 20


def reserve(size: int) -> Array:
    data = reserve_small(round_up(size, HUGE_PAGE) + HUGE_PAGE)
    start = -data.ctypes.data % HUGE_PAGE
    return data[start : start + size]


def reserve_small(size: int) -> Array:
    """It wastes no part of a huge page, and goes back to the system when it is dropped."""
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        raise SetupError(
            f"The system refused {format_size(size)} of memory.",
            "Raise the process's memory limit, or lower --kv-cache-size.",
        ) from None
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


class Arena:
    """Hands out neighbouring pieces, so that small matrices share huge pages."""

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)

    def take(self, size: int) -> Array:
        if size > len(self._free):
            self._free = reserve(max(size, _SLAB))
        piece, self._free = self._free[:size], self._free[round_up(size, CACHE_LINE) :]
        return piece
