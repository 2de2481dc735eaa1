"""The ops of attention in which all heads share one cached vector, an entry, as both key and value.

A row sees an entry once all the tokens that it stands for are at or before the row's position.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from greenroom.kernels.ops import Matrix, Tensor, Vector
from greenroom.spec.cache_shape import Store


class Turning(NamedTuple):
    """RoPE on each head's channels from `first` on, as many as the rotation is wide."""

    rotation: Tensor
    first: int
    interleaved: bool  # neighbours turn together, and not the two halves


class PartNorm(NamedTuple):
    """An RMS norm of the first channels, as many as the weight has."""

    weight: Vector
    epsilon: float


@dataclass(frozen=True)
class LatentLayer:
    heads: int
    scale: float
    lasting: Store | None  # of the whole sequence
    recent: Store | None = None  # of the tokens within its reach


class LatentOps(Protocol):
    def turn(self, x: Tensor, heads: int, turning: Turning, backwards: bool = False) -> Tensor: ...

    def by_head(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """Cuts x into equal parts, and maps each with its own matrix."""

    def write(
        self, store: Store, x: Tensor, turning: Turning | None = None, norm: PartNorm | None = None
    ) -> None:
        """Each row that is the last of an entry's tokens becomes that entry, normed and then turned."""

    def select(self, queries: Tensor, weights: Tensor, store: Store, count: int) -> Tensor:
        """The `count` entries with the highest Σ over heads of weight * max(0, query · entry), for `attend`.

        Ties go to the earliest. They are listed in their own order, so choosing all changes no bit.
        """

    def attend(
        self,
        queries: Tensor,
        layer: LatentLayer,
        rest: Tensor | None = None,
        selection: Tensor | None = None,
        sinks: Vector | None = None,
    ) -> Tensor:
        """One softmax for each head, over the recent entries and the lasting ones, or those selected.

        A head of `queries` meets an entry's first channels, which are its value too. One of `rest` meets
        the others. A head's sink is one more score, with no value.
        """
