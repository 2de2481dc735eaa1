"""What sparse attention keeps in the cache, and the sizes that every back end must agree on.

A run is some consecutive tokens at an absolute position, which a query reads together or not at all.
The bounds of 16 runs lie side by side on a shelf, so that one vector scores them all.
"""

import math
from typing import NamedTuple

from greenroom.spec.cache_shape import Store
from greenroom.spec.sizes import ceil_div

INDEX_KEYS, BOUNDS = "run_index", "bounds"
SHELF_RUNS = 16
QUEST_RUN, ROCKET_RUN = 16, 4
VOTERS = 32  # the prompt's last tokens, whose attention decides what RocketKV evicts
SELECTIONS_HELD = 2  # by each of HiSparse's buffers
_LEAST_CHANNELS = 16


def index_store(layer: int, dim: int) -> Store:
    return Store(layer, INDEX_KEYS, 1, dim)


def bounds_store(kv: Store, run: int, kv_dtype: str) -> Store:
    """Each run's least and greatest key in every channel. 16 bits hold what an 8-bit cache stands for."""
    dtype = "float16" if kv_dtype in ("fp8", "int8") else None
    return Store(kv.layer, BOUNDS, kv.vectors, kv.width, every=run, dtype=dtype)


class Stages(NamedTuple):
    """How RocketKV reduces one prompt to the budget."""

    first_voter: int
    old_shelves: int  # wholly before it. No later one is evicted
    kept_shelves: int  # of those
    channels: int  # by which the second stage ranks runs

    @property
    def evicted(self) -> int:
        return self.old_shelves - self.kept_shelves


def rocket_stages(prompt_length: int, budget: int, head_dim: int) -> Stages:
    """Each stage takes the square root of the ratio. The second shares its part between runs and channels."""
    kept, shelf = max(1, math.isqrt(prompt_length * budget)), ROCKET_RUN * SHELF_RUNS
    first_voter = max(0, prompt_length - VOTERS)
    channels = min(head_dim, max(_LEAST_CHANNELS, head_dim * ROCKET_RUN * budget // kept))
    old = first_voter // shelf
    return Stages(first_voter, old, min(old, ceil_div(kept, shelf)), channels)
