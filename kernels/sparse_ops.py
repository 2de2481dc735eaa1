"""Attention that reads only some of the cache. Each op writes the cache as `Ops.attention` does.

The heads that share a KV head make one choice of runs, so what they leave out is never read.
A choice depends on the row's own sequence alone, and ties go to the earliest run.
"""

from typing import NamedTuple, Protocol

from greenroom.kernels.ops import AttentionLayer, Tensor, Vector
from greenroom.spec.cache_shape import Store


class Indexer(NamedTuple):
    """A run's merit is the highest product of one of its index keys with the KV head's index query."""

    keys: Store
    run: int  # a power of two, from 16 to 256
    top_runs: int
    local_runs: int  # the latest, which are always among them


class Selecting(NamedTuple):
    """Quest: a run's merit is Σ max(q * least key, q * greatest key), over channels and the sharing heads.

    The first run, the row's own and those of the 16 tokens before that are always chosen.

    RocketKV `evicts` first. The prompt's last tokens give each page the attention that they pay it,
    and the shelves with the best page, in them or next to them, are kept. So is the first. Its merit
    is that of the heads' summed query, in the channels where Σ |q| is largest.
    """

    bounds: Store  # with an entry for each run
    budget: int  # tokens
    evicts: bool

    @property
    def run(self) -> int:
        return self.bounds.every


class SparseOps(Protocol):
    def indexed_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        index_q: Tensor,
        index_k: Tensor,
        indexer: Indexer,
    ) -> Tensor:
        """`index_q` has a head for each KV head, and `index_k` has one. Both are rotated too."""

    def selecting_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        sinks: Vector | None,
        method: Selecting,
    ) -> Tensor:
        """A row of the prompt sees all before it. A later one sees its best runs."""

    def skipping_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotation: Tensor,
        layer: AttentionLayer,
        sinks: Vector | None,
        threshold: float,
    ) -> Tensor:
        """A head leaves out a page if exp(its best score - the best up to it) < threshold / tokens seen.

        The right side is at most 1, so a page with a new best score is always kept.
        """
